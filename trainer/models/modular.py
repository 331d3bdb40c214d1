"""The files of a modular pipeline, shown as those of a classic one.

Its index has another name and form, its tokenizer may lie in another component's folder, and it may have no scheduler.
"""

import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from ..base.storage.folder import replace_file
from ..families import SPECS
from . import cache, layout
from .checks import family_of
from .sources import Source, names_in


def as_classic(source: Source, cache_dir: Path) -> Source:
    names = [] if source.file else source.files_in()
    return Modular(source, cache_dir) if layout.MODULAR_INDEX in names and layout.INDEX not in names else source


class Modular(Source):
    def __init__(self, source: Source, cache_dir: Path) -> None:
        self.label, self.unreachable = source.label, source.unreachable
        self._source, self._cache_dir = source, cache_dir
        stored = layout.read_json(source.fetch([layout.MODULAR_INDEX]) / layout.MODULAR_INDEX)
        entries = {name: entry for name, entry in stored.items() if _is_component(entry)}
        index = {name: entry[2].get("type_hint") or entry[:2] for name, entry in entries.items()}
        spec = SPECS[family_of(pipeline := stored.get("_class_name"), self.label)]
        index = {"scheduler": ["diffusers", spec.own_scheduler.get("_class_name")]} | index
        index = {"_class_name": pipeline} | {name: index[name] for name in spec.components if name in index}
        self._linked = [*spec.networks, *filter(layout.is_notice, source.files_in())]

        self._copied: dict[str, str] = {}
        """For each file of the components that have no weights, its path in the source."""
        for name in entries.keys() & {*spec.tokenizers, "scheduler"}:
            folder = entries[name][2].get("subfolder")
            folder = folder if folder in spec.networks else name
            files = set(filter(layout.is_description, source.files_in(folder))) - {"config.json"}
            self._copied |= {f"{name}/{file}": f"{folder}/{file}" for file in files}
        self._written: dict[str, Any] = {layout.INDEX: index}
        if "scheduler" not in entries:
            self._written["scheduler/scheduler_config.json"] = spec.own_scheduler

    def files_in(self, folder: str = "") -> list[str]:
        if folder in self._linked:
            return self._source.files_in(folder)
        return names_in([*self._written, *self._copied, *filter(layout.is_notice, self._linked)], folder)

    def fetch(self, paths: Iterable[str]) -> Path:
        linked = [path for path in paths if path.partition("/")[0] in self._linked]
        root = self._source.fetch([layout.MODULAR_INDEX, *self._copied.values(), *linked])

        def make(folder: Path) -> None:
            for path, content in self._written.items():
                replace_file(folder / path, json.dumps(content, indent=2).encode())
            for path, original in self._copied.items():
                replace_file(folder / path, (root / original).read_bytes())
            for name in self._linked:
                (folder / name).symlink_to(root / name)

        recipe = (root, self._written, self._linked)
        return cache.make_once(self._cache_dir, recipe, [root / path for path in self._copied.values()], make)

    def fetch_head(self, path: str) -> Path:
        return self._source.fetch_head(path)


def _is_component(entry: Any) -> bool:
    return isinstance(entry, list) and len(entry) == 3 and isinstance(entry[2], dict)
