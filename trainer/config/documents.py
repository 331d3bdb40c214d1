"""YAML, JSON and TOML as plain data. PyYAML only parses: its loader would guess types, and keep one of two values."""

import re
import tomllib
from pathlib import Path
from typing import Any

import hjson
import yaml

from ..base.errors import BadInput
from .text import MIB, read_text, require_whole_characters

MAX_BYTES = MIB
MAX_DEPTH = 20
MAX_VALUES = 20_000


def read_yaml(path: Path) -> Any:
    return parse_yaml(_read(path), str(path))


def read_mapping(path: Path) -> dict[str, Any]:
    document = read_yaml(path) or {}
    if not isinstance(document, dict):
        raise BadInput(f"{path} should hold `name: value` lines, with a space after each colon.")
    return document


def read_json(path: Path) -> Any:
    """Like `read_yaml`, for JSON as DeepSpeed reads it: comments and trailing commas are allowed."""

    def once(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        mapping = dict(pairs)
        if twice := [key for key, value in pairs if mapping[key] != value]:
            raise BadInput(f"{path}: {twice[0]} is set a second time, to another value. Keep one.")
        return mapping

    text = _read(path)
    if re.search(r"[“”]\s*:", text):
        raise BadInput(f"{path} has curly quotes. Use straight ones.")
    try:
        return _as_text(hjson.loads(text, object_pairs_hook=once), path)
    except hjson.HjsonDecodeError as error:
        raise BadInput(f"{path}, line {error.lineno} is not JSON: {error.msg}.") from None
    except (ValueError, OverflowError, IndexError):  # a number without end, or a comment without one
        raise BadInput(f"{path} is not JSON.") from None
    except RecursionError:
        raise _too_deep(str(path)) from None


def read_toml(path: Path) -> dict[str, Any]:
    try:
        return _as_text(tomllib.loads(_read(path).replace("\xa0", " "), parse_float=str), path)
    except ValueError as error:
        hint = "Text goes in straight quotes, and a path with backslashes in 'single' ones."
        raise BadInput(f"{path} is not TOML: {error}. {hint}") from None
    except RecursionError:
        raise _too_deep(str(path)) from None


def _as_text(value: Any, path: Path, depth: int = 0) -> Any:
    if depth > MAX_DEPTH:
        raise _too_deep(str(path))
    if isinstance(value, dict):
        return {key: _as_text(inner, path, depth + 1) for key, inner in value.items()}
    if isinstance(value, list):
        return [_as_text(inner, path, depth + 1) for inner in value]
    return None if value is None else str(value).strip()


def parse_yaml(text: str, origin: str) -> Any:
    """Lists, dicts, None and strings.

    Scalars stay text, as they are in a flag, and each setting's type decides what they mean. YAML's own guesses would
    make `no` a boolean, `1e-4` a string and the revision `012345` an octal number.
    """
    text = text.replace("\xa0", " ")  # what a web page's spaces become when they are copied
    if text.lstrip().startswith(("{", "[")):  # JSON is YAML, but for its tabs
        text = text.replace("\t", " ")
    try:
        documents = [value for node in yaml.compose_all(text, yaml.SafeLoader) if (value := _Tree(origin).build(node))]
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line if error.problem_mark else 0
        raise BadInput(f"{origin}, line {line + 1}: {error.problem}.{_hint(text, line, error)}") from None
    except yaml.YAMLError as error:
        raise BadInput(f"{origin} is not YAML: {str(error).splitlines()[0]}.") from None
    except RecursionError:
        raise _too_deep(origin) from None
    if len(documents) > 1:
        raise BadInput(f"{origin} holds {len(documents)} documents separated by `---`. Keep one.")
    return documents[0] if documents else None


def _read(path: Path) -> str:
    text = read_text(path, MAX_BYTES)
    if not text.strip():  # more likely a failed copy or a wrong mount than a wish for every default
        raise BadInput(f"{path} is empty. Copy it again, or leave it out.")
    return text


def _too_deep(origin: str) -> BadInput:
    return BadInput(f"{origin} is nested more than {MAX_DEPTH} levels deep, which is the limit. Is it the right file?")


def _hint(text: str, number: int, error: yaml.MarkedYAMLError) -> str:
    line = "".join(text.split("\n")[number : number + 1])
    if "\t" in line:
        return " YAML takes spaces, not tabs."
    if line.startswith("```"):
        return " Remove the ``` lines that came with the copy."
    if "escape" in str(error.problem):
        return " Put text with backslashes in 'single quotes'."
    return " Write `name: value` lines, and put a value in quotes if it has a colon or begins with a bracket."


class _Tree:
    """Builds one document, and counts as it goes, because aliases let a small file unfold without end."""

    def __init__(self, origin: str) -> None:
        self.origin = origin
        self.values = 0

    def build(self, node: yaml.Node, depth: int = 0) -> Any:
        self.values += 1
        if depth > MAX_DEPTH:
            raise _too_deep(self.origin)
        if self.values > MAX_VALUES:
            raise BadInput(f"{self.origin} holds more than {MAX_VALUES:,} values, which is the limit.")
        if isinstance(node, yaml.SequenceNode):
            return [self.build(item, depth + 1) for item in node.value]
        if isinstance(node, yaml.MappingNode):
            return self._mapping(node, depth)
        if node.tag.endswith(":null"):
            return None
        # Escapes in JSON spell an emoji as two halves, which YAML leaves apart.
        text = node.value.encode("utf-16", "surrogatepass").decode("utf-16", "surrogatepass")
        require_whole_characters(text, f"{self.origin}, line {node.start_mark.line + 1}")
        if not getattr(node, "style", None) and re.fullmatch(r"“[^“”]*”|‘[^‘’]*’", text):
            raise self._error(node, f"{text} is in curly quotes, which would become part of it. Use straight ones.")
        return text.strip()

    def _mapping(self, node: yaml.MappingNode, depth: int) -> dict[str, Any]:
        merged: dict[str, Any] = {}
        own: dict[str, Any] = {}
        for key_node, value_node in node.value:
            key, value = self.build(key_node, depth + 1), self.build(value_node, depth + 1)
            if not isinstance(key, str):
                raise self._error(key_node, "expected a name. Put a value in quotes if it begins with a brace.")
            if key == "<<":
                for base in value if isinstance(value, list) else [value]:
                    if not isinstance(base, dict):
                        raise self._error(key_node, "`<<` merges `name: value` lines, and nothing else.")
                    merged = base | merged
            elif own.setdefault(key, value) != value:
                raise self._error(key_node, f"{key} is set a second time, to another value. Keep one.")
        return merged | own

    def _error(self, node: yaml.Node, problem: str) -> BadInput:
        return BadInput(f"{self.origin}, line {node.start_mark.line + 1}: {problem}")
