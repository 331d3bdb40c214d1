"""Turn other tools' flags into settings, notices and refusals."""

import argparse
import logging
import re
from collections.abc import Sequence
from pathlib import PurePath
from typing import Any

from ..base.errors import BadInput
from ..config.choices import Choice, Choices, choose
from ..config.fields import SETTINGS
from ..config.flags import Parser, Switch
from ..config.foreign.fates import Combined, Fate, Ignored, Refused, Renamed
from ..config.foreign.kohya import LISTS
from ..config.foreign.names import ACCELERATE, DIFFUSERS, FSDP, SHORT, fate_of
from ..config.spelling import canonical
from .kohya.scripts import script_of

log = logging.getLogger(__name__)

_FSDP_STAGES = {"shard_grad_op": 2, "hybrid_shard_zero2": 2, "no_shard": 0, "false": 2, "2": 2, "3": 0, "5": 2}


def add_foreign_flags(parser: Parser, argv: Sequence[str]) -> None:
    """Let the parser take them all, out of sight of `--help`, and also the name of the script that they were for."""
    typed = [canonical(word[2:].partition("=")[0]) for word in argv if word.startswith("--")]
    for name in dict.fromkeys([*DIFFUSERS, *ACCELERATE, *typed]):
        if (fate := fate_of(name)) and name not in SETTINGS and not parser.has(name):
            flags = [f"--{name}", *([SHORT[name]] if name in SHORT else [])]
            several = isinstance(fate, Refused) or name in LISTS
            shape: dict[str, Any] = {"action": Switch} if fate.switch else {"nargs": "*"} if several else {}
            parser.add_argument(*flags, default=argparse.SUPPRESS, help=argparse.SUPPRESS, **shape)
    if any(word.endswith(".py") and script_of(word) for word in argv):  # kohya gives these another shape
        parser.add_argument("--text_encoder_lr", nargs="+", default=argparse.SUPPRESS, help=argparse.SUPPRESS)
        for name in ("zero3_init_flag", "zero3_save_16bit_model"):
            parser.add_argument(f"--{name}", action=Switch, default=argparse.SUPPRESS, help=argparse.SUPPRESS)


def from_script(script: str) -> Choices:
    """There is one script for each method, so a command may say that it trains a LoRA in no other way."""
    name = PurePath(script).name.lower()
    if re.search("textual_inversion|control_?net", name):
        raise BadInput(f"{script} is refused: only LoRAs and full fine-tunes are trained, no embedding or ControlNet.")
    is_lora = "lora" in name or name.endswith("train_network.py")
    log.info("%s is not run: dreamfleet does its work%s.", script, ", and trains a LoRA" if is_lora else "")
    return {"script": Choice(script, script)} | ({"method": Choice("lora", script)} if is_lora else {})


def translate(given: Choices) -> Choices:
    """The choices of one source, under our names. Every flag that is refused is named at once."""
    ours = {name: choice for name, choice in given.items() if not _foreign(name)}
    ignored: dict[str, list[str]] = {}
    refusals: dict[str, str] = {}
    for name, choice in given.items():
        fate = _foreign(name)
        if fate is None or (fate.switch and not choice.is_on):
            continue
        if isinstance(fate, Renamed):
            if not _is_among(choice, fate.unless):
                choose(ours, fate.to, _renamed(fate, choice))
        elif isinstance(fate, Combined):
            ours[name] = choice
        elif isinstance(fate, Ignored):
            ignored.setdefault(fate.why, []).append(choice.origin)
        elif not _is_among(choice, fate.unless):
            why = f"{FSDP}. Remove what concerns FSDP, and use: {_zero_flags(given)}" if fate.why == FSDP else fate.why
            refusals.setdefault(why, choice.origin)
    if refusals:  # never with the value, which may be a secret
        raise BadInput("\n".join(f"{origin} is refused: {why}." for why, origin in refusals.items()))
    for why, origins in ignored.items():
        log.info("Ignoring %s: %s.", " and ".join(origins), why)
    return ours


def _foreign(name: str) -> Fate | None:
    return None if name in SETTINGS else fate_of(name)


def _is_among(choice: Choice, words: tuple[str, ...]) -> bool:
    return re.sub(r"(?<=\d)\.0+$", "", choice.word) in words


def _renamed(fate: Renamed, choice: Choice) -> Choice:
    if fate.switch:
        return choice._replace(value=fate.value)
    if fate.prefix:
        return choice._replace(value=f"{fate.prefix}{choice.value}")
    words = dict(fate.words)
    if words and choice.word not in words:
        raise BadInput(f"{choice.origin} can only be {' or '.join(words)}. See --{fate.to}.")
    return choice._replace(value=words[choice.word]) if words else choice


def _zero_flags(given: Choices) -> str:
    nothing = Choice("false", "")
    strategy = given.get("fsdp_sharding_strategy") or given.get("fsdp_reshard_after_forward")
    stage = _FSDP_STAGES.get(strategy.word, 3) if strategy else 3
    flags = [f"--zero_stage {stage}"]
    if stage and given.get("fsdp_offload_params", nothing).word == "true":
        flags += ["--offload_optimizer_device cpu", *(["--offload_param_device cpu"] if stage == 3 else [])]
    if given.get("fsdp_activation_checkpointing", nothing).word == "true":
        flags.append("--gradient_checkpointing")
    flags += [f"--{name} {given[name].word}" for name in ("mixed_precision", "num_processes") if name in given]
    return " ".join(flags)
