"""What LoRA browsers show of a file: kohya's `ss_*` keys, and ModelSpec's.

Files get published, so only the settings that are listed here go in, and of a location only its last part.
"""

import json
from collections import Counter
from collections.abc import Sequence
from pathlib import PurePosixPath
from urllib.parse import urlsplit

from ...config import Settings
from ...models import Model, prediction

SS_SETTINGS = {
    "network_dim": "rank",
    "learning_rate": "learning_rate",
    "unet_lr": "learning_rate",
    "optimizer": "optimizer",
    "lr_scheduler": "lr_scheduler",
    "lr_warmup_steps": "lr_warmup_steps",
    "max_train_steps": "max_train_steps",
    "max_grad_norm": "max_grad_norm",
    "batch_size_per_device": "train_batch_size",
    "gradient_accumulation_steps": "gradient_accumulation_steps",
    "mixed_precision": "mixed_precision",
    "seed": "seed",
    "flip_aug": "random_flip",
    "caption_dropout_rate": "caption_dropout",
    "prior_loss_weight": "prior_loss_weight",
    "min_snr_gamma": "snr_gamma",
}


def lora_metadata(settings: Settings, model: Model, triggers: Sequence[str]) -> dict[str, str]:
    title, side = _last_part(settings.output_dir) or "LoRA", settings.resolution
    prompts = list(dict.fromkeys(triggers))
    tags = Counter(tag.strip() for prompt in prompts for tag in prompt.split(",") if tag.strip())
    values = {f"ss_{key}": getattr(settings, name) for key, name in SS_SETTINGS.items()} | {
        "ss_network_module": "networks.lora",
        "ss_network_alpha": float(settings.lora_alpha or settings.rank),
        "ss_text_encoder_lr": settings.text_encoder_lr or settings.learning_rate
        if settings.train_text_encoder
        else None,
        "ss_enable_bucket": bool(settings.use_aspect_ratio_buckets or settings.aspect_ratio_buckets),
        "ss_output_name": title,
        "ss_sd_model_name": _last_part(model.source),
        "ss_base_model_version": model.family,
        "ss_resolution": (side, side),
        "ss_tag_frequency": json.dumps({title: tags}) if tags else None,
        "modelspec.sai_model_spec": "1.0.1",
        "modelspec.architecture": f"{model.family}/lora",
        "modelspec.implementation": "diffusers",
        "modelspec.title": title,
        "modelspec.resolution": f"{side}x{side}",
        "modelspec.trigger_phrase": ", ".join(prompts) or None,
        **prediction.as_metadata(model),
    }
    values |= model.spec.kohya_metadata(model)
    # A folder's name may be no valid text, and safetensors would refuse the whole file.
    return {key: str(value).encode(errors="replace").decode() for key, value in values.items() if value is not None}


def _last_part(location: str) -> str:
    return PurePosixPath(urlsplit(location).path if "://" in location else location).name
