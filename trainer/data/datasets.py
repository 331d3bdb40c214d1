"""`--dataset_name`: a dataset on the Hub or on disk, as a folder of photos."""

import hashlib
import json
import logging
import re
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from urllib.parse import quote

from ..base.errors import BadInput, Failure
from ..base.storage.scratch import can_write
from ..config import Settings
from ..config.groups.data import COLUMN
from ..config.spelling import suggest
from .folders import MAX_FILES, is_litter

log = logging.getLogger(__name__)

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
    if columns := reference_columns(settings):
        raise BadInput(
            f"The dataset {name} is not Parquet, so it has no column {columns[0]}. Give the folder of the pictures "
            "before the edit as --reference_data_dir, and that of the results as --instance_data_dir."
        )
    if settings.image_column != "image":
        log.warning("--image_column has no effect on %s, which is not Parquet: all its pictures are photos.", name)
    return next((split for split in (root / "train", root / "data/train") if split.is_dir()), root)


def reference_columns(settings: Settings) -> list[str]:
    return [each.removeprefix(COLUMN) for each in settings.reference_data_dir if each.startswith(COLUMN)]


def column_folder(photos: Path, column: str) -> Path:
    """Where a column of references is unpacked. It is hidden, so that they do not pass for photos."""
    return photos / f".column-{quote(column, safe='')}"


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
    references = reference_columns(settings)
    pictures = [(settings.image_column, "--image_column"), *((column, "--cond_image_column") for column in references)]
    if settings.image_column in references:
        raise BadInput(f"The column {settings.image_column} is given for the photos and for their references.")
    columns = dict([*pictures, (settings.caption_column, "--caption_column")] if settings.caption_column else pictures)
    stamps = [(str(table.resolve()), table.stat().st_size, table.stat().st_ctime_ns) for table in tables]
    folder = cache_dir / "datasets" / hashlib.sha256(repr((stamps, [*columns], references)).encode()).hexdigest()[:32]
    if folder.is_dir():
        return folder
    folder.parent.mkdir(parents=True, exist_ok=True)
    draft = Path(tempfile.mkdtemp(dir=folder.parent))
    try:
        homes = {settings.image_column: draft} | {column: column_folder(draft, column) for column in references}
        for home in homes.values():
            home.mkdir(exist_ok=True)
        for number, row in enumerate(row for table in tables for row in _rows(table, columns)):
            if number == MAX_FILES:
                raise BadInput(f"The dataset {settings.dataset_name} has more than {MAX_FILES:,} rows, the limit.")
            name = f"{number:06}.jpg"  # photos are recognised by their content, whatever the ending
            for column, home in homes.items():
                (home / name).write_bytes(_picture(row[column], column, columns[column], settings))
            if captions := settings.caption_column:
                with (draft / "metadata.jsonl").open("a") as metadata:
                    print(json.dumps({"file_name": name, captions: row[captions]}), file=metadata)
        draft.rename(folder)
    except OSError as error:
        if not folder.is_dir():  # or else another launcher on this node was quicker
            raise Failure(f"The dataset could not be unpacked in {folder.parent}: {error}.") from None
    finally:
        shutil.rmtree(draft, ignore_errors=True)
    return folder


def _picture(cell: Any, column: str, flag: str, settings: Settings) -> bytes:
    picture = cell.get("bytes") if isinstance(cell, dict) else cell
    if not isinstance(picture, bytes):
        raise BadInput(f"The column {column} of {settings.dataset_name} does not hold pictures. See {flag}.")
    return picture


def _rows(table: Path, columns: dict[str, str]) -> Iterator[dict[str, Any]]:
    """`columns` has the flag that named each."""
    try:
        from pyarrow import ArrowException, parquet
    except ImportError:
        raise BadInput(f"{table} is Parquet, which needs an extra: pip install 'dreamfleet[parquet]'.") from None
    try:
        file = parquet.ParquetFile(table)
        for column, flag in columns.items():
            if column not in file.schema_arrow.names:
                raise BadInput(f"{table} has no column {column}. Give {flag}: {', '.join(file.schema_arrow.names)}.")
        for batch in file.iter_batches(batch_size=16, columns=[*columns]):
            yield from batch.to_pylist()
    except ArrowException as error:
        raise BadInput(f"{table} is damaged ({error}). Copy it again.") from None
