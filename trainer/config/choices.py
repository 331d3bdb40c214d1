"""Values that a user chose, each with where it was chosen, so that an error can point there."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from pydantic import ValidationError
from pydantic_core import ErrorDetails

from ..errors import BadInput
from .fields import SETTINGS
from .groups.data import SubjectSettings
from .settings import Settings
from .spelling import suggest


class Choice(NamedTuple):
    value: Any
    origin: str
    """Such as `--seed`, `DREAMFLEET_SEED` or `seed in job.yaml`."""


Choices = dict[str, Choice]


def validate(choices: Mapping[str, Choice]) -> Settings:
    values = {name: SETTINGS[name].convert(choice.value) for name, choice in choices.items()}
    try:
        return Settings.model_validate({name: value for name, value in values.items() if value is not None})
    except ValidationError as error:
        # A union reports once for each of its members, and the first says enough.
        problems = {detail["loc"][:1]: _explain(detail, choices) for detail in reversed(error.errors())}
        raise BadInput("\n".join(sorted(problems.values()))) from None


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
    shown = repr(detail["input"])
    shown = shown if len(shown) < 80 else f"{shown[:76]}..."
    return f"{origin} is {shown}: {message.replace('Input should', 'it should').split(', unable to')[0]}."
