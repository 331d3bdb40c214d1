"""Settings that do not suit the model, the hardware or each other."""

import logging

from ..base.errors import BadInput
from ..base.storage.scratch import cache_folder
from ..config import Settings
from ..families import SPECS
from ..models import Model
from ..models.checks import require_references_fit
from ..models.licence import licence_of
from .distilled import check_twin
from .hardware import Hardware
from .unused import unused_settings

log = logging.getLogger(__name__)

ONLY_FOR = {
    "diffusion": ("snr_gamma",),
    "flow": ("weighting_scheme", "logit_mean", "logit_std", "mode_scale", "timestep_shift", "precondition_outputs"),
}
SCHEME_OF = {"logit_mean": "logit_normal", "logit_std": "logit_normal", "mode_scale": "mode"}


def check_settings(settings: Settings, model: Model, hardware: Hardware) -> None:
    check_objective(settings, model.family)
    _check_edit(settings, model)
    side, multiple = settings.resolution, model.multiple
    if side % multiple:
        nearest = max(1, round(side / multiple)) * multiple
        raise BadInput(
            f"{model.spec.title} needs a --resolution that divides by {multiple}. Try {nearest}, not {side}."
        )
    if settings.method == "full" and any(map(settings.given, ("lora_alpha", "lora_dropout", "lora_layers"))):
        raise BadInput("The --lora_ settings have no effect on a full fine-tune. Add --rank or --method lora.")
    if settings.train_text_encoder and not model.trainable_text_encoders:
        raise BadInput(f"{model.spec.title} has no CLIP text encoder to train. Leave out --train_text_encoder.")
    if settings.sample_batch_size > 1 and not model.spec.draws_batches:
        raise BadInput(f"{model.spec.title} draws one picture at a time. Leave out --sample_batch_size.")
    if settings.mixed_precision == "bf16" and not hardware.has_bf16:
        raise BadInput("bf16 needs an Ampere GPU or a later one. Use --mixed_precision fp16 on this one.")
    if settings.fp8_matmul and not (
        hardware.has_fp8 and (settings.method, settings.mixed_precision) == ("lora", "bf16")
    ):
        raise BadInput("--fp8_matmul needs a LoRA, --mixed_precision bf16, and an Ada GPU or a later one.")
    if settings.optimizer == "prodigy" and settings.text_encoder_lr not in (None, settings.learning_rate):
        raise BadInput("Prodigy finds one rate for all that it trains. Leave out --text_encoder_lr.")
    if settings.optimizer == "prodigy" and settings.learning_rate <= 0.1:
        log.warning("Prodigy multiplies the rate that it finds by --learning_rate, which should be near 1.")
    check_twin(settings, model)
    if licence := licence_of(model, settings.revision, cache_folder(settings.work_dir)):
        log.info("The base model's licence, which covers what is trained from it: %s", licence)
    _warn_of_typos(settings)
    for condition, names in unused_settings(settings, model).items():
        flags = " and ".join(f"--{name}" for name in names)
        log.warning("%s %s no effect %s.", flags, "have" if names[1:] else "has", condition)
    if settings.lr_warmup_steps and settings.lr_scheduler == "constant":
        log.warning("The constant schedule ignores --lr_warmup_steps. For a warm-up, choose constant_with_warmup.")
    elif settings.lr_warmup_steps >= settings.max_train_steps and not settings.num_train_epochs:
        log.warning("--lr_warmup_steps outlasts the run, so the rate never reaches --learning_rate.")


def _check_edit(settings: Settings, model: Model) -> None:
    folders, pictures = len(settings.reference_data_dir), len(settings.validation_image)
    require_references_fit(model, folders, "--reference_data_dir")
    if pictures and pictures != folders:
        raise BadInput(
            f"Give one --validation_image for each --reference_data_dir: there are {pictures} for {folders}."
        )


def _warn_of_typos(settings: Settings) -> None:
    for name in ("learning_rate", "text_encoder_lr"):
        rate = getattr(settings, name) or 0
        if settings.optimizer == "prodigy":
            if rate > 10:
                log.warning("--%s %g is very high. Did you mean 1, which suits Prodigy?", name, rate)
        elif rate >= 0.1:
            digits, exponent = f"{rate:e}".split("e")
            meant = f"{float(digits):g}e-{int(exponent)}" if rate >= 100 else "1e-4, or --optimizer prodigy"
            log.warning("--%s %g is so high that training will diverge. Did you mean %s?", name, rate, meant)
    if settings.method == "lora" and settings.rank > 1024:
        log.warning(
            "--rank %d is far above the usual 4 to 128. Has it too many digits, or was it meant for --max_train_steps?",
            settings.rank,
        )


def check_objective(settings: Settings, family: str) -> None:
    """Refuse the settings of the other objective, and point out those that would silently do nothing."""
    spec = SPECS[family]
    changed = {name for name, field in Settings.model_fields.items() if getattr(settings, name) != field.default}
    for objective, names in ONLY_FOR.items():
        if objective != spec.objective and (name := next(filter(changed.__contains__, names), None)):
            families = ", ".join(other for other in SPECS if SPECS[other].objective == objective)
            raise BadInput(
                f"--{name} applies to {families} models, and this one is {family}. "
                f"Leave it out; --{ONLY_FOR[spec.objective][0]} weights this model's noise levels."
            )
    for name, scheme in SCHEME_OF.items():
        if name in changed and settings.weighting_scheme != scheme:
            log.warning("--%s has no effect without --weighting_scheme %s.", name, scheme)
    if "guidance_scale" in changed and not spec.takes_guidance:
        log.warning(
            "%s is not trained with --guidance_scale. For previews, use --validation_guidance_scale.", spec.title
        )
