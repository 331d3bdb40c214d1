from typing import Literal

from . import Group


class ModelSettings(Group):
    """Model"""

    pretrained_model_name_or_path: str
    """The base model: a diffusers folder, an s3:// URL or a Hub name."""
    revision: str | None = None
    """The branch, tag or commit of a Hub model."""
    variant: str | None = None
    """Which weight files to read, such as fp16."""
    export_dtype: Literal["fp32", "bf16", "fp16"] | None = None
    """The precision of the exported weights (default: the base model's)."""
