"""Which of an output's files are the run's to write. All others are the user's, and are never replaced."""

import hashlib
import shlex
from collections.abc import Mapping
from typing import Any

from ..base.errors import BadInput
from ..base.storage.clashes import existing, listed
from ..base.storage.locations import is_remote
from ..base.storage.store import Store, read_if_present
from ..job import Job
from ..models import Model
from ..models.layout import LORA_FILE
from ..models.staging import export_names
from .catalog import Saved
from .manifest import Manifest
from .output import ATTEMPTS, CARD, METRICS, PAGE, PREVIEWS
from .ranking import RANKING
from .record import Record


def written_names(settings: Mapping[str, Any], model: Model) -> set[str]:
    """What a run with these settings writes, besides its checkpoints and pictures, whose names are its own."""
    previews = ["samples/step-*"] if settings.get("validation_prompt") else []
    ranking = [RANKING] if settings.get("export_prompt") else []
    return {CARD, PAGE, METRICS, ATTEMPTS, PREVIEWS, *previews, *ranking, *export_names(settings, model)}


def take_names(store: Store, job: Job, previous: Record | None, newest: Manifest | None) -> list[str]:
    """All names that the run owns from now on. It gets a new one only if no file has it."""
    owned = set(previous.owns if previous else ())
    for earlier in (previous, newest):
        if earlier:
            owned |= written_names(earlier.settings, job.model)
    needed = written_names(job.settings.model_dump(), job.model)
    if not _card_is_ours(store, previous):
        owned.discard(CARD)
    if theirs := existing(store, needed - owned):
        raise BadInput(
            f"{store.url()} holds files that this run did not write and would replace: {listed(theirs)}. "
            "Move them away, or choose another --output_dir."
        )
    return sorted(owned | needed)


def card_digest(store: Store) -> str | None:
    card = read_if_present(store, CARD)
    return None if card is None else hashlib.sha256(card).hexdigest()


def card_is_marked(store: Store) -> bool:
    return b"trained with dreamfleet" in (read_if_present(store, CARD) or b"")


def _card_is_ours(store: Store, previous: Record | None) -> bool:
    """It comes last, so a user may write one meanwhile. And it is the one file that people edit."""
    if previous and previous.card:
        return card_digest(store) == previous.card
    return card_is_marked(store)


def refuse_scripts_checkpoint(saved: Saved, job: Job) -> None:
    """If diffusers' script saved it, say how to go on from its weights. Its optimizer's state is a pickle."""
    if saved.is_committed:
        return
    url = saved.url.rstrip("/")
    folders = {name.partition("/")[0] for name in saved.files}
    if LORA_FILE in saved.files:
        how = f"add --pretrained_lora_name_or_path {shlex.quote(f'{url}/{LORA_FILE}')}"
    elif parts := [name for name in job.model.spec.networks if name in folders]:
        copy = ["aws", "s3", "sync"] if is_remote(url) else ["cp", "-r"]
        commands = [["dreamfleet", "fetch", job.model.source, "start"], ["rm", "-r", *(f"start/{p}" for p in parts)]]
        commands += [[*copy, f"{url}/{part}", f"start/{part}"] for part in parts]
        how = f"run `{' && '.join(map(shlex.join, commands))}`, then give --pretrained_model_name_or_path start"
    else:
        return
    raise BadInput(
        f"{url} was saved by a diffusers script, and cannot be resumed. To go on from its weights with a new "
        f"optimizer, {how} and another --output_dir, leave out --resume_from_checkpoint, and count the steps from 0. "
        "To start over, only choose another --output_dir."
    )
