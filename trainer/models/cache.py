"""What is made from a model's files, once on each node: converted components, and pipelines assembled from links."""

import hashlib
import json
import logging
import shutil
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

from ..base.storage.folder import locked
from ..base.storage.scratch import human_size, require_space
from . import layout
from .lazy import LazyTensor, write_tensors

log = logging.getLogger(__name__)


def make_once(cache_dir: Path, recipe: object, inputs: Iterable[Path], make: Callable[[Path], None]) -> Path:
    """The folder that `make` fills, reused until the recipe or one of the input files changes."""
    stats = {str(file): file.stat() for file in set(inputs)}
    # `cp -p` can keep a size and a modification time, but not a change time.
    versions = sorted((name, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns) for name, stat in stats.items())
    folder = cache_dir / "models" / hashlib.blake2b(repr((recipe, versions)).encode(), digest_size=12).hexdigest()
    with locked(folder.with_suffix(".lock")):
        if not folder.exists():
            partial = folder.with_suffix(".partial")
            shutil.rmtree(partial, ignore_errors=True)  # a killed process's
            partial.mkdir()
            try:
                make(partial)
                partial.rename(folder)
            finally:
                shutil.rmtree(partial, ignore_errors=True)
    return folder


def convert(configs: Path, stem: str, tensors: Mapping[str, LazyTensor], cache_dir: Path, *, weights: bool) -> Path:
    """A component's folder, with the configs of another and these tensors."""
    descriptions = [configs / name for name in filter(layout.is_description, layout.files_in(configs))]
    pieces = [piece for made in tensors.values() for piece in made.pieces]

    def make(folder: Path) -> None:
        if weights and (size := sum(piece.nbytes for piece in pieces)) > 10**8:
            require_space(folder, size, f"a converted copy of {pieces[0].file.name}", "--work_dir")
            log.info("Converting %s of %s, once for this node", human_size(size), pieces[0].file.name)
        for file in descriptions:
            shutil.copyfile(file, folder / file.name)
        write_tensors(folder / f"{stem}.safetensors", tensors, weights=weights)

    return make_once(cache_dir, (stem, tensors, weights), [*descriptions, *(piece.file for piece in pieces)], make)


def amend(file: Path, changes: dict[str, Any], cache_dir: Path) -> Path:
    """A folder with a changed copy of a config."""

    def make(folder: Path) -> None:
        (folder / file.name).write_text(json.dumps(layout.read_json(file) | changes, indent=2))

    return make_once(cache_dir, changes, [file], make)


def assemble(entries: Mapping[str, Path], cache_dir: Path) -> Path:
    """A folder with these entries: the one that they are in already, or else one of links."""
    root = entries[layout.INDEX].parent
    if all(target == root / name for name, target in entries.items()):
        return root

    def make(folder: Path) -> None:
        for name, target in entries.items():
            (folder / name).symlink_to(target)

    return make_once(cache_dir, entries, [], make)
