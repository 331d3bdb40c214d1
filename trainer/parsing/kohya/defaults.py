"""What kohya's scripts do where a command is silent, as far as that decides what is learnt."""

import logging

from ...config.choices import Choice, Choices, overlay
from .scripts import Script

log = logging.getLogger(__name__)

_COMMON = {"learning_rate": "2e-6", "max_train_steps": "1600", "center_crop": "true", "caption_extension": ".caption"}
_BY_OPTIMIZER = {
    "adamw": {"adam_weight_decay": "0.01"},
    "adafactor": {"adam_weight_decay": "0"},
    "prodigy": {"adam_weight_decay": "0", "prodigy_use_bias_correction": "false", "prodigy_safeguard_warmup": "false"},
}


def with_kohya_defaults(choices: Choices, script: Script | None) -> Choices:
    if not script:
        return choices
    optimizer = choices["optimizer"].word if "optimizer" in choices else "adamw"
    family = script.family
    values = {**_COMMON, **(family.defaults if family else {}), **_BY_OPTIMIZER.get(optimizer, {})}
    if "rank" in choices or (script.is_lora and choices.get("method", Choice("lora", "")).word == "lora"):
        if "pretrained_lora_name_or_path" not in choices:  # which brings its own
            values |= {"rank": "4", "lora_alpha": "1"}
            if family:
                values |= {"train_text_encoder": "true", "lora_layers": family.lora_layers}
    elif family and script.name in family.with_text_encoder:
        values["train_text_encoder"] = "true"
    if "logging_dir" in choices:
        values["report_to"] = "tensorboard"
    merged = overlay({name: Choice(value, f"kohya's default for --{name}") for name, value in values.items()}, choices)
    used = [f"--{name} {choice.value}" for name, choice in merged.items() if name not in choices]
    if used:
        log.info("As in kohya's scripts: %s.", " ".join(used))
    return merged
