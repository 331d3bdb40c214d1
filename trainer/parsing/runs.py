"""A file of runs. Its top level holds what they share, `runs` what each has of its own, and `sweep` what to vary."""

import argparse
import itertools
import math
import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from pydantic import ValidationError

from ..base.errors import BadInput
from ..config.choices import Choice, Choices, choose, overlay, validate
from ..config.documents import read_mapping
from ..config.fields import SETTINGS
from ..config.groups.cluster import ClusterSettings
from ..config.settings import Settings
from ..config.spelling import canonical, suggest
from .sources import from_variables, is_known, locate, merge, read_flags

MAX_RUNS = 10_000
OF_THE_NODE = ClusterSettings.model_fields.keys() - {"max_idle_restarts"}
TEMPLATES = ("output_dir", "hub_model_id")
_PLACEHOLDER = re.compile(r"(?<!\$)\{([\w-]+)\}")
_COUNTS = ("nproc_per_node", "num_processes", "num_machines")


class Run(NamedTuple):
    name: str
    output_dir: str | None
    settings: Settings | None
    refusal: str = ""
    """Why there are no settings."""


def read_shared(
    argv: Sequence[str], parser: argparse.ArgumentParser
) -> tuple[ClusterSettings, Choices, argparse.Namespace]:
    """From flags and variables: this node's settings, what every run is given, and the command's own arguments."""
    flags, arguments = read_flags(argv, parser)
    shared = overlay(from_variables(os.environ), flags)
    if stray := shared.get("config") or shared.get("output_dir"):
        raise BadInput(f"{stray.origin} does not go with a batch, whose files say that of each run. Leave it out.")
    values = {name: SETTINGS[name].convert(locate(name, shared[name]).value) for name in OF_THE_NODE & shared.keys()}
    try:
        return ClusterSettings.model_validate(values), shared, arguments
    except ValidationError as error:
        problem = error.errors()[0]
        raise BadInput(f"{shared[str(problem['loc'][0])].cite()} is refused: {problem['msg'].lower()}.") from None


def read_runs(path: Path, shared: Choices) -> list[Run]:
    """A mistake in what the runs share is raised. A mistake in one run is that run's refusal."""
    document = read_mapping(path)
    entries, sweep = document.pop("runs", [{}]), _sweep(document.pop("sweep", None) or {}, path, shared)
    if not isinstance(entries, list) or not entries or not all(isinstance(entry, dict) for entry in entries):
        raise BadInput(f"{path}: runs should be a list, with `- name: value` lines for each run.")
    if (count := len(entries) * math.prod(map(len, sweep.values()))) > MAX_RUNS:
        raise BadInput(f"{path} makes {count:,} runs, and the limit is {MAX_RUNS:,}. Split it.")
    top = _choices(document, str(path), path, {})
    points = [dict(zip(sweep, values, strict=True)) for values in itertools.product(*sweep.values())]
    swept = [_choices(point, f"the sweep of {path}", path, top) for point in points]
    runs = []
    for number, entry in enumerate(entries, 1):
        name = f"{path.name} run {number}" if len(entries) > 1 else path.name
        for point, choices in zip(points, swept, strict=True):
            varied = ", ".join(f"{key}={value}" for key, value in point.items())
            runs.append(_run(f"{name} ({varied})" if point else name, path, top, entry, choices, shared))
    return runs


def _sweep(sweep: Any, path: Path, shared: Choices) -> dict[str, list[Any]]:
    if not isinstance(sweep, dict):
        raise BadInput(f"{path}: sweep should hold `name: [value, value]` lines.")
    for key, values in sweep.items():
        if not isinstance(values, list) or not values:
            raise BadInput(f"{path}: {key} in the sweep should be a list of values, such as [1, 2].")
        if given := shared.get(canonical(key)):
            raise BadInput(f"{given.origin} would undo the sweep of {key} in {path}. Keep one.")
    return sweep


def _choices(document: dict[str, Any], where: str, path: Path, top: Choices) -> Choices:
    choices: Choices = {}
    for key, value in document.items():
        name = canonical(key.removeprefix("--"))
        if not is_known(name):
            raise BadInput(f"{where}: there is no setting {key}.{suggest(name, [*SETTINGS, 'runs', 'sweep'])}")
        if value is None and name in top:
            raise BadInput(
                f"{key} in {where} has no value, and the top level gives one. Leave the key out to take that, or "
                'write "" for no text and [] for no list.'
            )
        if value not in (None, []) or name in top:
            choose(choices, name, Choice(value, f"{key} in {where}", path.parent))
    return choices


def _run(name: str, path: Path, top: Choices, entry: dict[str, Any], swept: Choices, shared: Choices) -> Run:
    output_dir = None
    try:
        # The output first, so that the refusal of any other key has somewhere to go.
        written = {canonical(key): Choice(value, f"{key} in {name}") for key, value in entry.items() if value}
        if "output_dir" in (rough := top | written | swept | shared):
            output_dir = locate("output_dir", _filled(rough["output_dir"], rough)).path()
        own = _choices(entry, name, path, top)
        if both := sorted(own.keys() & swept.keys()):
            raise BadInput(f"{own[both[0]].origin} is also in the sweep. Keep one.")
        choices = merge([dict(source) for source in (top, own, swept, shared)])
        choices |= {key: _filled(choices[key], rough) for key in TEMPLATES if key in choices}
        _require_filled(choices)
        settings = validate({key: locate(key, choice) for key, choice in _for_one_gpu(choices, shared).items()})
        return Run(name, settings.output_dir, settings)
    except BadInput as error:
        return Run(name, output_dir, None, str(error))


def _filled(template: Choice, choices: Choices) -> Choice:
    """With each {name} replaced by that setting, as it was written."""

    def value(match: re.Match[str]) -> str:
        choice = choices.get(canonical(match[1]))
        if not choice or not isinstance(choice.value, str):
            hint = suggest(match[1], choices) if not choice else ""
            raise BadInput(f"{template.origin} names {match[0]}, which this run does not set to one value.{hint}")
        return re.sub(r"[^\w.+]+", "-", choice.value).strip("-.")

    return (
        template._replace(value=_PLACEHOLDER.sub(value, template.value))
        if isinstance(template.value, str)
        else template
    )


def _require_filled(choices: Choices) -> None:
    """Or all runs would share one folder of class images, with braces in its name."""
    for choice in (choice for name, choice in choices.items() if name.endswith("_dir")):
        for match in _PLACEHOLDER.finditer(str(choice.value)):
            if canonical(match[1]) in SETTINGS:
                raise BadInput(
                    f"{choice.origin} has {match[0]}, which is filled in only in {' and '.join(TEMPLATES)}. "
                    "Write the path out in each run."
                )


def _for_one_gpu(choices: Choices, shared: Choices) -> Choices:
    for name in sorted(OF_THE_NODE & choices.keys() - shared.keys()):
        choice = choices[name]
        if name == "hostfile" or (name in _COUNTS and choice.word != "1"):
            raise BadInput(
                f"{choice.cite()} asks for several GPUs, and each run of a batch has one. Give this run to "
                "`dreamfleet train`. To set how many workers a node runs, give `batch` the flag --nproc_per_node."
            )
        if name in ("cpu", "gpu_ids") and choice.word not in ("false", "no", "all"):
            raise BadInput(f"{choice.origin} concerns all of a node's workers. Give `batch` the flag --{name}.")
    return {name: choice for name, choice in choices.items() if name not in OF_THE_NODE}
