"""The licence of a base model, as far as its own files name one."""

import re
from contextlib import suppress
from pathlib import Path

import yaml

from ..base.errors import Failure
from . import layout
from .model import Model
from .sources import locate

HEADER_KEY = "modelspec.license"
LONGEST_NAME = 200


def licence_of(model: Model, revision: str | None, cache_dir: Path) -> str | None:
    """A card that says "other" and no more leaves it to the licence's own title."""
    fields = card_fields(model.path)
    named = fields.get("license_name") or fields.get("license")
    if named in (None, "other"):
        named = _title(model.path) or in_header(model.source, revision, cache_dir) or named
    return _one_line(named or "") or None


def card_fields(folder: Path) -> dict[str, str]:
    """The licence fields of the model's card."""
    try:
        front = re.match(r"\s*---\s*\n(.*?)\n---", _text(folder / "README.md"), re.DOTALL)
        card = yaml.safe_load(front[1]) if front else None
    except yaml.YAMLError:
        return {}
    if not isinstance(card, dict):
        return {}
    fields = {key: card[key] for key in ("license", "license_name") if isinstance(card.get(key), str)}
    link = str(card.get("license_link"))
    return fields | {"license_link": link} if link.startswith("https://") else fields  # a relative one would dangle


def in_header(location: str, revision: str | None, cache_dir: Path) -> str | None:
    """What a single file says of itself. The card of the pipeline that lends it configs is another model's."""
    if location.partition("?")[0].endswith(".safetensors"):
        with suppress(Failure, OSError):  # a model card is not worth failing a finished run
            source = locate(location, cache_dir, revision)
            return _one_line(str(source.metadata(source.only_file("model")).get(HEADER_KEY, ""))) or None
    return None


def _title(folder: Path) -> str | None:
    for name in layout.files_in(folder):
        if name.upper().startswith("LICENSE"):
            lines = (line.strip("#*= \t") for line in _text(folder / name).splitlines())
            if title := next((line for line in lines if line and not line.startswith("Copyright")), None):
                return f"{_one_line(title)} (see {name})"
    return None


def _text(file: Path) -> str:
    with suppress(OSError):
        return file.read_text("utf-8-sig", "replace")
    return ""


def _one_line(text: str) -> str:
    return "".join(filter(str.isprintable, " ".join(text.split())))[:LONGEST_NAME]
