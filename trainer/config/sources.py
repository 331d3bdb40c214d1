"""Where settings come from. Flags beat variables, which beat the file."""

import argparse
import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from ..errors import BadInput
from .choices import Choice, Choices, validate
from .documents import parse_yaml, read_yaml
from .fields import SETTINGS
from .flags import Parser, add_settings
from .settings import Settings
from .spelling import canonical, suggest

PREFIX = "DREAMFLEET_"
# Kubernetes gives every pod such variables for each Service whose name begins with "dreamfleet".
_SERVICE_LINK = re.compile(r".*_(SERVICE_HOST|SERVICE_PORT(_\w+)?|PORT_\d+_(TCP|UDP|SCTP)(_\w+)?)")
_SERVICE_ADDRESS = re.compile(r"(tcp|udp|sctp)://.*")
_EPILOG = """\
Each setting is also a key in the --config file and a variable such as DREAMFLEET_LEARNING_RATE. Flags beat variables,
which beat the file. --a-b equals --a_b, and --no_NAME turns a switch off."""


def load_settings(
    argv: Sequence[str], *, prog: str = "dreamfleet train", parser: argparse.ArgumentParser | None = None
) -> Settings:
    return parse(argv, parser or Parser(prog=prog))[0]


def parse(
    argv: Sequence[str],
    parser: argparse.ArgumentParser,
    *,
    defaults: Mapping[str, Any] | None = None,
    environ: Mapping[str, str] = os.environ,
) -> tuple[Settings, argparse.Namespace]:
    """The settings, and the arguments that the command has declared on `parser`. Any source beats `defaults`."""
    arguments = _with_settings(parser).parse_args(argv)
    flags = {name: Choice(value, f"--{name}") for name, value in vars(arguments).items() if name in SETTINGS}
    variables = _from_variables(environ)
    config = arguments.config or environ.get(f"{PREFIX}CONFIG")
    file = _from_file(Path(config).expanduser()) if config else {}
    choices = {name: Choice(value, f"--{name}") for name, value in (defaults or {}).items()} | file | variables | flags
    return validate({name: _unfold(name, choice) for name, choice in choices.items()}), arguments


def _with_settings(command: argparse.ArgumentParser) -> Parser:
    parser = Parser(
        prog=command.prog,
        usage=command.usage or "%(prog)s [--config FILE] [FLAGS]",
        description=command.description,
        epilog=_EPILOG,
        parents=[command],
        conflict_handler="resolve",
    )
    parser.add_argument("--config", metavar="FILE", help="A YAML file of settings.")
    add_settings(parser)
    return parser


def _from_variables(environ: Mapping[str, str]) -> Choices:
    choices = {}
    for variable, value in environ.items():
        if not variable.startswith(PREFIX) or _SERVICE_LINK.fullmatch(variable) or _SERVICE_ADDRESS.fullmatch(value):
            continue
        name = variable.removeprefix(PREFIX).lower()
        if name == "config":
            continue
        if name not in SETTINGS:
            hint = suggest(name, [*SETTINGS, "config"], lambda near: PREFIX + near.upper())
            raise BadInput(f"The variable {variable} is not a setting.{hint or ' Unset or rename it.'}")
        if value.strip():  # templates and `docker run -e` leave variables empty to mean unset
            choices[name] = Choice(value.strip(), variable)
    return choices


def _from_file(path: Path) -> Choices:
    document = read_yaml(path) or {}
    if not isinstance(document, dict):
        raise BadInput(f"{path} should hold `name: value` lines, with a space after each colon.")
    choices: Choices = {}
    for key, value in document.items():
        name = canonical(key.removeprefix("--"))
        if name not in SETTINGS:
            raise BadInput(f"{path}: there is no setting {key}.{suggest(name, SETTINGS)}")
        if name in choices and choices[name].value != value:
            raise BadInput(f"{path} sets {name} twice, in two spellings. Keep one.")
        if value is not None:
            choices[name] = Choice(value, f"{key} in {path}")
    return choices


def _unfold(name: str, choice: Choice) -> Choice:
    """A table's entries, where text stands in for them: JSON, or the name of a file."""
    if not SETTINGS[name].is_table:
        return choice
    entries = []
    for item in choice.value if isinstance(choice.value, list | tuple) else [choice.value]:
        if isinstance(item, str):
            inline = item.lstrip().startswith(("[", "{"))
            item = parse_yaml(item, choice.origin) if inline else read_yaml(Path(item).expanduser())
        entries += item if isinstance(item, list) else [item]
    return choice._replace(value=entries)
