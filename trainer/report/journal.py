"""Files of JSON lines that grow as the run goes, and go back with it when it resumes from an earlier step."""

import json
import math
from contextlib import suppress
from pathlib import Path
from typing import Any

from ..base.storage.folder import disk_errors, replace_file

Row = dict[str, Any]


class Journal:
    def __init__(self, path: Path, *, last_step: float = math.inf) -> None:
        """Continue the file, less any rows after `last_step`: those steps are about to be taken again."""
        self._path = path
        with disk_errors(path):
            self.rows = [row for row in read_rows(path) if row["step"] <= last_step]
            self._rewrite()

    def append(self, row: Row) -> None:
        row = _finite(row)
        self.rows.append(row)
        with disk_errors(self._path):
            self._file.write(_line(row))
            self._file.flush()

    def amend(self, step: int, **values: float) -> None:
        """Add to the last row, if it is that step's. The file is replaced whole, so that a kill cannot cost the row."""
        if self.rows and self.rows[-1]["step"] == step:
            self.rows[-1] |= _finite(values)
            self.close()
            with disk_errors(self._path):
                self._rewrite()

    def _rewrite(self) -> None:
        replace_file(self._path, "".join(map(_line, self.rows)).encode())
        self._file = self._path.open("a", encoding="utf-8")

    def close(self) -> None:
        with suppress(OSError):  # all that is left to write is a row whose failure `append` has raised
            self._file.close()


def read_rows(path: Path) -> list[Row]:
    """The whole rows of a file. A kill can tear the last line, and a power cut can leave zeros in its place."""
    rows = []
    for line in path.read_bytes().splitlines() if path.is_file() else ():
        try:
            row = json.loads(line)
        except ValueError:
            continue
        if isinstance(row, dict) and isinstance(row.get("step"), int):
            rows.append(_finite(row))
    return rows


def _line(row: Row) -> str:
    return json.dumps(row, allow_nan=False) + "\n"


def _finite(value: Any) -> Any:
    """JSON has no NaN or infinity, and strict readers refuse a file with one: they become null."""
    if isinstance(value, float):
        return value if math.isfinite(value) else None
    if isinstance(value, dict):
        return {key: _finite(each) for key, each in value.items()}
    return value
