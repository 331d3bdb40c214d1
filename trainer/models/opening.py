"""From what the user named to a checked `Model`."""

from pathlib import Path

from ..config import Settings
from ..errors import BadInput
from . import layout
from .checks import check_model, identify
from .model import Model


def open_model(settings: Settings, cache_dir: Path, *, weights: bool = True) -> Model:
    source = settings.pretrained_model_name_or_path
    path = Path(source).expanduser().absolute()
    if not (path / layout.INDEX).is_file():
        raise BadInput(f"{source} is not a diffusers folder: it has no {layout.INDEX}.")
    row = identify(layout.read_json(path / layout.INDEX), source)
    model = Model(path=path, source=source, family=row.family, variant=settings.variant)
    check_model(model, weights=weights)
    return model
