"""Settings that were given, and that the others leave with nothing to do."""

from pathlib import Path

from ..base.storage import is_remote
from ..config import Settings
from ..models import Model


def unused_settings(settings: Settings, model: Model) -> dict[str, list[str]]:
    """Their names, under the condition that makes them idle."""
    defaults = model.defaults(settings.method)

    def is_chosen(name: str) -> bool:
        value = getattr(settings, name)
        is_off = value == "none" or (not value and value == Settings.model_fields[name].default)
        return settings.given(name) and not is_off and value != defaults.get(name)

    idle = {
        condition: list(filter(is_chosen, names.split()))
        for condition, applies, names in _conditions(settings, model)
        if applies
    }
    return {condition: names for condition, names in idle.items() if names}


def _conditions(settings: Settings, model: Model) -> list[tuple[str, object, str]]:
    previews, classes = bool(settings.validation_prompt), settings.with_prior_preservation
    base = settings.pretrained_model_name_or_path
    return [
        ("on a model that is not on the Hub", is_remote(base) or Path(base).exists(), "revision"),
        (
            "without --train_text_encoder",
            not settings.train_text_encoder,
            "text_encoder_lr adam_weight_decay_text_encoder",
        ),
        ("with --method full", settings.method == "full", "rank"),
        ("beside --max_train_steps", settings.given("max_train_steps"), "num_train_epochs"),
        (
            "without --lr_scheduler cosine_with_restarts",
            settings.lr_scheduler != "cosine_with_restarts",
            "lr_num_cycles",
        ),
        ("without --lr_scheduler polynomial", settings.lr_scheduler != "polynomial", "lr_power"),
        ("with Adafactor", settings.optimizer == "adafactor", "adam_beta1 adam_beta2 adam_epsilon"),
        (
            "without --optimizer prodigy",
            settings.optimizer != "prodigy",
            "prodigy_beta3 prodigy_decouple prodigy_use_bias_correction prodigy_safeguard_warmup",
        ),
        ("without --use_ema", not settings.use_ema, "ema_decay"),
        ("beside --noise_offset", settings.noise_offset, "offset_noise"),
        (
            f"on {model.spec.title}, where CLIP reads 77 tokens",
            "max_sequence_length" not in model.spec.defaults,
            "max_sequence_length",
        ),
        ("without --with_prior_preservation", not classes, "prior_loss_weight num_class_images class_captions"),
        ("beside --reg_data_dir, whose pictures are all used", classes and settings.reg_data_dir, "num_class_images"),
        ("without --dataset_name", not settings.dataset_name, "dataset_config_name image_column"),
        ("without --shuffle_caption", not settings.shuffle_caption, "keep_tokens"),
        (
            "without --num_train_epochs or --validation_epochs",
            not (settings.num_train_epochs or settings.validation_epochs),
            "repeats",
        ),
        (
            "without --validation_prompt",
            not previews,
            "validation_steps validation_epochs validation_image num_validation_images dino_model clip_model",
        ),
        ("beside --validation_epochs", previews and settings.validation_epochs, "validation_steps"),
        ("without previews or class images", not (previews or classes), "sample_batch_size"),
        ("without --report_to tensorboard", settings.report_to in ("none", "wandb"), "logging_dir"),
        ("without --push_to_hub", not settings.push_to_hub, "hub_model_id"),
        ("with --cpu", settings.cpu, "gpu_ids share_gpus allow_tf32"),
    ]
