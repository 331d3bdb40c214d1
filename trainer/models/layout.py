"""How diffusers lays a pipeline out in a folder, and which of the files there are needed.

These functions take names, so that they serve for a folder, a bucket and a Hub repository alike.
"""

import json
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NoReturn

from ..base.errors import BadInput
from .headers import LFS_POINTER, describe_impostor

INDEX, MODULAR_INDEX = "model_index.json", "modular_model_index.json"
LORA_FILE = "pytorch_lora_weights.safetensors"
PEFT_STEM, PEFT_CONFIG = "adapter_model.", "adapter_config.json"
FINGERPRINT = "_fingerprint"
"""In the index of a copy that `fetch` made. diffusers ignores keys that begin with an underscore."""

# Libraries disagree on whether the variant precedes or follows the number of a shard.
WEIGHTS = re.compile(
    r"(?P<stem>diffusion_pytorch_model|pytorch_model|model)"
    r"(?:\.(?P<early>\w+))?(?P<shard>-\d{5}-of-(?P<count>\d{5}))?(?:\.(?P<late>\w+))?"
    r"\.(?P<format>safetensors|bin)"
)
SMALL_FILES = (".json", ".txt", ".model", ".jinja")


def weight_files(names: Iterable[str], variant: str | None) -> list[str]:
    """One complete set of weights among the files of one component.

    As in diffusers, a component that lacks the variant falls back to its plain files. Safetensors beat pickles.
    """
    sets: dict[tuple[str | None, str, int], list[str]] = {}
    for name in sorted(names):
        if match := WEIGHTS.fullmatch(name):
            sets.setdefault((match["early"] or match["late"], match["format"], int(match["count"] or 1)), []).append(
                name
            )

    def preference(key: tuple[str | None, str, int]) -> tuple[object, ...]:
        found, format_, count = key
        return found != variant, found is not None, format_ == "bin", len(sets[key]) < count, found != "fp16", -count

    return sets[min(sets, key=preference)] if sets else []


def variant_of(name: str) -> str | None:
    match = WEIGHTS.fullmatch(name)
    return (match["early"] or match["late"]) if match else None


def shard_count(name: str) -> int:
    match = WEIGHTS.fullmatch(name)
    return int(match["count"] or 1) if match else 1


def is_description(name: str) -> bool:
    """Whether a component's file is a config or a vocabulary, as opposed to weights, their index, or code."""
    return name.endswith(SMALL_FILES) and ".index." not in name and not name.startswith(".")


def is_notice(name: str) -> bool:
    """Whether a file at the top of a model is its card or its licence."""
    return name == "README.md" or name.upper().startswith("LICENSE")


def is_whole(names: list[str]) -> bool:
    """Whether an optional component is there. People delete a safety checker's weights and leave its config."""
    return bool(weight_files(names, None) if "config.json" in names else names)


def shard_indexes(name: str) -> set[str]:
    """The names that the index of a shard may have. Libraries have put the variant in three places."""
    match = WEIGHTS.fullmatch(name)
    if not match or not match["shard"]:
        return set()
    stem, suffix, tag = match["stem"], match["format"], f".{variant_of(name)}" if variant_of(name) else ""
    return {f"{stem}.{suffix}.index{tag}.json", f"{stem}.{suffix}{tag}.index.json", f"{stem}{tag}.{suffix}.index.json"}


def needed_files(names: list[str], variant: str | None) -> list[str]:
    """Those of one component's files that it takes to load it."""
    weights = weight_files(names, variant)
    indexes = shard_indexes(weights[0]).intersection(names) if weights else ()
    return [*filter(is_description, names), *weights, *indexes]


def files_in(folder: Path) -> list[str]:
    return sorted(file.name for file in folder.iterdir() if file.is_file()) if folder.is_dir() else []


def read_json(file: Path) -> dict[str, Any]:
    try:
        content = file.read_bytes()
    except OSError as error:
        raise BadInput(f"Cannot read {file}: {error.strerror}. Download or copy the model again.") from None
    if content.startswith(LFS_POINTER):
        raise BadInput(f"{file} {describe_impostor(content)}")
    try:
        parsed = json.loads(content)
    except (ValueError, RecursionError) as error:
        raise BadInput(f"{file} is not valid JSON ({error}). Download or copy it again.") from None
    if not isinstance(parsed, dict):
        raise BadInput(f"{file} does not hold a JSON object. Download or copy it again.")
    return parsed


class ComponentConfig(dict[str, Any]):
    """Only the code that reads a key knows that it is needed, so that is when its absence is refused."""

    def __init__(self, file: Path) -> None:
        super().__init__(read_json(file))
        self._file = file

    def __missing__(self, key: str) -> NoReturn:
        raise BadInput(f'{self._file} has no "{key}". Add it, or download or copy the file again.')


def listed_components(index: dict[str, Any]) -> dict[str, tuple[str, str]]:
    """The library and class of each component that a model_index.json names."""
    return {
        name: (str(entry[0]), str(entry[1]))
        for name, entry in index.items()
        if re.fullmatch(r"[a-z]\w*", name) and isinstance(entry, list) and len(entry) == 2 and all(entry)
    }
