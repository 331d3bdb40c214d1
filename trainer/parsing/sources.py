"""Where settings come from. Flags beat variables, which beat the file."""

import argparse
import os
import re
from collections.abc import Mapping, Sequence
from functools import reduce
from pathlib import Path
from typing import Any

from ..base.errors import BadInput
from ..config.choices import Choice, Choices, choose, overlay, validate
from ..config.documents import parse_yaml, read_mapping, read_yaml
from ..config.fields import SETTINGS
from ..config.flags import Parser, add_settings
from ..config.foreign.names import fate_of
from ..config.paths import expand_variables
from ..config.settings import Settings
from ..config.spelling import canonical, suggest
from .configs import FILES, with_foreign_configs
from .kohya.combining import combine
from .kohya.defaults import with_kohya_defaults
from .kohya.files import take_config, with_dataset_config
from .kohya.scripts import recognise
from .translation import add_foreign_flags, from_script, translate

PREFIX = "DREAMFLEET_"
# Kubernetes gives every pod such variables for each Service whose name begins with "dreamfleet".
_SERVICE_LINK = re.compile(r".*_(SERVICE_HOST|SERVICE_PORT(_\w+)?|PORT_\d+_(TCP|UDP|SCTP)(_\w+)?)")
_SERVICE_ADDRESS = re.compile(r"(tcp|udp|sctp)://.*")
_READ = re.compile(r".*_(data_dir|name_or_path)|hostfile|dataset_name|base_pipeline|validation_image")
_WRITTEN = re.compile(r"(output|work)_dir|outcome_file")
_MAY_BE_PATH = re.compile(r"(dino|clip)_model|logging_dir|resume_from_checkpoint")
_EPILOG = """\
Each setting is also a key in the --config file and a variable such as DREAMFLEET_LEARNING_RATE. Flags beat variables,
which beat the file. --a-b equals --a_b, and --no_NAME turns a switch off. The other flags of diffusers' DreamBooth
scripts, kohya's scripts and `accelerate launch` are translated, ignored with a notice, or refused with the reason."""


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
    flags, arguments = read_flags(argv, parser)
    sources = [from_variables(environ), flags]
    if config := _take("config", sources):
        sources.insert(0, _from_file(Path(config.path())))
    lowest = {name: Choice(value, f"--{name}") for name, value in (defaults or {}).items()}
    choices = overlay(lowest, merge(sources))
    return validate({name: locate(name, choice) for name, choice in choices.items()}), arguments


def merge(sources: list[Choices]) -> Choices:
    """From the lowest source to the highest, under our names."""
    if toml := take_config(sources):
        sources.insert(0, toml)
    script = recognise(_take("script", sources), sources, has_config=bool(toml))
    choices = combine(with_dataset_config(reduce(overlay, map(translate, sources))), script)
    return with_kohya_defaults(with_foreign_configs(choices), script)


def read_flags(argv: Sequence[str], command: argparse.ArgumentParser) -> tuple[Choices, argparse.Namespace]:
    parser = Parser(
        prog=command.prog,
        usage=command.usage or "%(prog)s [--config FILE] [FLAGS]",
        description=command.description,
        epilog=_EPILOG,
        parents=[command],
        conflict_handler="resolve",
    )
    own = {action.dest for action in command._actions}
    for name, text in {"config": "A YAML file of settings.", **FILES}.items():
        action = "append" if name == "config_file" else "store"  # one for accelerate, and one for kohya's script
        parser.add_argument(f"--{name}", action=action, metavar="FILE", default=argparse.SUPPRESS, help=text)
    add_settings(parser)
    add_foreign_flags(parser, argv)
    arguments, rest = parser.parse_known_args(argv)
    script = from_script(rest.pop(0)) if rest and rest[0].endswith(".py") else {}
    flags = {
        name: Choice(value, f"--{name}")
        for name, value in vars(arguments).items()
        if name in SETTINGS or name not in own
    }
    if rest:
        translate(flags)  # a refusal would be the better explanation
        hint = "Flags begin with two hyphens." if rest[0][:1] in "-–—" and rest[0].strip() else ""
        hint = hint or (
            "Put a value with spaces in straight quotes." if rest[0].strip() else "Is there a space after a \\?"
        )
        raise BadInput(f"{rest[0].partition('=')[0]!r} is neither a flag nor a flag's value. {hint}")
    return script | flags, arguments


