"""Settings that were given, and that the others leave with nothing to do."""

import logging
import os
from collections.abc import Sequence
from pathlib import Path

from ..base.storage import is_remote
from ..cluster.placement import Placement
from ..cluster.sharing import workers_per_gpu
from ..config import Settings
from ..data import Subject
from ..data.triggers import orders
from ..models import Model
from .hardware import Hardware
from .previews import draws_between_steps

log = logging.getLogger(__name__)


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


def warn_of_unused_cluster_settings(settings: Settings, placement: Placement, hardware: Hardware) -> None:
    is_alone = placement.nodes == 1 and placement.local_rank is None
    photos = settings.train_batch_size * settings.gradient_accumulation_steps * placement.world_size
    overruled = f"here, where the nodes and their order come from {placement.scheduler}"
    is_shared = settings.share_gpus and workers_per_gpu(placement, os.environ) > 1
    for condition, applies, names in (
        ("on a single node", is_alone, "join_timeout main_process_ip"),
        (overruled, placement.scheduler != "hostfile", "hostfile"),
        (overruled, settings.machine_rank != placement.node_rank, "machine_rank"),
        ("on a CPU", not hardware.is_cuda, "gpu_ids share_gpus allow_tf32 gpu_memory"),
        ("where each worker has a GPU of its own", hardware.is_cuda and not is_shared, "share_gpus"),
        ("at a global batch of 1", (settings.global_batch_size or photos) == 1, "scale_lr"),
    ):
        for name in names.split() if applies else ():
            if settings.given(name) and getattr(settings, name) != Settings.model_fields[name].default:
                log.warning("--%s has no effect %s.", name, condition)


def warn_of_unused_caption_settings(settings: Settings, subjects: Sequence[Subject]) -> None:
    """These can be judged only once the photos have been read."""
    own = [photo.caption for subject in subjects for photo in subject.photos if photo.caption]
    of_class = [photo.caption for subject in subjects for photo in subject.class_photos if photo.caption]
    if (
        settings.sample_batch_size > 1
        and _has_all_class_images(settings, subjects)
        and not (draws_between_steps(settings) or settings.validation_data_dir)
    ):
        log.warning("--sample_batch_size has no effect, since there are no previews and no class image is missing.")
    if settings.class_captions and settings.with_prior_preservation and not of_class:
        log.warning("--class_captions has no effect, since no class image has a caption.")
    if settings.shuffle_caption and not any(len(set(orders(text, settings))) > 1 for text in own + of_class):
        flags = "--shuffle_caption and --keep_tokens have" if settings.keep_tokens else "--shuffle_caption has"
        log.warning("%s no effect without captions that have comma-separated parts to shuffle.", flags)


def warn_of_unused_crop(settings: Settings, subjects: Sequence[Subject], sizes: Sequence[tuple[int, int]]) -> None:
    shapes = [(photo.width, photo.height) for each in subjects for photo in (*each.photos, *each.class_photos)]
    if settings.center_crop and all(width == height for width, height in (*shapes, *sizes)):
        log.warning("--center_crop has no effect, since every photo is square.")


def _has_all_class_images(settings: Settings, subjects: Sequence[Subject]) -> bool:
    return all(each.class_dir and len(each.class_photos) >= settings.num_class_images for each in subjects)


def _conditions(settings: Settings, model: Model) -> list[tuple[str, object, str]]:
    previews, classes = bool(settings.validation_prompt), settings.with_prior_preservation
    validates = previews or bool(settings.validation_data_dir)
    pictures = draws_between_steps(settings)
    draws = pictures or (classes and not settings.reg_data_dir)
    base = settings.pretrained_model_name_or_path
    shared = ["class_prompt", "class_data_dir", "mask_data_dir"] + ["instance_prompt"] * (
        not settings.validation_data_dir
    )
    overruled = [name for name in shared if all(getattr(subject, name) for subject in settings.subjects)]
    return [
        ("where every entry of --subjects has its own", settings.subjects, " ".join(overruled)),
        (
            "on a model that was distilled to need no guidance",
            model.spec.takes_guidance and model.spec.is_distilled(model),
            "guidance_scale validation_guidance_scale",
        ),
        (
            "as constant_with_warmup without --lr_warmup_steps",
            settings.lr_scheduler == "constant_with_warmup" and not settings.lr_warmup_steps,
            "lr_scheduler",
        ),
        ("beside --reg_data_dir, whose captions are always used", classes and settings.reg_data_dir, "class_captions"),
        (
            "on training beside --aspect_ratio_buckets",
            settings.aspect_ratio_buckets and not (draws or settings.smaller_resolutions),
            "resolution",
        ),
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
            all(model.config(name)["model_type"].startswith("clip") for name in model.text_encoders),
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
        ("without --validation_prompt or --validation_data_dir", not validates, "validation_steps validation_epochs"),
        ("without --validation_prompt", not previews, "num_validation_images"),
        ("without --validation_prompt or --export_prompt", not pictures, "validation_image dino_model clip_model"),
        ("without --export_prompt", not settings.export_prompt, "export_num_images"),
        ("beside --validation_epochs", validates and settings.validation_epochs, "validation_steps"),
        ("without previews, --export_prompt or class images to draw", not (draws or validates), "sample_batch_size"),
        (
            "on a run that draws no pictures, except on the defaults of `sample` and the model card's example",
            not draws,
            "num_inference_steps validation_guidance_scale",
        ),
        ("without --report_to tensorboard", settings.report_to in ("none", "wandb"), "logging_dir"),
        ("without --push_to_hub", not settings.push_to_hub, "hub_model_id"),
    ]
