from typing import Literal

from pydantic import PositiveInt

from . import Group


class ReportingSettings(Group):
    """Previews and tracking"""

    validation_prompt: tuple[str, ...] = ()
    """A prompt to preview and score during training. Repeat the flag for several."""
    validation_image: tuple[str, ...] = ()
    """The picture that an edit's previews start from, here or at an s3:// URL: one for each --reference_data_dir
    (default: the first photo's references)."""
    validation_data_dir: str | None = None
    """A folder, zip or tar of further photos of the subject, here or at an s3:// URL, that are never trained on. Their
    loss is measured as often as previews are made, with or without those, and decides the recommended step."""
    validation_steps: PositiveInt = 100
    """Preview every so many steps, and also before the first step and after the last."""
    validation_epochs: PositiveInt | None = None
    """Preview every so many passes over the photos, in place of --validation_steps."""
    num_validation_images: PositiveInt = 4
    """How many pictures to make for each prompt."""
    preview_model_name_or_path: str | None = None
    """The base model's few-step twin, such as its Turbo. A LoRA's previews are then drawn on that, in its own steps."""
    export_prompt: tuple[str, ...] = ()
    """A prompt to draw after the export, into pictures/ in the output. Repeat the flag for several."""
    export_num_images: PositiveInt = 4
    """How many pictures to draw for each --export_prompt."""
    num_inference_steps: PositiveInt = 25
    """Denoising steps for previews, class images and --export_prompt (default: the model's own)."""
    validation_guidance_scale: float = 7.5
    """Guidance for previews, class images and --export_prompt (default: the model's own)."""
    dino_model: str = "facebook/dinov2-small"
    """The model that compares previews with the photos: a Hub name, a folder, an s3:// URL, or none."""
    clip_model: str = "openai/clip-vit-base-patch32"
    """The model that compares previews with their prompts: a Hub name, a folder, an s3:// URL, or none."""
    report_to: Literal["none", "wandb", "tensorboard", "all"] = "none"
    """Where to send metrics and previews, besides the output. all means each one that is installed."""
    logging_dir: str = "logs"
    """The folder for TensorBoard's files, within the output unless the path is absolute."""
