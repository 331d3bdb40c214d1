"""What kohya's scripts do where a command is silent, as far as that decides what is learnt."""

import logging
from collections.abc import Sequence

from ...choices import Choice, Choices, overlay
from .names import KOHYA, MODULES, Script, script_of

log = logging.getLogger(__name__)

_ATTENTION = "to_q,to_k,to_v,to_out.0,ff.net.0.proj,ff.net.2"
_JOINT = f"{_ATTENTION},add_q_proj,add_k_proj,add_v_proj,to_add_out,ff_context.net.0.proj,ff_context.net.2"
_MODULATED = f"{_JOINT},norm1.linear,norm1_context.linear"
LAYERS = {
    "unet": f"{_ATTENTION},proj_in,proj_out",
    "flux": f"{_MODULATED},norm.linear,proj_mlp,proj_out",
    "sd3": _MODULATED,
}
_COMMON = {"learning_rate": "2e-6", "max_train_steps": "1600", "center_crop": "true", "caption_extension": ".caption"}
_BY_ARCHITECTURE = {
    "flux": {"guidance_scale": "3.5", "weighting_scheme": "none"},
    "sd3": {"weighting_scheme": "none", "timestep_shift": "1", "precondition_outputs": "true"},
}
_BY_OPTIMIZER = {
    "adamw": {"adam_weight_decay": "0.01"},
    "adafactor": {"adam_weight_decay": "0"},
    "prodigy": {"adam_weight_decay": "0", "prodigy_use_bias_correction": "false", "prodigy_safeguard_warmup": "false"},
}


def recognise(named: Choice | None, sources: Sequence[Choices], *, has_config: bool) -> Script | None:
    """The script that a command was written for. A name alone is not enough, when all the flags are ours."""
    given = {name: choice for source in sources for name, choice in source.items()}
    if named and (script := script_of(named.value)):
        return script if has_config or given.keys() & {*KOHYA, "train_data_dir"} else None
    if "network_module" in given:
        return Script(True, MODULES.get(given["network_module"].word, ""))
    return Script("network_dim" in given) if has_config or "network_dim" in given else None


def with_kohya_defaults(choices: Choices, script: Script | None) -> Choices:
    if not script:
        return choices
    optimizer = choices["optimizer"].word if "optimizer" in choices else "adamw"
    values = _COMMON | _BY_ARCHITECTURE.get(script.architecture, {}) | _BY_OPTIMIZER.get(optimizer, {})
    if "rank" in choices or (script.is_lora and choices.get("method", Choice("lora", "")).word == "lora"):
        if "pretrained_lora_name_or_path" not in choices:  # which brings its own
            values |= {"rank": "4", "lora_alpha": "1"}
            if script.architecture:
                values |= {"train_text_encoder": "true", "lora_layers": LAYERS[script.architecture]}
    elif script.name == "train_db.py":
        values["train_text_encoder"] = "true"
    if "logging_dir" in choices:
        values["report_to"] = "tensorboard"
    merged = overlay({name: Choice(value, f"kohya's default for --{name}") for name, value in values.items()}, choices)
    used = [f"--{name} {choice.value}" for name, choice in merged.items() if name not in choices]
    if used:
        log.info("As in kohya's scripts: %s.", " ".join(used))
    return merged
