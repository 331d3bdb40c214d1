"""When to save, and the course of a save and of a restore over all ranks."""

import logging
import math
import secrets
import socket
import threading
import time
from concurrent import futures
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from ... import __version__
from ...base.errors import BadInput, Failure
from ...base.memory import free_share
from ...base.storage import open_with_retries
from ...base.storage.retry import GaveUp, RetryPolicy
from ...base.storage.scratch import human_size
from ...engine.state import EMA, WEIGHT, Shard, Stateful
from ...engine.world import World
from ...job import Job
from ...report.usage import trigger_phrases
from ...state.catalog import FOLDER, Saved, folder_of
from ...state.identity import identity_of, photos_digest
from ...state.inputs import input_digests
from ...state.manifest import Damaged, Manifest
from ...state.output import Output
from . import layout
from .choice import candidates, notices, require_fit
from .commit import Committer
from .moments import fill_converted
from .reader import Checkpoint
from .writer import LEAST_MEMORY, ShardWriter

log = logging.getLogger(__name__)

UPLOAD_GRACE = 10.0
"""A checkpoint that falls due waits for an upload younger than so many seconds, and is put off for an older one."""


class Position(NamedTuple):
    step: int
    samples: int


@dataclass(frozen=True)
class Pending:
    step: int
    began: float
    policy: RetryPolicy
    done: "futures.Future[None]"


