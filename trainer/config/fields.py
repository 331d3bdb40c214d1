"""What the fields of `Settings` say about themselves, for flags, help and the reference page."""

from collections.abc import Iterator
from dataclasses import dataclass
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, Union, get_args, get_origin

from pydantic import BaseModel
from pydantic.fields import FieldInfo

from .settings import Settings


@dataclass(frozen=True)
class Setting:
    name: str
    field: FieldInfo

    @property
    def kinds(self) -> list[Any]:
        """The types and literal values that it accepts. For a repeated setting, `tuple` and those of its items."""
        return list(_kinds(self.field.annotation))

    @property
    def is_switch(self) -> bool:
        return bool in self.kinds

    @property
    def is_repeated(self) -> bool:
        return tuple in self.kinds

    @property
    def is_table(self) -> bool:
        return any(isinstance(kind, type) and issubclass(kind, BaseModel) for kind in self.kinds)

    @property
    def choices(self) -> dict[str, Any]:
        return {str(kind).lower(): kind for kind in self.kinds if isinstance(kind, str | int)}

    @property
    def placeholder(self) -> str:
        names = {int: "N", float: "X", str: "DIR" if self.name.endswith("_dir") else "TEXT"}
        options = [*map(str, self.choices.values()), *(names[kind] for kind in self.kinds if kind in names)]
        return "FILE" if self.is_table else "|".join(options)

    @property
    def help(self) -> str:
        text = " ".join((self.field.description or "").split())
        if self.field.is_required():
            return f"{text} Required."
        default = self.field.default
        if "(default" in text or default is None or default is False or default in ((), ""):
            return text
        if isinstance(default, tuple):
            default = " ".join(map(str, default))
        return f"{text} Default: {'on' if default is True else default}."

    def convert(self, value: Any) -> Any:
        """Settle what pydantic would not take from text. None stands for a setting that is not chosen."""
        if value == "" and str in self.kinds:  # as a shell leaves --variant=$UNSET
            return None
        if self.is_repeated and value is not None:
            return [self._convert_one(item) for item in (value if isinstance(value, list | tuple) else [value])]
        return self._convert_one(value)

    def _convert_one(self, value: Any) -> Any:
        if not isinstance(value, str):
            return value
        word = value.strip().lower()
        if word in self.choices:
            return self.choices[word]
        if str in self.kinds:
            return value
        return None if NoneType in self.kinds and word in ("none", "null") else value.strip()


def _kinds(annotation: Any) -> Iterator[Any]:
    origin, arguments = get_origin(annotation), get_args(annotation)
    if origin is Literal:
        yield from arguments
    elif origin is Annotated:
        yield from _kinds(arguments[0])
    elif origin in (Union, UnionType):
        for argument in arguments:
            yield from _kinds(argument)
    elif origin is tuple:
        yield tuple
        yield from _kinds(arguments[0])
    else:
        yield annotation


SETTINGS = {name: Setting(name, field) for name, field in Settings.model_fields.items()}
GROUPS = {
    str(group.__doc__): [SETTINGS[name] for name in group.model_fields]
    for group in Settings.__bases__
    if issubclass(group, BaseModel)
}
