"""The launcher's part: check the output before any worker starts, hold it while they run, and record how it ended."""

import json
import logging
import secrets
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from threading import Event

from ..base.errors import BadInput, Failure, Stopped
from ..base.storage.clashes import existing
from ..base.storage.locations import is_remote, open_store
from ..base.storage.retry import open_with_retries
from ..base.storage.scratch import require_space
from ..base.storage.store import Store, read_if_present
from ..base.threads import Flag
from ..job import Job
from .catalog import complete_manifests, complete_versions, find_checkpoints, named_checkpoint, named_folder
from .identity import identity_of, photos_digest, recipe_changes, require_same_result, require_same_run
from .inputs import input_digests
from .lease import Check, Lease
from .manifest import Manifest
from .output import EXPORT_MARKERS, PREVIEWS, output_folder
from .ownership import card_digest, card_is_marked, refuse_scripts_checkpoint, take_names
from .ranking import PICTURES
from .record import Record, State

log = logging.getLogger(__name__)

PROBE = ".dreamfleet/probe"
"""How the names begin by which nodes learn that they can write to the output, and share it."""
CACHES = ("text", "latents")
"""The folders in a node's cache that workers fill before the first step."""
OF_PICTURES = ("num_inference_steps", "validation_guidance_scale", "validation_image")
"""What decides the pictures after the export, besides the weights and the prompts."""
OF_SCORES = {"validation_prompt", "validation_data_dir", "dino_model", "clip_model"}
TAKEN_OVER = "Another job took over {} while this one could not renew its lease, so this one stops writing."


@dataclass(frozen=True)
class Claim:
    finished: bool = False
    """There is nothing to do. Only the leader can tell, and it must tell the other nodes."""
    lost: Event = field(default_factory=Event)
    """Set if another job has taken the output over. The workers must then be killed."""


@contextmanager
def claim(job: Job, leader: bool, stop: Flag, check: Check | None = None) -> Iterator[Claim]:
    """Leave by an exception, `Stopped` or another, unless the run has finished: its message is recorded."""
    store = open_with_retries(job.settings.output_dir, job.settings.upload_timeout, stop=stop)
    if not leader:
        key = probe_key()
        store.write(key, b"")
        store.delete([key])
        yield Claim()
        return

    previous: Record | None = None

    def begin(found: Record | None) -> Record | None:
        nonlocal previous
        previous = found
        return _next_attempt(store, job, found)

    lease = Lease(open_store(job.settings.output_dir), stop, check)
    record = lease.acquire(store, begin)
    if record is None:
        yield Claim(finished=True)
        return
    try:
        # Those of killed launchers, and a new name: the lease has proved that we may write, but not that we may delete.
        store.delete([*store.list(PROBE), probe_key()])
        store.sweep()
        if is_remote(job.settings.output_dir) and (previous is None or previous.run != record.run):
            shutil.rmtree(output_folder(job), ignore_errors=True)
        _check_space(job, record.step)
        if previous and record.idle_attempts >= job.settings.max_idle_restarts:
            lease.amend(first_step=None)  # whoever runs it again has read the message, and gets a fresh count
            raise BadInput(
                f"The last {record.idle_attempts} attempts all began at step {record.step} and saved no later one "
                f"(--max_idle_restarts). The last ended with: {previous.cause or 'killed, perhaps for lack of memory.'}"
            )
        yield Claim(lost=lease.lost)
    except BaseException as error:
        stopped = isinstance(error, Stopped | KeyboardInterrupt)
        _release(lease, job, record.step, "stopped" if stopped else "failed", str(error) or type(error).__name__)
        if lease.lost.is_set():
            raise BadInput(TAKEN_OVER.format(store.url())) from None
        raise
    resumed = record.step if job.settings.resume_from_checkpoint == "latest" else 0
    _release(lease, job, max(resumed, job.settings.max_train_steps), "finished", None)
    if lease.lost.is_set():
        raise BadInput(TAKEN_OVER.format(store.url()))


def probe_key() -> str:
    """A new name each time: no two nodes write the same key, and no NFS client can remember it as missing."""
    return f"{PROBE}-{secrets.token_hex(8)}"


