"""Lay an accelerate config and a DeepSpeed config under the user's own settings, and name what contradicts."""

import logging
from pathlib import Path

from ..base.errors import BadInput
from ..config.choices import Choices, agree, choose
from .accelerate import read_accelerate
from .deepspeed import read_deepspeed

log = logging.getLogger(__name__)

FILES = {
    "config_file": "An accelerate config, or a TOML config of kohya's scripts. Flags, variables and --config beat it.",
    "deepspeed_config_file": "A DeepSpeed config. Flags, variables and --config beat it, and fill its auto values.",
}
_BATCH = ("train_batch_size", "gradient_accumulation_steps")


def with_foreign_configs(own: Choices) -> Choices:
    own, files = dict(own), {}
    if named := own.pop("config_file", None):
        files = read_accelerate(Path(named.path()))
    inner = files.pop("deepspeed_config_file", None)
    if named := own.pop("deepspeed_config_file", inner):
        for name, choice in read_deepspeed(Path(named.path())).items():
            if name in own:
                files[name] = choice
            else:  # neither file outranks the other
                choose(files, name, choice)
    overruled = [name for name, choice in files.items() if name in own and not agree(name, own[name], choice)]
    for name in overruled:
        log.warning("%s contradicts %s, and wins.", own[name].cite(), files[name].cite())
    if "global_batch_size" in files and "global_batch_size" not in own:
        if set(overruled) & set(_BATCH):
            log.warning("%s is therefore not used.", files.pop("global_batch_size").cite())
        else:
            _check_batch(files | own)
    if "num_train_epochs" in own and "max_train_steps" in files and "max_train_steps" not in own:
        log.warning("%s contradicts %s, and wins.", own["num_train_epochs"].cite(), files.pop("max_train_steps").cite())
    return files | own


def _check_batch(choices: Choices) -> None:
    names = ("global_batch_size", *_BATCH, "num_processes")
    if all(name in choices and choices[name].word.isdecimal() for name in names):
        total, batch, accumulation, ranks = (int(choices[name].word) for name in names)
        if total != batch * accumulation * ranks:
            factors = " x ".join(choices[name].cite() for name in names[1:])
            raise BadInput(
                f"{choices[names[0]].cite()} contradicts {factors}, which is {batch * accumulation * ranks}. "
                'Change one of them, or set the first to "auto".'
            )
