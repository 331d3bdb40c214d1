from typing import Any, Literal

from pydantic import model_validator

from . import Group


class ModelSettings(Group):
    """Model"""

    pretrained_model_name_or_path: str
    """The base model: a diffusers folder or a single file, here, at an s3:// URL or on the Hub."""
    revision: str | None = None
    """The branch, tag or commit of a Hub model."""
    variant: str | None = None
    """Which weight files to read, such as fp16."""
    base_pipeline: str | None = None
    """For a single file: the diffusers model that supplies its configs, its tokenizers and any part that it lacks
    (default: the Hub's model of the file's architecture, where that is recognised)."""
    fall_back_to_pipeline: bool = False
    """For a single file: use --base_pipeline's in place of a VAE or text encoder that is quantised or cannot be read,
    and of a language model."""
    pretrained_vae_model_name_or_path: str | None = None
    """A VAE to use in place of the model's own."""
    pretrained_lora_name_or_path: str | None = None
    """A LoRA to go on training, in diffusers', PEFT's, kohya's or XLabs' format."""
    export_dtype: Literal["fp32", "bf16", "fp16"] | None = None
    """The precision of the exported weights (default: the base model's)."""
    export_single_file: bool = False
    """Export a full fine-tune also as one file, model.safetensors, for ComfyUI and A1111."""
    push_to_hub: bool = False
    """Upload the export to the Hub. A repository that this creates is private."""
    hub_model_id: str | None = None
    """The repository to upload to (default: the output folder's name)."""

    @model_validator(mode="before")
    @classmethod
    def _a_lora_to_continue_means_lora(cls, values: dict[str, Any]) -> dict[str, Any]:
        return {"method": "lora"} | values if values.get("pretrained_lora_name_or_path") else values
