"""The file that `accelerate config` writes. Its keys are the flags of `accelerate launch`, but for a few."""

from pathlib import Path
from typing import Any

from ..base.errors import BadInput
from ..config.choices import Choice, Choices, choose
from ..config.documents import read_mapping
from ..config.fields import SETTINGS
from ..config.foreign.kohya import KOHYA
from ..config.foreign.names import ACCELERATE, fate_of
from ..config.spelling import canonical, suggest
from .translation import translate

_SECTIONS = {"deepspeed", "dynamo", "fp8", "fsdp", "megatron_lm", "mpirun", "parallelism"}
_FLAGS = {"use_cpu": "cpu", "tpu_use_cluster": "tpu_cluster"}
_DEAD = {"command_file", "commands", "ipex_config", "mpirun_ccl", "tpu_env", "tpu_name", "tpu_vm", "tpu_zone"}
# What the questionnaire writes when it has not been told anything.
_UNSET = {"num_processes": "-1", "main_process_port": "0", "dynamo_backend": "no", "gpu_ids": "all"}
_TYPES = {"no": "", "multi_gpu": "", "deepspeed": "", "multi_cpu": "cpu", "fsdp": "use_fsdp"}
_TYPES |= {"megatron_lm": "use_megatron_lm", "tpu": "tpu", "xla": "tpu"}
_KNOWN = {*ACCELERATE, *_FLAGS, *_DEAD, *(f"{section}_config" for section in _SECTIONS)}
_KNOWN |= {"compute_environment", "distributed_type", "deepspeed_config_file"}


def read_accelerate(path: Path) -> Choices:
    given: Choices = {}
    for key, value in _flatten(read_mapping(path), path):
        name = _FLAGS.get(key, key)
        choice = Choice(value, f"{key} in {path}", path.parent)
        if value in (None, "") or name in _DEAD or choice.word in ("auto", _UNSET.get(name)):
            continue
        if name == "compute_environment":
            if choice.word != "local_machine":
                raise BadInput(f"{choice.origin} must be LOCAL_MACHINE: run dreamfleet on the nodes themselves.")
        elif name == "distributed_type":
            if choice.word not in _TYPES:
                raise BadInput(f"{choice.origin} is {value}, which is not supported. Use MULTI_GPU or DEEPSPEED.")
            if flag := _TYPES[choice.word]:
                given[flag] = choice._replace(value="true")
        elif name == "fp16":  # before there was a mixed_precision
            if choice.is_on:
                choose(given, "mixed_precision", choice._replace(value="fp16"))
        elif name == "cpu":
            if choice.is_on:
                given[name] = choice
        elif name in SETTINGS or name in _KNOWN or (fate_of(name) and name not in KOHYA):
            choose(given, name, choice)
        else:
            raise BadInput(f"{path}: accelerate has no key {key}.{suggest(name, [*_KNOWN, *SETTINGS])}")
    return translate(given)


def _flatten(document: dict[str, Any], path: Path) -> list[tuple[str, Any]]:
    pairs = []
    for key, value in document.items():
        section = canonical(key).removesuffix("_config")
        if section not in _SECTIONS or key == section:
            pairs.append((canonical(key), value))
        elif isinstance(value, dict):
            prefix = "fp8_" if section == "fp8" else ""
            pairs += [(prefix + canonical(name), inner) for name, inner in value.items()]
        elif value:
            raise BadInput(f"{path}: {key} should hold indented `name: value` lines.")
    return pairs
