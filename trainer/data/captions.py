"""Each photo's caption, from a file beside it or from a table for the whole folder."""

import csv
import io
import json
import math
import posixpath
import re
import unicodedata
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from ..base.errors import BadInput
from ..config.spelling import suggest
from ..config.text import MIB, read_text
from .folders import PICTURES, Listing, fold

MAX_CAPTION_BYTES = MIB
MAX_METADATA_BYTES = 256 * MIB
_FILE_COLUMNS = ("file_name", "filename", "image_file_name", "file", "image", "image_path", "path")
_CAPTION_COLUMNS = ("text", "caption", "prompt")
_HEADER_WITHIN = 20
_NO_CAPTION = {"nan", "NaN", "NA", "N/A", "#N/A", "null", "NULL", "None"}  # as pandas, R, Excel and SQL write a gap
_HALF_A_CHARACTER = re.compile("[\ud800-\udfff]")
_CONTROL = re.compile(r"[\x00-\x08\x0e-\x1f]")  # `read_text` refuses these, but cannot see those that JSON escapes

Rows = Iterator[tuple[int, dict[str, Any]]]


def tidy(caption: str) -> str:
    """One line with single spaces and composed accents, so that an editor's habits never reach a tokenizer."""
    return " ".join(unicodedata.normalize("NFC", caption).replace("\u200b", "").split())


def read_captions(listing: Listing, column: str | None) -> tuple[dict[Path, str], list[str]]:
    """The captions, and every problem with them. Those that describe no photo are added to `listing.skipped`."""
    found: dict[Path, tuple[str, str]] = {}
    problems: list[str] = []

    def add(picture: Path, caption: str, origin: str) -> None:
        if half := _HALF_A_CHARACTER.search(caption):
            problems.append(f"{origin}: the caption has half an emoji ({half[0]!a}). Complete or remove it.")
        elif control := _CONTROL.search(caption):
            problems.append(f"{origin}: the caption has a control character ({control[0]!a}). Remove it.")
        elif (caption := tidy(caption)) and found.setdefault(picture, (caption, origin))[0] != caption:
            problems.append(f"{picture} has two captions that differ: {found[picture][1]} and {origin}. Keep one.")

    unused = dict(listing.captions)
    for picture in listing.pictures:
        name = next((name for name in listing.names(picture) if name in listing.captions), "")
        unused.pop(name, None)
        for file in listing.captions.get(name, ()):
            try:
                add(picture, read_text(file, MAX_CAPTION_BYTES), str(file))
            except BadInput as error:
                problems.append(str(error))
    listing.skipped |= {file: "text with no photo of that name" for files in unused.values() for file in files}

    if column and not listing.metadata:
        problems.append(f"--caption_column is {column}, but {listing.root} has no metadata.jsonl or metadata.csv.")
    exact = {path.as_posix(): path for path in listing.pictures}
    folded = {fold(name): path for name, path in exact.items()}
    for table in listing.metadata:
        try:
            for picture, caption, origin in _match(
                table, column, listing, lambda n: exact.get(n) or folded.get(fold(n))
            ):
                add(picture, caption, origin)
        except BadInput as error:
            problems.append(str(error))
    return {picture: caption for picture, (caption, _) in found.items()}, problems


def _match(
    table: Path, column: str | None, listing: Listing, find: Callable[[str], Path | None]
) -> Iterator[tuple[Path, str, str]]:
    """The table's rows, each with the photo that it names."""
    text = read_text(table, MAX_METADATA_BYTES)
    is_csv = table.suffix.lower() == ".csv" and text.strip()
    rows = list(_csv_rows(text, table) if is_csv else _json_rows(text, table))
    if not rows:
        listing.skipped[table] = "it has no rows"
        return
    columns = list(dict.fromkeys(key for _, row in rows for key in row))
    file_column = _pick(_FILE_COLUMNS, columns, table, "Call the one that names the photos file_name.")
    wanted = (_heading(column),) if column else _CAPTION_COLUMNS
    caption_column = _pick(wanted, columns, table, "Name the one with captions in --caption_column.")
    if not any(_cell(row.get(caption_column)) for _, row in rows):
        listing.skipped[table] = f"its column {caption_column} is empty"
    strays = []
    for line, row in rows:
        written = str(row.get(file_column) or "").strip()
        name = posixpath.normpath(written.replace("\\", "/"))
        caption = row.get(caption_column)
        if isinstance(caption, bool | list | dict):
            raise BadInput(f"{table}, line {line}: {caption_column} should be one piece of text.")
        if picture := find(f"{table.parent.as_posix()}/{name}"):
            yield picture, _cell(caption), f"{table}, line {line}"
        else:
            strays.append(f"{written!r} on line {line}")
    if len(strays) == len(rows):
        raise BadInput(f"{table} names no photo that exists, such as {strays[0]}. Give paths from its own folder.")
    if strays:
        listing.skipped[table] = f"{len(strays)} of its rows name no photo, such as {strays[0]}"


