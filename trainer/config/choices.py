"""Values that a user chose, each with where it was chosen, so that an error can point there."""

import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from pydantic import ValidationError
from pydantic_core import ErrorDetails

from ..base.errors import BadInput
from .fields import SETTINGS
from .flags import BOOLEANS
from .groups.data import SubjectSettings
from .paths import expand_variables
from .settings import Settings
from .spelling import suggest
from .text import require_whole_characters


class Choice(NamedTuple):
    value: Any
    origin: str
    """Such as `--seed`, `DREAMFLEET_SEED` or `seed in job.yaml`."""
    folder: Path | None = None
    """That of the file which made the choice."""

    @property
    def word(self) -> str:
        return " ".join(map(str, self.value if isinstance(self.value, list) else [self.value])).strip().lower()

    @property
    def is_on(self) -> bool:
        if self.word not in BOOLEANS:
            raise BadInput(f"{self.origin} should be true or false.")
        return BOOLEANS[self.word]

    def path(self) -> str:
        """The value as a path: in the working folder if it is there, or else beside the file that names it."""
        if not isinstance(self.value, str) or not self.value or "\0" in self.value:
            raise BadInput(f"{self.origin} should be a path.")
        path = expand_variables(self.value, self.origin)
        path = os.path.expanduser(path)  # noqa: PTH111 (Path would spoil an s3:// URL)
        if self.folder and not os.access(path, os.F_OK) and os.access(self.folder / path, os.F_OK):
            return str(self.folder / path)
        return path

    def cite(self) -> str:
        return f"{self.origin} ({self.value})"


Choices = dict[str, Choice]

# Each of these answers one question in several ways, so a higher source's answer replaces all of a lower one's.
_ALTERNATIVES = (
    {"instance_data_dir", "subjects", "dataset_name", "train_data_dir"},
    {"max_train_steps", "num_train_epochs"},
    {"validation_steps", "validation_epochs"},
    {"gradient_accumulation_steps", "global_batch_size"},
)
_MEAN_LORA = {"rank", "pretrained_lora_name_or_path"}


def overlay(lower: Choices, higher: Choices) -> Choices:
    replaced = {name for names in _ALTERNATIVES if names & higher.keys() for name in names}
    if _MEAN_LORA & higher.keys():
        replaced.add("method")
    return {name: choice for name, choice in lower.items() if name not in replaced} | higher


def choose(choices: Choices, name: str, choice: Choice) -> None:
    """Add a choice among equals, where nothing says which of two should win."""
    earlier = choices.setdefault(name, choice)
    if not agree(name, earlier, choice):
        raise BadInput(f"{earlier.cite()} contradicts {choice.cite()}. Keep one.")


def agree(name: str, first: Choice, second: Choice) -> bool:
    try:
        return float(first.word) == float(second.word)
    except ValueError:
        if name not in SETTINGS:
            return first.value == second.value
        return SETTINGS[name].convert(first.value) == SETTINGS[name].convert(second.value)


def validate(choices: Mapping[str, Choice]) -> Settings:
    for name, choice in choices.items():
        _refuse_misreading(choice.value, choice.origin, is_count=int in SETTINGS[name].kinds)
    values = {name: SETTINGS[name].convert(choice.value) for name, choice in choices.items()}
    try:
        return Settings.model_validate({name: value for name, value in values.items() if value is not None})
    except ValidationError as error:
        # A union reports once for each of its members, and the first says enough.
        problems = {detail["loc"][:1]: _explain(detail, choices) for detail in reversed(error.errors())}
        raise BadInput("\n".join(sorted(problems.values()))) from None


def _refuse_misreading(value: Any, origin: str, *, is_count: bool) -> None:
    if isinstance(value, dict):
        for key, inner in value.items():
            _refuse_misreading(inner, f"{origin}, {key}", is_count=key == "repeats")
    elif isinstance(value, list | tuple):
        for item in value:
            _refuse_misreading(item, origin, is_count=is_count)
    elif isinstance(value, str):
        require_whole_characters(value, origin)
        if is_count and (match := re.fullmatch(r"([1-9]\d{0,2})\.000", value.strip())):
            raise BadInput(f"{origin} is {value}, which is ambiguous. Write {match[1]}000 or {match[1]}.")


def _explain(detail: ErrorDetails, choices: Mapping[str, Choice]) -> str:
    message = detail["msg"].removeprefix("Value error, ").rstrip(".")
    if not detail["loc"]:
        return f"{message}."
    name, *inner = detail["loc"]
    setting = SETTINGS[str(name)]
    if detail["type"] == "missing" and not inner:
        return f"--{name} is missing. {setting.help.removesuffix(' Required.')}"
    origin = choices[setting.name].origin if name in choices else f"--{name}"
    if setting.is_table and len(inner) > 1:
        origin, key = f"{origin}, entry {int(inner[0]) + 1}", str(inner[1])
        if detail["type"] == "missing":
            return f"{origin} has no {key}."
        if detail["type"] in ("extra_forbidden", "invalid_key"):
            return f"{origin}: there is no key {key}.{suggest(key, SubjectSettings.model_fields)}"
        origin = f"{origin}, {key}"
    if detail["type"] == "string_type":
        message = "expected one piece of text. In YAML, put it in quotes if it has a colon or begins with a bracket"
    if detail["type"] == "literal_error":
        message = f"it should be one of {setting.placeholder.replace('|', ', ')}"
    shown = repr(detail["input"])
    shown = shown if len(shown) < 80 else f"{shown[:76]}..."
    return f"{origin} is {shown}: {message.replace('Input should', 'it should').split(', unable to')[0]}."
