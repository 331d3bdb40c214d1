"""What a command is about to write, held against what is there and against what it reads.

A name is a file's key, or the beginning of many keys followed by `*`.
"""

from collections.abc import Collection, Iterable, Mapping
from pathlib import Path, PurePath

from ..errors import BadInput
from .locations import URL, is_remote, open_store
from .store import Store

SHOWN = 6


def existing(store: Store, names: Iterable[str]) -> list[str]:
    return sorted({key for name in names for key in store.list(name.removesuffix("*")) if _covers(name, key)})


def listed(keys: list[str]) -> str:
    return ", ".join(keys[:SHOWN]) + (f" and {len(keys) - SHOWN} more" if len(keys) > SHOWN else "")


def require_inputs_apart(inputs: Mapping[str, str | None], store: Store, names: Collection[str], flag: str) -> None:
    """Refuse to write `names` where one of `inputs`, by flag, is read from. Links are followed on both sides."""
    targets = [_resolved(store.url(name.removesuffix("/*"))) for name in names]
    for source, location in inputs.items():
        if not location or (URL.fullmatch(location) and not is_remote(location)):
            continue
        place = _resolved(open_store(location).url())
        parts = [place, *map(_resolved, place.glob("*") if isinstance(place, Path) else ())]
        if place == _resolved(store.url()) or any(part.is_relative_to(target) for part in parts for target in targets):
            raise BadInput(
                f"Writing to {store.url()} would change {location}, which is read as {source}. Choose another {flag}."
            )


def _covers(name: str, key: str) -> bool:
    return name.endswith("*") or key == name or key.startswith(f"{name}/")


def _resolved(location: str | Path) -> PurePath:
    return PurePath(location) if is_remote(location) else Path(location).resolve()
