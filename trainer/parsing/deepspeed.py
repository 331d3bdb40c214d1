"""A DeepSpeed JSON. What decides the training is read as settings, and the tuning is left to the planner."""

import logging
from collections.abc import Iterator
from difflib import get_close_matches
from pathlib import Path
from typing import Any

from ..base.errors import BadInput
from ..config.choices import Choice, Choices, choose
from ..config.documents import read_json

log = logging.getLogger(__name__)

SETTINGS_BY_KEY = {
    "train_micro_batch_size_per_gpu": "train_batch_size",
    "gradient_accumulation_steps": "gradient_accumulation_steps",
    "train_batch_size": "global_batch_size",
    "gradient_clipping": "max_grad_norm",
    "zero_optimization.stage": "zero_stage",
    "zero_optimization.offload_optimizer.device": "offload_optimizer_device",
    "zero_optimization.offload_param.device": "offload_param_device",
    "optimizer.params.lr": "learning_rate",
    "optimizer.params.betas.0": "adam_beta1",
    "optimizer.params.betas.1": "adam_beta2",
    "optimizer.params.eps": "adam_epsilon",
    "optimizer.params.weight_decay": "adam_weight_decay",
    "scheduler.params.warmup_max_lr": "learning_rate",
    "scheduler.params.warmup_num_steps": "lr_warmup_steps",
    "scheduler.params.total_num_steps": "max_train_steps",
}
SWITCHES = {
    "fp16.enabled": ("mixed_precision", "fp16"),
    "bf16.enabled": ("mixed_precision", "bf16"),
    "bfloat16.enabled": ("mixed_precision", "bf16"),
    "zero_optimization": ("zero_stage", "1"),
    "zero_optimization.cpu_offload": ("offload_optimizer_device", "cpu"),
    "zero_optimization.cpu_offload_param": ("offload_param_device", "cpu"),
    "zero_optimization.cpu_offload_params": ("offload_param_device", "cpu"),
}
SCHEDULES = {"warmuplr": "constant_with_warmup", "warmupdecaylr": "linear", "warmupcosinelr": "cosine"}
_OPTIMIZERS = ("adam", "adamw", "fusedadam", "cpuadam")
# Each of these changes what is learnt, unless it has the value beside it.
_FIXED = {
    "amp.enabled": ("false", "Use fp16 or bf16"),
    "torch_autocast.enabled": ("false", "Use fp16 or bf16"),
    "optimizer.params.adam_w_mode": ("true", "Weight decay is always decoupled, so remove it"),
    "optimizer.params.amsgrad": ("false", "Remove it"),
    "optimizer.params.bias_correction": ("true", "Remove it"),
    "zero_optimization.zero_quantized_weights": ("false", "Remove it"),
    "zero_optimization.zero_quantized_gradients": ("false", "Remove it"),
    "tensor_parallel.autotp_size": ("0", "ZeRO stage 3 shards a model that is too large for one GPU"),
}
_UNUSED_SHAPES = ("warmup_min_lr", "warmup_min_ratio", "warmup_type", "cos_min_ratio")
_READ = [*SETTINGS_BY_KEY, *SWITCHES, *_FIXED, "optimizer.type", "scheduler.type"]
_READ += [f"scheduler.params.{key}" for key in _UNUSED_SHAPES]


def read_deepspeed(path: Path) -> Choices:
    document = read_json(path)
    if not isinstance(document, dict):
        raise BadInput(f"{path} should hold one JSON object, as DeepSpeed's configs do.")
    leaves = {key: Choice(value, f"{key} in {path}") for key, value in _leaves(document)}
    choices: Choices = {}
    tuning = []
    for key, choice in leaves.items():
        if choice.value is None or choice.word == "auto":
            continue
        if key in SETTINGS_BY_KEY:
            choose(choices, SETTINGS_BY_KEY[key], choice)
        elif key in SWITCHES:
            if choice.is_on:
                choose(choices, SWITCHES[key][0], choice._replace(value=SWITCHES[key][1]))
        elif key in _FIXED:
            if choice.word != _FIXED[key][0]:
                raise BadInput(f"{choice.origin} is not supported. {_FIXED[key][1]}.")
        elif key in ("optimizer.type", "scheduler.type"):
            choices |= _optimizer(choice) if key == "optimizer.type" else _schedule(choice)
        else:
            _refuse_misspelling(key, path)
            tuning.append(key)
    half = [choice.word for key, choice in leaves.items() if SWITCHES.get(key, ("",))[0] == "mixed_precision"]
    if half == ["false", "false"]:
        choices["mixed_precision"] = Choice("no", f"fp16.enabled and bf16.enabled in {path}")
    if tuning:
        log.info("Ignored in %s, because dreamfleet sets these itself: %s.", path, ", ".join(tuning))
    return choices


def _leaves(value: Any, prefix: str = "") -> Iterator[tuple[str, Any]]:
    if isinstance(value, dict | list):
        for key, inner in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _leaves(inner, f"{prefix}{key}.")
    else:
        yield prefix[:-1], value


def _optimizer(choice: Choice) -> Choices:
    if choice.word not in _OPTIMIZERS:
        raise BadInput(f"{choice.origin} is {choice.value}, which is not supported. Use AdamW, or see --optimizer.")
    return {"optimizer": choice._replace(value="adamw")}


def _schedule(choice: Choice) -> Choices:
    if choice.word not in SCHEDULES:
        raise BadInput(f"{choice.origin} is {choice.value}, which is not supported. Remove it, and see --lr_scheduler.")
    log.info("%s becomes --lr_scheduler %s, which warms up linearly from 0.", choice.origin, SCHEDULES[choice.word])
    return {"lr_scheduler": choice._replace(value=SCHEDULES[choice.word])}


def _refuse_misspelling(key: str, path: Path) -> None:
    """DeepSpeed has hundreds of keys, and one that is nearly a key that matters must not pass for tuning."""
    parts = key.split(".")
    for depth, part in enumerate(parts):
        known = {names[depth] for other in _READ if (names := other.split("."))[:depth] == parts[:depth] != names}
        if part not in known:
            if near := get_close_matches(part.lower(), known, n=1, cutoff=0.8):
                raise BadInput(f"{path}: DeepSpeed has no key {part}. Did you mean {near[0]}?")
            return
    if any(other.startswith(f"{key}.") for other in _READ):
        example = next(other for other in _READ if other.startswith(f"{key}.")).split(".")[len(parts)]
        raise BadInput(f'{path}: {key} should be a section, such as {{"{example}": ...}}.')