def _next_attempt(store: Store, job: Job, previous: Record | None) -> Record | None:
    """The record of the attempt that is about to begin, or None if there is no need for one."""
    settings = job.settings
    newest = next(complete_manifests(store), None)
    exported = existing(store, EXPORT_MARKERS)
    if newest:
        require_same_run(newest.identity, newest.settings, job, store.url())
    elif previous and exported:
        require_same_run(previous.identity, previous.settings, job, store.url())
    _require_work_or_no_change(store, job, previous if exported else None, newest)
    if previous and exported and _is_finished(previous, job):
        log.info("%s is finished, at step %d. A larger --max_train_steps continues it.", store.url(), previous.step)
        _warn_of_late_scores(previous, job)
        return None

    if settings.resume_from_checkpoint != "latest":
        if not newest or newest.settings.get("resume_from_checkpoint") != settings.resume_from_checkpoint:
            refuse_scripts_checkpoint(
                named_folder(settings.resume_from_checkpoint, store, settings.upload_timeout), job
            )
            named = named_checkpoint(settings.resume_from_checkpoint, store, settings.upload_timeout)
            manifest = named.manifest()
            require_same_run(manifest.identity, manifest.settings, job, named.url)
    elif not any(saved.is_committed for saved in find_checkpoints(store).values()):
        if previous and previous.step:
            raise BadInput(
                f"{store.url()} had reached step {previous.step}, but has no complete checkpoint any more. "
                "Put one back, or to start over remove the whole output or choose another --output_dir."
            )
        if exported:
            raise BadInput(f"{store.url()} holds a model already, in {exported[0]}. Choose another --output_dir.")
        for saved in () if settings.pretrained_lora_name_or_path else find_checkpoints(store).values():
            refuse_scripts_checkpoint(saved, job)
    owns = take_names(store, job, previous, newest)

    previous = previous or Record(run=secrets.token_hex(8), state="stopped")
    step = newest.step if newest else previous.step
    idle = step == previous.first_step and previous.state != "finished" and not recipe_changes(previous.settings, job)
    # Against the most so far, so that filling a wiped disk again and again is no gain.
    most = previous.progress if idle else {}
    progress = {name: max(count, most.get(name, 0)) for name, count in _progress(store, job, step).items()}
    idle = idle and all(count == most.get(name, 0) for name, count in progress.items())
    return Record(
        run=previous.run,
        state="running",
        step=step,
        first_step=step,
        attempt=previous.attempt + 1,
        idle_attempts=previous.idle_attempts + 1 if idle else 0,
        progress=progress,
        identity=identity_of(job),
        settings=settings.model_dump(mode="json"),
        photos=photos_digest(job),
        inputs=input_digests(job),
        owns=owns,
        card=card_digest(store),  # ours, or `take_names` would have refused
    )


def _require_work_or_no_change(store: Store, job: Job, previous: Record | None, newest: Manifest | None) -> None:
    """Old weights must never pass for the result of new photos or settings."""
    last, goes_on = job.settings.max_train_steps, job.settings.resume_from_checkpoint == "latest"
    if previous and previous.state == "finished":
        if previous.step >= last and (goes_on or _is_finished(previous, job)):
            photos = previous.photos or (newest.photos if newest else None)
            require_same_result(previous.settings, photos, previous.inputs, job, store.url(), previous.step)
    elif newest and newest.step >= last and goes_on:  # ending a run early, at the step that it has reached, is fine
        settings = newest.settings | {"max_train_steps": last}
        require_same_result(settings, newest.photos, newest.inputs, job, store.url(), newest.step)


def _is_finished(record: Record, job: Job) -> bool:
    ours = job.settings.model_dump(mode="json")
    deciding = [name for name in ours if name.startswith("export_")] + ["push_to_hub", "hub_model_id"]
    if job.settings.export_prompt:
        deciding += OF_PICTURES
    if job.settings.resume_from_checkpoint != "latest":
        deciding += ["resume_from_checkpoint", *recipe_changes(record.settings, job).keys() - {"max_train_steps"}]
    stored: dict[str, object] = {"export_prompt": [], **record.settings}
    unchanged = all(stored.get(name, ours[name]) == ours[name] for name in deciding)
    return record.state == "finished" and record.step >= job.settings.max_train_steps and unchanged


def _warn_of_late_scores(record: Record, job: Job) -> None:
    ours = job.settings.model_dump(mode="json", include=OF_SCORES, exclude_unset=True)
    if late := [f"--{name}" for name, value in sorted(ours.items()) if value and value != record.settings.get(name)]:
        verb = "have" if late[1:] else "has"
        log.warning("%s %s no effect on a finished run, whose own scores stay as they were.", " and ".join(late), verb)


def _progress(store: Store, job: Job, step: int) -> dict[str, int]:
    """What attempts have left besides checkpoints, and the next need not make again."""
    previews = 0
    for line in (read_if_present(store, PREVIEWS) or b"").splitlines():
        with suppress(ValueError, TypeError, KeyError):  # the last row may be half written
            previews += 0 < json.loads(line)["step"] <= step  # the others are made again
    return {
        "class_images": sum(len(subject.class_photos) for subject in job.subjects),
        "previews": previews,
        "pictures": len(store.list(PICTURES)) if job.settings.export_prompt else 0,
        "cached": sum(1 for name in CACHES for _ in (job.cache_dir / name).glob("*/*.safetensors")),
    }


def _check_space(job: Job, step: int) -> None:
    """The least that any optimizer needs, known before weights load. The workers repeat this with the exact size."""
    if job.settings.method == "full" and step < job.settings.max_train_steps:
        size = 2 * sum(info.numel for info in job.model.tensors(job.model.denoiser).values())
        if is_remote(job.settings.output_dir):
            require_space(job.work_dir, size, "even the exported denoiser", "--work_dir")
        else:
            require_space(output_folder(job), size, "even the exported denoiser", "--output_dir")


def _release(lease: Lease, job: Job, step: int, state: State, cause: str | None) -> None:
    try:
        if state == "finished":
            lease.amend(complete=list(complete_versions(lease.store)))
        elif newest := next(complete_manifests(lease.store), None):
            step = newest.step
        # Only an attempt that took its last step can have written a card, and it may have failed after that.
        if step >= job.settings.max_train_steps and card_is_marked(lease.store):
            lease.amend(card=card_digest(lease.store))
        lease.release(state=state, cause=cause, step=step)
    except Failure as error:  # the lease runs out by itself, and the next attempt sees what was stored
        lease.stop_renewing()
        log.warning("Could not record that the run has %s. %s", state, error)
