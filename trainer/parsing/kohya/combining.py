"""kohya's flags that mean something only together, or that share a setting's name and take other values."""

import logging
import re
from pathlib import Path

from ...base.errors import BadInput
from ...config.choices import Choice, Choices, choose
from .files import read_prompts
from .scripts import FAMILIES, MODULES, Script

log = logging.getLogger(__name__)

_OPTIMIZERS = {"adamw": "adamw", "adafactor": "adafactor", "prodigy": "prodigy"}
_OPTIMIZERS |= dict.fromkeys(("adamw8bit", "pagedadamw", "pagedadamw8bit", "pagedadamw32bit"), "adamw")
_ARGUMENTS = {
    "weight_decay": ("adam_weight_decay",),
    "betas": ("adam_beta1", "adam_beta2"),
    "eps": ("adam_epsilon",),
    "beta3": ("prodigy_beta3",),
    "decouple": ("prodigy_decouple",),
    "use_bias_correction": ("prodigy_use_bias_correction",),
    "safeguard_warmup": ("prodigy_safeguard_warmup",),
}
_FIXED_RATE = {"relative_step=false", "scale_parameter=false"}
_ALWAYS = {*_FIXED_RATE, "warmup_init=false", "amsgrad=false", "d_coef=1", "d_coef=1.0"}
# Whether the noise level is the sigmoid of a normal draw, and its shift. None is the model's own.
_SAMPLINGS = {"uniform": (False, "1"), "sigmoid": (True, "1"), "shift": (True, "3"), "flux_shift": (True, None)}


def combine(given: Choices, script: Script | None) -> Choices:
    choices = dict(given)
    _optimizer(choices)
    _rates(choices, script)
    _network(choices, script)
    _noise_levels(choices, script)
    if epochs := choices.pop("max_train_epochs", None):
        if steps := choices.pop("max_train_steps", None):
            log.info("Ignoring %s: as in kohya's scripts, %s beats it.", steps.origin, epochs.origin)
        choose(choices, "num_train_epochs", epochs)
    if prompts := choices.pop("sample_prompts", None):
        choices.setdefault("validation_prompt", prompts._replace(value=read_prompts(Path(prompts.path()))))
        choices.setdefault("num_validation_images", prompts._replace(value="1"))
    if (size := choices.get("resolution")) and (script or size.origin.lower().endswith(".toml")):
        choices["resolution"] = _square(size)
    if script and (warmup := choices.get("lr_warmup_steps")) and re.fullmatch(r"0?\.\d+", warmup.word):
        choices["lr_warmup_steps"] = _share_of_run(warmup, choices)
    return choices


def _items(choice: Choice) -> list[str]:
    return [str(item) for item in choice.value] if isinstance(choice.value, list) else [str(choice.value)]


def _optimizer(choices: Choices) -> None:
    kind, arguments = choices.pop("optimizer_type", None), choices.pop("optimizer_args", Choice([], ""))
    words = {item.lower().replace(" ", "") for item in _items(arguments)}
    if kind:
        if kind.word not in _OPTIMIZERS:
            raise BadInput(f"{kind.cite()} is refused: the optimizers are AdamW, AdamW8bit, Adafactor and Prodigy.")
        if kind.word == "adafactor" and not words >= _FIXED_RATE:
            raise BadInput(
                f"{kind.cite()} would choose its own rate, which is not supported. "
                "Give --learning_rate, and --optimizer_args relative_step=False scale_parameter=False."
            )
        choose(choices, "optimizer", kind._replace(value=_OPTIMIZERS[kind.word]))
        if kind.word.endswith("8bit"):
            choices.setdefault("use_8bit_adam", kind._replace(value="true"))
    for word in sorted(words - _ALWAYS):
        key, _, text = word.partition("=")
        names, values = _ARGUMENTS.get(key, ()), text.strip("()[]").split(",")
        if len(names) != len(values):
            raise BadInput(f"{arguments.origin}: {word} is not supported. These are: {', '.join(_ARGUMENTS)}.")
        for name, value in zip(names, values, strict=True):
            choose(choices, name, Choice(value, f"{key} in {arguments.origin}"))


