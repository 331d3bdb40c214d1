"""Which of kohya's scripts a command was written for."""

from collections.abc import Sequence
from pathlib import PureWindowsPath
from typing import NamedTuple

from ...config.choices import Choice, Choices
from ...config.foreign.kohya import KOHYA
from ...families import SPECS
from ...families.kohya import KohyaScripts

FAMILIES = [spec.kohya_scripts for spec in SPECS.values() if spec.kohya_scripts]
MODULES = list(dict.fromkeys(family.network_module for family in FAMILIES))


class Script(NamedTuple):
    is_lora: bool
    family: KohyaScripts | None = None
    """Where the command tells."""
    name: str = ""


def script_of(path: str) -> Script | None:
    name = PureWindowsPath(path).name.lower()  # which takes both kinds of slash
    return next((Script(name == each.lora, each, name) for each in FAMILIES if name in (each.lora, *each.full)), None)


def recognise(named: Choice | None, sources: Sequence[Choices], *, has_config: bool) -> Script | None:
    """A name alone is not enough, when all the flags are ours."""
    given = {name: choice for source in sources for name, choice in source.items()}
    if named and (script := script_of(named.value)):
        return script if has_config or given.keys() & {*KOHYA, "train_data_dir"} else None
    if module := given.get("network_module"):
        return Script(True, next((each for each in FAMILIES if each.network_module == module.word), None))
    return Script("network_dim" in given) if has_config or "network_dim" in given else None
