"""Experiment trackers. Each is imported only when it is asked for."""

from importlib.util import find_spec
from pathlib import Path
from tempfile import TemporaryFile
from typing import TYPE_CHECKING, Protocol

from ...base.errors import BadInput
from ...base.storage.scratch import require_writable
from ...config import Settings
from ..verdict import Preview

if TYPE_CHECKING:
    from ..history import History


class Tracker(Protocol):
    def step(self, step: int, row: dict[str, float]) -> None: ...

    def preview(self, preview: Preview, recommended: int | None) -> None: ...

    def export(self, files: list[str]) -> None: ...

    def flush(self) -> list[str]:
        """Bring the tracker's files in the output up to date, and name them. It is also called after `close`."""

    def close(self, state: str) -> None: ...


def chosen_trackers(settings: Settings) -> list[str]:
    if settings.report_to == "all":
        return [name for name in ("tensorboard", "wandb") if find_spec(name)]
    return [] if settings.report_to == "none" else [settings.report_to]


def check(settings: Settings) -> None:
    """Refuse, before any worker starts, a tracker that could not work."""
    names = chosen_trackers(settings)
    for name in names:
        if not find_spec(name):
            raise BadInput(f"--report_to {name} needs the {name} package. Install it with: pip install {name}")
    if "tensorboard" in names:
        _check_logging_dir(settings.logging_dir)
    if "wandb" in names:
        from .wandb import check_login

        check_login()


def _check_logging_dir(location: str) -> None:
    if "://" in location:
        raise BadInput("--logging_dir must be a folder. A relative one lies within the output, even in a bucket.")
    if (folder := Path(location).expanduser()).is_absolute():
        require_writable(folder, "--logging_dir")


def open_trackers(history: "History") -> list[Tracker]:
    names = chosen_trackers(history.job.settings)
    trackers: list[Tracker] = []
    if "tensorboard" in names:
        from .tensorboard import TensorBoard

        trackers.append(TensorBoard(history))
    if "wandb" in names:
        from .wandb import WandB

        trackers.append(WandB(history))
    return trackers
