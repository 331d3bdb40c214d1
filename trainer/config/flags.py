"""The command line: argparse, made to take both spellings and every way of writing a boolean."""

import argparse
import re
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any, NoReturn

from ..base.errors import BadInput
from .fields import GROUPS, Setting
from .spelling import canonical, suggest
from .text import require_whole_characters

_FLAG = re.compile(r"--(?P<name>\w[\w-]*)(?:=(?P<value>.*))?", re.DOTALL)
BOOLEANS = dict.fromkeys(("true", "yes", "on", "1"), True) | dict.fromkeys(("false", "no", "off", "0"), False)


class Switch(argparse.Action):
    """A boolean: `--flag`, `--no_flag`, `--flag=false` or `--flag false`. `Parser` spells each with a value."""

    def __call__(self, parser: Any, namespace: argparse.Namespace, values: Any, option_string: Any = None) -> None:
        setattr(namespace, self.dest, values)


class _Formatter(argparse.HelpFormatter):
    def _format_action_invocation(self, action: argparse.Action) -> str:
        if isinstance(action, Switch):
            return action.option_strings[0]
        return super()._format_action_invocation(action)


class Parser(argparse.ArgumentParser):
    """Every command's parser: `--a-b` equals `--a_b`, and a mistake is a `BadInput` that offers the nearest name."""

    def __init__(self, *arguments: Any, **options: Any) -> None:
        options.setdefault("allow_abbrev", False)
        options.setdefault("formatter_class", partial(_Formatter, max_help_position=38))
        super().__init__(*arguments, **options)

    def parse_known_args(self, args: Any = None, namespace: Any = None) -> Any:
        return super().parse_known_args(list(self._respell(args or [])), namespace)

    def has(self, name: str) -> bool:
        return name in self._flags()

    def error(self, message: str) -> NoReturn:
        raise BadInput(f"{message[0].upper()}{message[1:]}. See `{self.prog} --help`.")

    def _flags(self) -> dict[str, str]:
        return {canonical(flag[2:]): flag for flag in self._option_string_actions if flag.startswith("--")}

    def _respell(self, argv: Sequence[str]) -> Iterator[str]:
        flags = self._flags()
        rest = list(argv)
        while rest:
            word = rest.pop(0)
            if isinstance(short := self._option_string_actions.get(word), Switch):
                word = short.option_strings[0]
            if word == "--":
                yield from (word, *rest)
                return
            if not (match := _FLAG.fullmatch(word)):
                yield word
                continue
            name, value = canonical(match["name"]), match["value"]
            if name not in flags:
                negated = flags.get(name.removeprefix("no_"), "")
                if value is None and isinstance(self._option_string_actions.get(negated), Switch):
                    yield f"{negated}=false"
                    continue
                hint = suggest(name, flags, flags.__getitem__) or f" See `{self.prog} --help`."
                raise BadInput(f"There is no flag --{match['name']}.{hint}")
            action = self._option_string_actions[flags[name]]
            if value is None and isinstance(action, Switch):
                value = rest.pop(0) if rest and rest[0].lower() in BOOLEANS else "true"
            elif value is None and action.nargs is None and rest and not _FLAG.fullmatch(rest[0]):
                value = rest.pop(0)  # argparse would take -1e-3 for a flag
            if value and "prompt" in name:
                require_whole_characters(value, flags[name])
            yield flags[name] if value is None else f"{flags[name]}={value}"


def add_settings(parser: Parser) -> None:
    """A flag for each setting, under its group's heading. Only flags that are given reach the namespace."""
    for heading, settings in GROUPS.items():
        group = parser.add_argument_group(heading)
        for setting in settings:
            group.add_argument(f"--{setting.name}", default=argparse.SUPPRESS, **_options(setting))


def _options(setting: Setting) -> dict[str, Any]:
    action = Switch if setting.is_switch else "append" if setting.is_repeated else "store"
    placeholder = "{" + setting.placeholder.replace("|", ",") + "}" if setting.choices else setting.placeholder
    return {"action": action, "metavar": placeholder or "VALUE", "help": setting.help.replace("%", "%%")}