def _rates(choices: Choices, script: Script | None) -> None:
    if stop := choices.pop("stop_text_encoder_training", None):
        if not stop.word.startswith("-"):
            raise BadInput(f"{stop.origin} is refused: a text encoder trains to the end, or with -1 not at all.")
        choose(choices, "train_text_encoder", stop._replace(value="false"))
    if rates := choices.pop("text_encoder_lr", None):
        for rate in _items(rates):  # one for each encoder, which have to be equal
            choose(choices, "text_encoder_lr", rates._replace(value=rate))
        if script and re.fullmatch(r"0(\.0*)?", choices["text_encoder_lr"].word):
            choices["train_text_encoder"] = choices.pop("text_encoder_lr")._replace(value="false")
    if denoiser := choices.pop("unet_lr", None):
        is_frozen = "train_text_encoder" in choices and not choices["train_text_encoder"].is_on
        if script and not is_frozen:
            choices.setdefault("text_encoder_lr", choices.get("learning_rate", Choice("2e-6", "kohya's default rate")))
        choices["learning_rate"] = denoiser


def _network(choices: Choices, script: Script | None) -> None:
    if module := choices.pop("network_module", None):
        if module.word not in MODULES:
            raise BadInput(f"{module.cite()} is refused: only a plain LoRA is trained, as by {', '.join(MODULES)}.")
        choose(choices, "method", module._replace(value="lora"))
    if (kind := choices.pop("model_type", None)) and kind.word not in {each.model_type for each in FAMILIES}:
        raise BadInput(f"{kind.cite()} is refused: its commands are not translated. Use the flags in --help.")
    skip = choices.pop("clip_skip", None)
    if skip and skip.word not in ("0", "1"):
        if not (script and script.family) or script.family.takes_clip_skip:
            raise BadInput(f"{skip.origin} is refused: this model is trained on CLIP's last layer. Leave it out.")
        log.info("Ignoring %s: kohya's script for this model does not use it.", skip.origin)
    if saved := choices.pop("save_model_as", None):
        if saved.word in ("ckpt", "pt"):
            log.info("Ignoring %s: weights are always written as safetensors.", saved.cite())
        if script and not script.is_lora and not saved.word.startswith("diffusers"):
            choices.setdefault("export_single_file", saved._replace(value="true"))


def _noise_levels(choices: Choices, script: Script | None) -> None:
    family = script.family if script else None
    if script and (scheme := choices.get("weighting_scheme")) and scheme.word == "uniform":
        choices["weighting_scheme"] = scheme._replace(value="none")
    if family and family.negates_logit_mean and (mean := choices.get("logit_mean")):
        choices["logit_mean"] = mean._replace(value=f"-{mean.word}".removeprefix("--"))
    given: Choices = {
        name: choices.pop(name)
        for name in ("timestep_sampling", "discrete_flow_shift", "sigmoid_scale")
        if name in choices
    }
    if family.takes_timestep_sampling if family else given:
        _timestep_sampling(choices, given)
    elif given:
        origins = " and ".join(choice.origin for choice in given.values())
        log.info("Ignoring %s: kohya's script for this model has no use for that.", origins)


def _timestep_sampling(choices: Choices, given: Choices) -> None:
    sampling = given.pop("timestep_sampling", Choice("sigma", "kohya's default for --timestep_sampling"))
    if sampling.word not in ("sigma", *_SAMPLINGS):
        raise BadInput(f"{sampling.origin} should be one of sigma, {', '.join(_SAMPLINGS)}.")
    is_normal, shift = _SAMPLINGS.get(sampling.word, (False, "3"))
    if sampling.word != "sigma":  # which alone draws by --weighting_scheme
        choices["weighting_scheme"] = sampling._replace(value="logit_normal" if is_normal else "none")
        given |= {name: choices.pop(name) for name in ("logit_mean", "logit_std") if name in choices}
    if is_normal and "sigmoid_scale" in given:
        choices["logit_std"] = given.pop("sigmoid_scale")
    if sampling.word in ("sigma", "shift") and "discrete_flow_shift" in given:
        choose(choices, "timestep_shift", given.pop("discrete_flow_shift"))
    elif shift:
        choices.setdefault("timestep_shift", sampling._replace(value=shift))
    for choice in given.values():
        log.info("Ignoring %s: it has no effect with %s.", choice.origin, sampling.cite())


def _square(size: Choice) -> Choice:
    if not (match := re.fullmatch(r"(\d{2,})[, ]+([1-9]\d+)", size.word)):
        return size
    width, height = match.groups()
    if width != height:
        raise BadInput(
            f"{size.cite()} is not a square. Give one side, and for that shape --aspect_ratio_buckets {height},{width}."
        )
    return size._replace(value=width)


def _share_of_run(warmup: Choice, choices: Choices) -> Choice:
    steps = choices.get("max_train_steps", Choice("1600", "")).word
    if float(warmup.word) and ("num_train_epochs" in choices or not steps.isdecimal()):
        raise BadInput(f"{warmup.cite()} is a share of the run, which needs --max_train_steps. Give it in steps.")
    return warmup._replace(value=str(int(float(warmup.word) * int(steps))))
