"""Upload a finished export to the Hub."""

import logging
import re
from pathlib import Path
from typing import Any

from ..base.errors import BadInput
from ..base.storage import open_store
from ..config import Settings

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
    with explained(repo, "Or train without --push_to_hub."):
        account = huggingface_hub.HfApi().whoami()
        repo = repo if "/" in repo else f"{account['name']}/{repo}"
        token = account.get("auth", {}).get("accessToken", {})
        writable = _hub_allows_writing(repo)
    if token.get("role") == "read":
        raise BadInput(
            f"--push_to_hub needs a token that can write, and this one can only read. With another, {LOG_IN}."
        )
    if not (_has_write_scope(account, token, repo) if writable is None else writable):
        raise BadInput(
            f"This token of {account['name']}'s cannot write to {repo}. Check --hub_model_id. A fine-grained token "
            f"needs write access to that repository, or to its owner's if it is new. With another token, {LOG_IN}."
        )


def _hub_allows_writing(repo: str) -> bool | None:
    """None if the Hub does not say, as for a repository that has yet to be created."""
    from huggingface_hub import HfApi
    from huggingface_hub.utils import build_hf_headers, get_session

    from .hub import TIMEOUT

    api = HfApi()
    url = f"{api.endpoint}/api/models/{repo}/auth-check/write"  # `auth_check(write=True)` is not in every 1.x
    status = get_session().get(url, headers=build_hf_headers(), timeout=TIMEOUT).status_code
    if status == 403 and api.repo_exists(repo):
        return False
    return True if status == 200 else None


def _has_write_scope(account: dict[str, Any], token: dict[str, Any], repo: str) -> bool:
    """By what `whoami` says. What it leaves out counts for the token."""
    owner = repo.lower().partition("/")[0]
    roles = {org["name"].lower(): org.get("roleInOrg") for org in account.get("orgs", ())}
    if roles.get(owner) == "read":
        return False
    if (scopes := token.get("fineGrained", {}).get("scoped")) is None:
        return token.get("role") != "write" or owner in (account["name"].lower(), *roles)
    return any(
        (scope["entity"].get("type"), scope["entity"].get("name", "").lower())
        in (("user", owner), ("org", owner), ("model", repo.lower()))
        for scope in scopes
        if {"repo.write", "repo.content.write"}.intersection(scope["permissions"])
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
    repo = repository(settings)
    with explained(repo, "The same command repeats the upload, and not the training."):
        # A token for one repository may not create it, and the library then looks it up, by its full name only.
        repo = repo if "/" in repo else f"{api.whoami()['name']}/{repo}"
        # The weights have learnt someone's photos, so publishing them is a step for their owner to take.
        url = api.create_repo(repo, private=True, exist_ok=True)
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