class Checkpoints:
    def __init__(self, job: Job, output: Output, world: World) -> None:
        self.job = job
        self.output = output
        self.world = world
        self._committer = Committer(job, output, replace(world, control=world.background))
        self._ranks_here = world.gather(socket.gethostname()).count(socket.gethostname())
        self._provenance: dict[str, Any] = {
            "written_by": f"dreamfleet {__version__}",
            "global_batch_size": job.global_batch_size,
            "world_size": world.size,
            "identity": identity_of(job) if world.is_leader else {},
            "photos": photos_digest(job),
            "triggers": tuple(trigger_phrases(job)),
            "inputs": input_digests(job) if world.is_leader else {},
            "settings": job.settings.model_dump(mode="json"),
        }
        self._description: bytes | None = None
        self._tensors: layout.Tensors = {}
        self._pending: Pending | None = None
        self._saved_at = time.monotonic()
        self._put_off = False
        self._waited = 0.0
        self._timings: dict[str, float] = {}
        if named := FOLDER.fullmatch(Path(job.settings.resume_from_checkpoint).name):
            self._committer.origin = int(named[1])

    def restore(self, engine: Stateful) -> Position:
        """Fill the engine from the newest sound checkpoint, in place. Collective."""
        shards = engine.shards()
        self._survey(shards)
        self._committer.prepare()
        choices, damage = candidates(self.job, self.output.retrying_store), []
        manifest = None
        while manifest is None:
            try:
                choice = self.world.on_leader(lambda: self._vet(next(choices, None)))
                if choice is None:
                    break
                self.world.on_every_rank(partial(self._fill, shards, *choice))
                manifest = choice[1]
            except Damaged as error:
                damage.append(str(error))
                if self.world.is_leader:
                    log.warning("Skipping a damaged checkpoint: %s.", error)
        if damage and manifest is None:
            raise BadInput(
                f"No checkpoint can be resumed, they are damaged: {'; '.join(damage)}. Put a sound one back, or to "
                "start over remove the whole output or choose another --output_dir."
            )
        self._committer.tidy(manifest)
        if manifest is None or manifest.step < self.job.settings.max_train_steps:
            self._committer.require_space(sum(shard.values.nbytes for shard in shards if shard.owned))
        self._saved_at = time.monotonic()
        if manifest is None:
            return Position(0, 0)

        assert choice
        engine.resume(manifest.scalars)
        if self.world.is_leader:
            log.info("Resuming from %s, at step %d", choice[0], manifest.step)
            for notice in notices(manifest, self.job, self._tensors):
                log.warning("%s", notice)
        return Position(manifest.step, manifest.samples)

    def due(self, step: int) -> bool:
        """Whether this rank would save after `step`."""
        settings, pending = self.job.settings, self._pending
        if pending and pending.done.done() and pending.done.exception():
            return True  # `save` raises it on all ranks at once
        overdue = time.monotonic() - self._saved_at >= (settings.checkpointing_minutes * 60 or math.inf)
        if not (step % settings.checkpointing_steps == 0 or overdue or self._put_off):
            return False
        # One checkpoint is staged at a time, and training does not wait for a slow bucket.
        if pending and self.output.is_remote:
            arrived = time.monotonic()
            if futures.wait([pending.done], max(pending.began + UPLOAD_GRACE - arrived, 0)).not_done:
                if not self._put_off and self.world.is_leader:
                    log.warning("checkpoint-%d is still uploading, so the next is put off until it ends.", pending.step)
                self._put_off = True
                return False
            self._waited = time.monotonic() - arrived
        return True

    def save(self, position: Position, engine: Stateful) -> None:
        """Copy the state out, and store it in the background. Collective."""
        arrived, self._waited = time.monotonic() - self._waited, 0.0
        try:
            self._settle()
        except GaveUp as error:
            log.warning("%s A newer checkpoint takes its place.", error)
            self._committer.discard_staged()
        began = time.monotonic()
        shards = engine.shards()
        owned = [shard for shard in shards if shard.owned and shard.values.numel()]
        # Half of what is free, measured before any rank takes its share. State on the host gains nothing from more.
        free = free_share(self._ranks_here, self.job.settings.host_memory)
        memory = free // 2 if any(s.values.is_cuda for s in owned) else LEAST_MEMORY
        self._survey(shards)
        # Each save has file names of its own, so that it can never spoil another of the same step.
        name = f"shard-{self.world.rank:05}-{secrets.token_hex(4)}.safetensors"
        writer = ShardWriter(self.output.folder / folder_of(position.step) / name, owned, memory) if owned else None
        self.world.on_every_rank(writer.copy_out if writer else lambda: None)
        draft = Manifest.model_construct(
            **self._provenance, **position._asdict(), scalars=engine.scalars(), tensors=self._tensors
        )

        self._saved_at, self._put_off = time.monotonic(), False
        self._timings["checkpoint_stall_seconds"] = self._saved_at - arrived
        self._pending = Pending(position.step, began, RetryPolicy(self.job.settings.upload_timeout), futures.Future())
        self.output.saving_step = position.step
        arguments = self._pending, draft, writer, self._saved_at - arrived
        threading.Thread(target=self._commit, args=arguments, name="checkpoint", daemon=True).start()

    def wait(self) -> None:
        """Until the last save is complete, and the older ones are pruned. Collective."""
        try:
            self._settle()
        except GaveUp as error:
            raise Failure(
                f"The last checkpoint could not be uploaded. {error} The earlier ones are intact, and so is this one "
                f"in {self.output.folder}. Run the same command again on the same disks to upload it and go on."
            ) from None
        self._committer.finish_pruning()

    def keep(self, *steps: int) -> None:
        """Spare the first of `steps` that is stored from pruning. Until one is, the one spared so far stays."""
        self._committer.favourites = list(dict.fromkeys([*steps, *self._committer.favourites]))

    def trust(self, before: int) -> None:
        """The weights of earlier steps are known to work. Until a checkpoint's are, it displaces none that does."""
        self._committer.trusted_before = before

    def withdraw(self, since: int) -> list[int]:
        """Remove what this attempt saved from step `since` on. Returns the steps left, newest first. Collective."""
        with suppress(GaveUp):
            self._settle()
        return self._committer.withdraw(since)

    def timings(self) -> dict[str, float]:
        """Of what has finished since the last call."""
        return {name: self._timings.pop(name) for name in list(self._timings)}

    def _survey(self, shards: list[Shard]) -> None:
        """Tell the leader what each rank owns, unless it knows."""
        description = layout.describe(shards)
        if self.world.any(description != self._description)[0]:
            self._description = description
            descriptions = self.world.gather(description)
            if self.world.is_leader:
                self._tensors = layout.combine(descriptions)

    def _vet(self, saved: Saved | None) -> tuple[str, Manifest] | None:
        if saved is None:
            return None
        manifest = saved.manifest()
        require_fit(manifest, self.job, self._tensors, saved.url)
        return saved.url, manifest

    def _fill(self, shards: list[Shard], url: str, manifest: Manifest) -> None:
        if EMA not in manifest.tensors:
            shards = [replace(shard, slot=WEIGHT) if shard.slot == EMA else shard for shard in shards]
        store = open_with_retries(url, self.job.settings.upload_timeout, reached=True)
        checkpoint = Checkpoint(store, "", manifest)
        checkpoint.fill(shard for shard in shards if shard.slot in manifest.tensors)
        fill_converted(checkpoint, [shard for shard in shards if shard.slot not in manifest.tensors])

    def _commit(self, pending: Pending, draft: Manifest, writer: ShardWriter | None, stall: float) -> None:
        try:
            size = self._committer.commit(draft, writer, pending.policy)
        except BaseException as error:
            self.output.saving_step = None
            pending.done.set_exception(error)
            return
        self.output.saving_step = None
        seconds = self._timings["checkpoint_seconds"] = time.monotonic() - pending.began
        log.info(
            "Saved checkpoint-%d (%s) in %.1f s; training paused for %.1f s",
            *(pending.step, human_size(size), seconds, stall),
        )
        pending.done.set_result(None)

    def _settle(self) -> None:
        pending, self._pending = self._pending, None
        if pending:
            pending.policy.start_timeout()
            pending.done.result()
