"""From each rank's shard file to a checkpoint that counts, with no disk in common unless the output is one."""

import logging
import math
import socket
from functools import partial

from ...base.errors import BadInput, Failure
from ...base.storage import Store
from ...base.storage.folder import FolderStore
from ...base.storage.retry import RetryPolicy
from ...base.storage.scratch import require_space
from ...engine.world import World
from ...job import Job
from ...state.catalog import Saved, find_checkpoints, folder_of
from ...state.claim import TAKEN_OVER
from ...state.manifest import MANIFEST, Damaged, Manifest, ShardFile
from ...state.output import METRICS, PREVIEWS, Output
from ...state.record import read_record
from .writer import ShardWriter

log = logging.getLogger(__name__)


class Committer:
    """Every method is collective. Only the leader writes manifests and removes what is in the output."""

    def __init__(self, job: Job, output: Output, world: World) -> None:
        self.job = job
        self.output = output
        self.store = output.store
        self.staging = FolderStore(output.folder)
        self.world = world
        self.origin: int | None = None
        """The step that --resume_from_checkpoint names, which is not pruned."""
        self.favourites: list[int] = []
        """Best first. The first that is stored is not pruned."""
        self.trusted_before: float = math.inf
        self._saved: set[int] = set()
        """By this attempt."""
        self._final: Manifest | None = None
        """The checkpoint that was resumed, if no save is to follow it."""
        self._superseded: set[int] = set()
        """Steps after the one that was resumed: they are damaged, or the user has gone back."""
        self._run, self._attempt = world.on_leader(partial(_read_attempt, output.retrying_store))

    def prepare(self) -> None:
        if self.output.is_remote:
            self._recover()
            self.discard_staged()

    def require_space(self, size: int) -> None:
        """For one more checkpoint, of which this rank saves `size` bytes."""
        shares = self.world.gather((socket.gethostname(), size))
        remote = self.output.is_remote
        needed = sum(size for host, size in shares if host == socket.gethostname() or not remote)
        purpose, flag = (
            ("this node's part of a checkpoint", "--work_dir") if remote else ("a checkpoint", "--output_dir")
        )
        self.world.on_every_rank(partial(require_space, self.output.folder, needed, purpose, flag))

    def commit(self, draft: Manifest, writer: ShardWriter | None, policy: RetryPolicy) -> int:
        """Returns the size of the checkpoint. Of `draft`, only the leader's counts."""
        durable = not self.output.is_remote
        self._saved.add(draft.step)
        try:
            written = self.world.on_every_rank(lambda: [writer.finish(durable=durable)] if writer else [])
        except Failure:
            if writer:  # the disk may well be full
                self.staging.delete([folder_of(draft.step) + writer.file.name])
            self.world.barrier()
            raise
        manifest = draft.model_copy(update={"run": self._run, "files": tuple(f for files in written for f in files)})
        if self.output.is_remote:
            # This makes the staged files a checkpoint, which the next attempt finds if the upload never ends.
            self.world.on_leader(lambda: self.staging.write(folder_of(draft.step) + MANIFEST, manifest.encode()))
            self._upload_and_commit(manifest, written[self.world.rank], policy)
            self.discard_staged()
        else:
            self.world.on_leader(partial(self._write_manifest, manifest))
        self.world.on_leader(partial(self._prune, manifest))
        return sum(file.size for file in manifest.files)

    def withdraw(self, since: int) -> list[int]:
        def withdraw() -> list[int]:
            self._require_claim()
            found = find_checkpoints(self.output.retrying_store)
            for step in self._saved & found.keys():
                if step >= since:
                    found.pop(step).remove()
            left = [step for step, saved in found.items() if saved.is_committed and step not in self._superseded]
            self.output.stored_steps = frozenset(left)
            return left

        if self.output.is_remote:
            self.discard_staged()
        return self.world.on_leader(withdraw)

    def discard_staged(self) -> None:
        def discard() -> None:
            for saved in find_checkpoints(self.staging).values() if self.world.is_node_leader else ():
                saved.remove()

        self.world.on_every_rank(discard)

    def tidy(self, resumed: Manifest | None) -> None:
        """Remove what cut-off saves have left."""

        def tidy() -> None:
            found = find_checkpoints(self.output.retrying_store)
            for saved in found.values():
                if not saved.is_committed:
                    saved.remove()
            self.output.stored_steps = frozenset(
                step for step, saved in found.items() if saved.is_committed and resumed and step <= resumed.step
            )
            if resumed is None:
                return
            later = self._superseded = {step for step in found if found[step].is_committed and step > resumed.step}
            for step in sorted(later):
                log.warning("%s will be removed once this attempt has saved a checkpoint.", found[step].url)
            settings = self.job.settings
            if resumed.step >= settings.max_train_steps and settings.resume_from_checkpoint == "latest" and not later:
                self._final = resumed

        self.world.on_leader(tidy)

    def finish_pruning(self) -> None:
        """A kill may have cut the last save's pruning short. This must wait until the favourites are known."""
        self.world.on_leader(lambda: self._prune(self._final) if self._final else None)

    def _upload_and_commit(self, manifest: Manifest, files: list[ShardFile], policy: RetryPolicy) -> None:
        def upload() -> None:
            for key in (folder_of(manifest.step) + file.name for file in files):
                policy.retry(partial(self.store.upload, key, self.staging.root / key))

        def commit() -> None:
            # Without the rows of its steps, a resume would leave a gap in the metrics and spare the wrong checkpoint.
            for key in (METRICS, PREVIEWS):
                if (self.staging.root / key).is_file():
                    policy.retry(partial(self.output.send, key))
            policy.retry(partial(self._write_manifest, manifest))

        self.world.on_every_rank(upload)
        self.world.on_leader(commit)

    def _require_claim(self) -> None:
        if _read_attempt(self.store) not in ((self._run, self._attempt), (None, 0)):
            raise BadInput(TAKEN_OVER.format(self.store.url()))

    def _write_manifest(self, manifest: Manifest) -> None:
        self._require_claim()
        self.store.write(folder_of(manifest.step) + MANIFEST, manifest.encode())
        self.output.stored_steps = frozenset({*(self.output.stored_steps or ()), manifest.step})

    def _prune(self, newest: Manifest) -> None:
        """Superseded steps go too: they would pass for the latest, or take the place of a sound one."""
        self._superseded.discard(newest.step)
        try:
            self._require_claim()
            found = find_checkpoints(self.store)
            earlier = [step for step, saved in found.items() if saved.is_committed and step <= newest.step]
            earlier = [step for step in earlier if step not in self._superseded]
            kept = earlier[: self.job.settings.checkpoints_total_limit or None]
            if not any(step < self.trusted_before for step in kept):
                kept += [step for step in earlier if step >= self.trusted_before]
                kept += [step for step in earlier if step < self.trusted_before][:1]
            favourite = next((step for step in self.favourites if step in earlier), None)
            kept += [step for step in earlier if step in (self.origin, favourite)]
            self.output.stored_steps = frozenset(kept)
            for step, saved in found.items():
                if step == newest.step:
                    saved.remove_shards(but={file.name for file in newest.files})
                elif step not in kept:
                    saved.remove()
        except Failure as error:
            log.warning("Older checkpoints stay until the next save. %s", error)

    def _recover(self) -> None:
        """Finish the upload that an earlier attempt could not, if its files are all on these nodes."""
        manifest = self.world.on_leader(self._staged_manifest)
        if manifest is None:
            return
        here = Saved.at(self.staging, folder_of(manifest.step)).files if self.world.is_node_leader else {}
        held = self.world.gather({name: entry.size for name, entry in here.items()})
        holders = [
            next((rank for rank, sizes in enumerate(held) if sizes.get(file.name) == file.size), None)
            for file in manifest.files
        ]
        if None in holders:
            return
        log.info("Uploading checkpoint-%d, which the last attempt left in %s", manifest.step, self.staging.root)
        policy = RetryPolicy(self.job.settings.upload_timeout)
        policy.start_timeout()
        ours = [file for file, holder in zip(manifest.files, holders, strict=True) if holder == self.world.rank]
        self._upload_and_commit(manifest, ours, policy)

    def _staged_manifest(self) -> Manifest | None:
        found = find_checkpoints(self.output.retrying_store)
        stored = max((step for step, saved in found.items() if saved.is_committed), default=-1)
        for step, saved in find_checkpoints(self.staging).items():
            if saved.is_committed and step > stored:
                try:
                    manifest = Manifest.decode(self.staging.read(saved.prefix + MANIFEST), saved.url)
                except Damaged:
                    continue
                if manifest.run == self._run:
                    return manifest
        return None


def _read_attempt(store: Store) -> tuple[str | None, int]:
    record = read_record(store)
    return (record.run, record.attempt) if record else (None, 0)