def _take(name: str, sources: list[Choices]) -> Choice | None:
    """Remove a choice from all sources, and return the highest one's."""
    found = [source.pop(name) for source in sources if name in source]
    return found[-1] if found else None


def is_known(name: str) -> bool:
    return name in SETTINGS or name in FILES or fate_of(name) is not None


def from_variables(environ: Mapping[str, str]) -> Choices:
    choices = {}
    for variable, value in environ.items():
        if not variable.startswith(PREFIX) or _SERVICE_LINK.fullmatch(variable) or _SERVICE_ADDRESS.fullmatch(value):
            continue
        name = variable.removeprefix(PREFIX).lower()
        if name != "config" and not is_known(name):
            hint = suggest(name, [*SETTINGS, *FILES, "config"], lambda near: PREFIX + near.upper())
            raise BadInput(f"The variable {variable} is not a setting.{hint or ' Unset or rename it.'}")
        if value.strip():  # templates and `docker run -e` leave variables empty to mean unset
            choices[name] = Choice(value.strip(), variable)
    return choices


def _from_file(path: Path) -> Choices:
    if path.suffix.lower() == ".toml":
        raise BadInput(f"--config takes YAML. Give kohya's {path} with --config_file, or with --dataset_config.")
    document = read_mapping(path)
    if "distributed_type" in document or "compute_environment" in document:
        raise BadInput(f"{path} is an accelerate config. Give it with --config_file, not --config.")
    choices: Choices = {}
    for key, value in document.items():
        name = canonical(key.removeprefix("--"))
        if not is_known(name):
            raise BadInput(f"{path}: there is no setting {key}.{suggest(name, [*SETTINGS, *FILES])}")
        if value not in (None, []):
            choose(choices, name, Choice(value, f"{key} in {path}", path.parent))
    return choices


def locate(name: str, choice: Choice) -> Choice:
    """The choice with its paths found, and a table's file or JSON replaced by the entries."""
    if name in SETTINGS and SETTINGS[name].is_table:
        items = choice.value if isinstance(choice.value, list | tuple) else [choice.value]
        return choice._replace(value=[entry for item in items for entry in _entries(choice._replace(value=item))])
    if isinstance(choice.value, list | tuple) and _READ.fullmatch(name):
        return choice._replace(value=[locate(name, choice._replace(value=item)).value for item in choice.value])
    if not isinstance(choice.value, str) or not choice.value:
        return choice
    if _MAY_BE_PATH.fullmatch(name):
        return choice._replace(value=expand_variables(choice.value, choice.origin))
    if _WRITTEN.fullmatch(name):
        return choice._replace(value=choice._replace(folder=None).path())
    return choice._replace(value=choice.path()) if _READ.fullmatch(name) else choice


def _entries(choice: Choice) -> list[Any]:
    table, folder = choice.value, choice.folder
    if isinstance(table, str) and table.lstrip().startswith(("[", "{")):
        table = parse_yaml(table, choice.origin)
    elif isinstance(table, str):
        path = Path(choice.path())
        table, folder = read_yaml(path), path.parent

    def located(entry: dict[str, Any]) -> dict[str, Any]:
        fields = {canonical(key): Choice(value, choice.origin, folder) for key, value in entry.items()}
        return {key: locate(key, field).value for key, field in fields.items() if field.value is not None}

    return [
        located(entry) if isinstance(entry, dict) else entry
        for entry in (table if isinstance(table, list) else [table])
    ]
