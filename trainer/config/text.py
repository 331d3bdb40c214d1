"""Text files as editors, shells and spreadsheets save them. Every file that a user writes is read through here."""

import logging
import re
from pathlib import Path

import chardet

from ..base.errors import BadInput

log = logging.getLogger(__name__)

MIB = 2**20
# A caption is too short to tell more apart: with Windows-1250 among these "crêpe" is misread, and with 1251 "à la".
_ENCODINGS = ("ascii", "utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252", "cp1254")
_CONTROL = re.compile(r"[\x00-\x08\x0e-\x1f]")
_GARBLED = re.compile(r"[^\x00-\x7f\xa0]{4}")  # no Western word has such a run, and another alphabet is little else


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
    encoding = chardet.detect(data, max_bytes=limit, include_encodings=_ENCODINGS)["encoding"] or "utf-8"
    try:
        text = data.decode(encoding).rstrip("\x00\x1a").replace("\ufeff", "")
    except UnicodeDecodeError:
        raise BadInput(f"{path} is not in an encoding that can be recognised. Save it as UTF-8.") from None
    if _CONTROL.search(text):
        raise BadInput(f"{path} is not a text file. Save it as plain text in UTF-8.")
    if not encoding.lower().startswith(("ascii", "utf")):  # which any other code page passes for
        if _GARBLED.search(text):
            raise BadInput(f"{path} is not in an encoding that can be recognised. Save it as UTF-8.")
        log.warning("%s was read as %s, beginning %r. If that is wrong, save it as UTF-8.", path, encoding, text[:60])
    return re.sub(r"\r+\n|\r", "\n", text)


def require_whole_characters(text: str, origin: str) -> None:
    """Python keeps a stray byte of an argument, or half an emoji, as a surrogate, which no tokenizer or file takes."""
    if match := re.search(r"[\ud800-\udfff]", text):
        raise BadInput(
            f"{origin} has half an emoji or a byte that is not UTF-8, after {text[: match.start()][-30:]!r}. "
            "Type that character again, or save the script that holds it as UTF-8."
        )
