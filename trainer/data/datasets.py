"""`--dataset_name`: a dataset on the Hub or on disk, as a folder of photos."""

import hashlib
import json
import re
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from ..base.errors import BadInput, Failure
from ..base.storage.scratch import can_write
from ..config import Settings
from ..config.spelling import suggest
from .folders import MAX_FILES, is_litter

_SPLIT = re.compile(r"(?<![a-z])(train(?:ing)?|test|validation|valid|val|dev|eval)(?![a-z])")


def dataset_folder(settings: Settings, cache_dir: Path, root: Path | None) -> Path:
    """Where the photos of the dataset's training split are, unpacked from Parquet if that is how they come.

    `root` is this node's copy of a dataset in a bucket or an archive.
    """
    name = str(settings.dataset_name)
    root = root or (Path(name) if Path(name).is_dir() else _download(name, settings, cache_dir))
    if config := settings.dataset_config_name:
        if (root / config).is_dir():
            root /= config
        elif config != "default":
            folders = [path.name for path in root.iterdir() if path.is_dir() and not is_litter(path.name)]
            raise BadInput(f"The dataset {name} has no configuration {config}.{suggest(config, folders)}")
    if tables := _training_tables(root, name):
        return _unpack(tables, settings, cache_dir)
    return next((split for split in (root / "train", root / "data/train") if split.is_dir()), root)


def _download(name: str, settings: Settings, cache_dir: Path) -> Path:
    from huggingface_hub import constants, errors, snapshot_download

    shared, config = Path(constants.HF_HUB_CACHE), settings.dataset_config_name
    cache = (
        shared if (can_write(shared) and not settings.forget_photos) or constants.HF_HUB_OFFLINE else cache_dir / "hub"
    )
    only = None if config in (None, "default") else [f"{config}/*"]
    try:
        return Path(snapshot_download(name, repo_type="dataset", allow_patterns=only, cache_dir=cache))
    except (errors.HFValidationError, errors.RepositoryNotFoundError):
        raise BadInput(
            f"--dataset_name {name} is neither a folder nor a dataset that you can read on the Hub. Check the name. "
            "If it is private or gated, set HF_TOKEN or run `hf auth login`."
        ) from None
    except Exception as error:  # each version of huggingface_hub raises its own HTTP library's errors
        raise Failure(
            f"--dataset_name {name} is not a folder, and could not be fetched from the Hub ({type(error).__name__}). "
            "On nodes with no internet, copy it to a folder or a bucket."
        ) from None


def _training_tables(root: Path, name: str) -> list[Path]:
    tables = {str(path.relative_to(root)): path for path in sorted(root.rglob("*.parquet"))}
    tables = {key: path for key, path in tables.items() if not is_litter(key)}
    training = [key for key in tables if (split := _SPLIT.search(key)) and split[0].startswith("train")] or [*tables]
    configs = {key: key.rpartition("/")[0].partition("/")[0] for key in training}
    if len(names := sorted(set(configs.values()))) > 1:
        training = [key for key in training if configs[key] in ("", "data", "default")]
        if not training:
            raise BadInput(f"The dataset {name} has several parts. Give --dataset_config_name: {', '.join(names)}.")
    return [tables[key] for key in training]


def _unpack(tables: list[Path], settings: Settings, cache_dir: Path) -> Path:
    columns = [settings.image_column, *filter(None, [settings.caption_column])]
    stamps = [(str(table.resolve()), table.stat().st_size, table.stat().st_ctime_ns) for table in tables]
    folder = cache_dir / "datasets" / hashlib.sha256(repr((stamps, columns)).encode()).hexdigest()[:32]
    if folder.is_dir():
        return folder
    folder.parent.mkdir(parents=True, exist_ok=True)
    draft = Path(tempfile.mkdtemp(dir=folder.parent))
    try:
        for number, (picture, caption) in enumerate(row for table in tables for row in _rows(table, columns)):
            if number == MAX_FILES:
                raise BadInput(f"The dataset {settings.dataset_name} has more than {MAX_FILES:,} rows, the limit.")
            file = draft / f"{number:06}.jpg"  # photos are recognised by their content, whatever the ending
            file.write_bytes(picture)
            if settings.caption_column:
                with (draft / "metadata.jsonl").open("a") as metadata:
                    print(json.dumps({"file_name": file.name, settings.caption_column: caption}), file=metadata)
        draft.rename(folder)
    except OSError as error:
        if not folder.is_dir():  # or else another launcher on this node was quicker
            raise Failure(f"The dataset could not be unpacked in {folder.parent}: {error}.") from None
    finally:
        shutil.rmtree(draft, ignore_errors=True)
    return folder


def _rows(table: Path, columns: list[str]) -> Iterator[tuple[bytes, Any]]:
    try:
        from pyarrow import ArrowException, parquet
    except ImportError:
        raise BadInput(f"{table} is Parquet, which needs an extra: pip install 'dreamfleet[parquet]'.") from None
    try:
        file = parquet.ParquetFile(table)
        for column, flag in zip(columns, ("--image_column", "--caption_column"), strict=False):
            if column not in file.schema_arrow.names:
                raise BadInput(f"{table} has no column {column}. Give {flag}: {', '.join(file.schema_arrow.names)}.")
        for batch in file.iter_batches(batch_size=16, columns=columns):
            for row in batch.to_pylist():
                cell = row[columns[0]]
                picture = cell.get("bytes") if isinstance(cell, dict) else cell
                if not isinstance(picture, bytes):
                    raise BadInput(f"The column {columns[0]} of {table} does not hold pictures. See --image_column.")
                yield picture, row[columns[-1]]
    except ArrowException as error:
        raise BadInput(f"{table} is damaged ({error}). Copy it again.") from None