def _cell(value: object) -> str:
    is_gap = value is None or (isinstance(value, float) and not math.isfinite(value))
    return "" if is_gap or str(value).strip() in _NO_CAPTION else str(value)


def _pick(wanted: tuple[str, ...], columns: list[str], table: Path, fix: str) -> str:
    for name in wanted:
        if name in columns:
            return name
    hint = suggest(wanted[0], columns)
    raise BadInput(f"{table} has no column {wanted[0]}, only {', '.join(columns[:20])}.{hint} {fix}")


def _heading(name: str) -> str:
    return re.sub(r"[\s-]+", "_", tidy(name).lower())


def _json_rows(text: str, table: Path) -> Rows:
    """Objects one after another, however they are laid out: a line each, indented, or in an array."""
    decoder, between = json.JSONDecoder(strict=False), re.compile(r"[\s,\[\]]*")
    position, counted, line = 0, 0, 1
    while (gap := between.match(text, position)) and (start := gap.end()) < len(text):
        line, counted = line + text.count("\n", counted, start), start
        try:
            row, position = decoder.raw_decode(text, start)
        except (ValueError, RecursionError):
            row = None
        if not isinstance(row, dict):
            example = '{"file_name": "dog.jpg", "text": "a photo of sks dog"}'
            raise BadInput(f"{table}, line {line} is not a JSON object. Write it like {example}, with straight quotes.")
        yield line, {_heading(key): value for key, value in row.items()}


def _csv_rows(text: str, table: Path) -> Rows:
    """Not `csv.DictReader`, which takes a title for the header, and lets an open quote swallow rows in silence."""
    lines = io.StringIO(text).readlines()
    start, delimiter, header = _find_header(lines, table)
    reader = csv.reader([*lines[start + 1 :], "\n", "\n"], delimiter=delimiter, skipinitialspace=True)
    line = start + 2
    try:
        for cells in reader:
            if (cells and reader.line_num > len(lines) - start) or any(_holds_a_row(cell, delimiter) for cell in cells):
                raise csv.Error("a quotation mark is never closed")
            if any(cell.strip() for cell in cells[len(header) :]):
                raise csv.Error(f"more cells than the header has. Put a caption with {delimiter!r} in double quotes")
            if any(cell.strip() for cell in cells) and [_heading(cell) for cell in cells[: len(header)]] != header:
                yield line, dict(zip(header, cells, strict=False))
            line = start + 2 + reader.line_num
    except csv.Error as error:
        raise BadInput(f"{table}, line {line}: {error}.") from None


def _holds_a_row(cell: str, delimiter: str) -> bool:
    """An open quotation mark is closed by the next row's, and the photo's name between them gives that away."""
    pieces = cell.replace("\n", delimiter).split(delimiter) if "\n" in cell.strip() else []
    return any(piece.strip(' "').lower().endswith(tuple(PICTURES)) for piece in pieces)


def _find_header(lines: list[str], table: Path) -> tuple[int, str, list[str]]:
    """The header's line and delimiter. Spreadsheets choose the delimiter by locale, and may put a title first."""
    for number, line in enumerate(lines[:_HEADER_WITHIN]):
        for delimiter in ",;\t|":
            cells = next(csv.reader([line[:10_000]], delimiter=delimiter, skipinitialspace=True), [])
            header = [_heading(cell) for cell in cells]
            while header and not header[-1]:
                header.pop()
            if len(header) > 1 and set(header) & set(_FILE_COLUMNS):
                if twice := [name for name in header if name and header.count(name) > 1]:
                    raise BadInput(f"{table} has two columns called {twice[0]}. Rename one.")
                return number, delimiter, header
    raise BadInput(f"{table} has no header that names a file_name and a caption column. Begin it with: file_name,text")
