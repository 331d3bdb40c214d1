"""Which checkpoint to continue from, whether it fits this job, and what the user should know about the change."""

import logging
from collections.abc import Iterator

from ...base.errors import BadInput
from ...base.storage import Store
from ...engine.state import EMA, WEIGHT
from ...job import Job
from ...models.weights import DTYPES
from ...state.catalog import Saved, complete_manifests, find_checkpoints, named_checkpoint
from ...state.identity import photos_digest, recipe_changes, require_same_run
from ...state.inputs import input_changes
from ...state.manifest import Manifest
from .layout import Tensors
from .moments import conversion

log = logging.getLogger(__name__)


def candidates(job: Job, store: Store) -> Iterator[Saved]:
    """In the order in which to try them."""
    name = job.settings.resume_from_checkpoint
    if name != "latest" and not _went_on_from(name, job, store):
        yield named_checkpoint(name, store, job.settings.upload_timeout)
        return
    for saved in find_checkpoints(store).values():
        if saved.is_committed:
            yield saved
        elif saved.shards:
            log.warning("%s is partial: its save was cut off.", saved.url)
        else:
            log.warning("%s is not a dreamfleet checkpoint, and is left alone.", saved.url)


def _went_on_from(name: str, job: Job, store: Store) -> bool:
    """A scheduler repeats the command after each preemption, and that must not go back to `name` each time."""
    newest = next(complete_manifests(store), None)
    if newest is None or newest.settings.get("resume_from_checkpoint") != name:
        return False
    return recipe_changes(newest.settings, job).keys() <= {"max_train_steps"}


def require_fit(manifest: Manifest, job: Job, tensors: Tensors, url: str) -> None:
    """Refuse a checkpoint from which the engine's `tensors` cannot all be restored."""
    require_same_run(manifest.identity, manifest.settings, job, url)
    theirs, ours = _outline(manifest.tensors), _outline(tensors)
    differing = sorted(key for key in theirs.keys() | ours.keys() if theirs.get(key) != ours.get(key))
    if name := next((name for slot, name in differing if slot == WEIGHT), None):
        was, now = (
            outline[WEIGHT, name][0] if (WEIGHT, name) in outline else "not trained" for outline in (theirs, ours)
        )
        raise BadInput(f"{url} belongs to another job: {name} was {was} and is now {now}. Choose another --output_dir.")
    settings = job.settings.model_dump(mode="json")
    was, now = manifest.settings.get("optimizer", "adamw"), settings.get("optimizer", "adamw")
    if was != now or (differing and not conversion(manifest.tensors, tensors)):
        held, needed = (", ".join(sorted({slot for slot, _ in each} - {WEIGHT})) for each in (theirs, ours))
        raise BadInput(
            f"{url} holds the state of another optimizer: --optimizer was {was} ({held}) and is now {now} ({needed}). "
            "Restore that, or `dreamfleet export` the checkpoint and start a new run from the result."
        )


def _outline(tensors: Tensors) -> dict[tuple[str, str], tuple[tuple[int, ...], str]]:
    """Floats convert into one another, and an average can start or end at any step."""
    return {
        (slot, name): (tensor.shape, "float" if DTYPES[tensor.dtype].is_floating_point else tensor.dtype)
        for slot in tensors.keys() - {EMA}
        for name, tensor in tensors[slot].items()
    }


def notices(manifest: Manifest, job: Job, tensors: Tensors) -> Iterator[str]:
    """What differs from the job that saved the checkpoint, and is accepted."""
    for change in recipe_changes(manifest.settings, job).values():
        yield f"{change}; the run goes on with the new value."
    start = job.settings.pretrained_lora_name_or_path
    if start and start != manifest.settings.get("pretrained_lora_name_or_path"):
        yield f"The checkpoint's weights go on, not those of {start}. To start from that, choose another --output_dir."
    if manifest.step > job.settings.max_train_steps:
        yield f"The run is already past --max_train_steps, so step {manifest.step} is exported as it is."
    if manifest.photos != photos_digest(job):
        yield "The photos or their captions have changed; the run goes on with the new ones."
    for change in input_changes({name: digest for name, digest in manifest.inputs.items() if name != "lora"}, job):
        yield f"{change.capitalize()}; the run goes on with the new ones."
    if manifest.global_batch_size != job.global_batch_size:
        unit = "epochs" if job.settings.num_train_epochs else "steps"
        yield (
            f"The global batch was {manifest.global_batch_size} on {manifest.world_size} rank(s), and is now "
            f"{job.global_batch_size} on {job.world_size}. The run goes on from sample {manifest.samples}, for the "
            f"{unit} that are left. To hold the batch, pass --global_batch_size {manifest.global_batch_size}."
        )
    if forms := conversion(manifest.tensors, tensors):
        yield "AdamW's moments were in {}, and are converted to {}.".format(*forms)
    if EMA in tensors and EMA not in manifest.tensors:
        yield "The checkpoint has no moving average, so that starts from its weights."
    if EMA not in tensors and EMA in manifest.tensors:
        yield "The checkpoint's moving average is dropped; the trained weights go on."
