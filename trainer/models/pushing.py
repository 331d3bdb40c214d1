"""Upload a finished export to the Hub."""

import logging
import re
from pathlib import Path

from ..config import Settings
from ..errors import BadInput
from ..storage import open_store

log = logging.getLogger(__name__)

CARD = "README.md"


def repository(settings: Settings) -> str:
    return settings.hub_model_id or open_store(settings.output_dir).url().rstrip("/").rpartition("/")[2]


def check_push(settings: Settings) -> None:
    """Find out now, and not after training, that the upload would be refused. Creates nothing."""
    if not settings.push_to_hub:
        return
    import huggingface_hub
    from huggingface_hub.errors import HFValidationError
    from huggingface_hub.utils import validate_repo_id

    from .hub import LOG_IN, explained

    repo = repository(settings)
    try:
        validate_repo_id(repo)
    except HFValidationError:
        raise BadInput(f"{repo!r} cannot name a Hub repository. Give --hub_model_id as owner/name.") from None
    if huggingface_hub.is_offline_mode():
        raise BadInput("--push_to_hub cannot go with HF_HUB_OFFLINE. Drop one of them.")
    if not huggingface_hub.get_token():
        raise BadInput(f"--push_to_hub needs a token that can write: {LOG_IN}.")
    api = huggingface_hub.HfApi()
    with explained(repo, "Or train without --push_to_hub."):
        account = api.whoami()
    if account.get("auth", {}).get("accessToken", {}).get("role") == "read":
        raise BadInput(
            f"--push_to_hub needs a token that can write, and this one can only read. With another, {LOG_IN}."
        )


def push(settings: Settings, folder: Path, exported: list[str]) -> None:
    """One commit with the export and its card. Checkpoints and metrics stay where they are."""
    if not settings.push_to_hub:
        return
    import huggingface_hub

    from .hub import explained
    from .staging import superseded

    files = [*exported, *_card_and_pictures(folder)]
    api = huggingface_hub.HfApi()
    with explained(repository(settings), "The same command repeats the upload, and not the training."):
        # The weights have learnt someone's photos, so publishing them is a step for their owner to take.
        url = api.create_repo(repository(settings), private=True, exist_ok=True)
        earlier = [file.rfilename for file in api.model_info(url.repo_id).siblings or ()]
        changes: list[huggingface_hub.CommitOperation] = [
            *(huggingface_hub.CommitOperationDelete(name) for name in superseded(earlier, exported)),
            *(huggingface_hub.CommitOperationAdd(name, folder / name) for name in files),
        ]
        message = f"Train for {settings.max_train_steps} steps"
        api.create_commit(url.repo_id, changes, commit_message=message)
    log.info("Uploaded to %s", url)


def _card_and_pictures(folder: Path) -> list[str]:
    if not (folder / CARD).is_file():
        return []
    shown = re.findall(r"samples/step-\d+/[\w-]+\.png", (folder / CARD).read_text(encoding="utf-8"))
    return [CARD, *sorted({name for name in shown if (folder / name).is_file()})]
