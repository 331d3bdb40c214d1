"""Text files as editors, shells and spreadsheets save them. Every file that a user writes is read through here."""

import codecs
import logging
import re
from pathlib import Path

from ..errors import BadInput

log = logging.getLogger(__name__)

MIB = 2**20
_MARKS = {  # UTF-32's little-endian mark begins with UTF-16's, so it comes first
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
    codecs.BOM_UTF8: "utf-8-sig",
}
_CONTROL = re.compile(r"[\x00-\x08\x0e-\x1f]")
# Western text has an accent here and there. Cyrillic or CJK misread as Windows-1252 has nothing else.
_MISREAD = re.compile(r"[^\x00-\x7f\xa0]{4}")


def read_text(path: Path, limit: int) -> str:
    """The file's text with \\n line ends and no byte-order mark. `limit` is in bytes."""
    try:
        with path.open("rb") as file:
            data = file.read(limit + 1)
    except OSError as error:
        raise BadInput(f"{path} cannot be read: {error.strerror}.") from None
    if len(data) > limit:
        raise BadInput(f"{path} is larger than {limit / MIB:g} MiB, the limit for such a file. Is it the right one?")
    if data.startswith(b"{\\rtf"):
        raise BadInput(f"{path} is rich text. Save it as plain text.")
    try:
        text = _decode(data, path).rstrip("\x00\x1a").replace("\ufeff", "")
    except UnicodeDecodeError:
        raise BadInput(f"{path} is not in an encoding that can be recognised. Save it as UTF-8.") from None
    if _CONTROL.search(text):
        raise BadInput(f"{path} is not a text file. Save it as plain text in UTF-8.")
    return re.sub(r"\r+\n|\r", "\n", text)


def _decode(data: bytes, path: Path) -> str:
    for mark, encoding in _MARKS.items():
        if data.startswith(mark):
            return data.decode(encoding)
    even, odd = data[0::2].count(0), data[1::2].count(0)
    if abs(even - odd) > len(data) / 4:  # UTF-16 with no mark: most characters have one zero byte
        return data.decode("utf-16-le" if odd > even else "utf-16-be")
    try:
        return data.decode("utf-8")
    except UnicodeDecodeError:
        text = data.decode("cp1252")
        if _MISREAD.search(text):
            raise
    if not _CONTROL.search(text):
        word = re.findall(r"\w*[^\x00-\x7f]\w*", text)[0]
        log.warning("%s is not UTF-8, so it was read as Windows-1252. If %r is wrong, save it as UTF-8.", path, word)
    return text
