"""What crosses from the launcher to its workers: everything about the run, checked and resolved."""

from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, computed_field, model_validator

from .config import Settings
from .data import Photo, Subject
from .models import Model

CodecName = Literal["fp8", "int8", "nf4"]


class Layout(BaseModel):
    """How the job is laid out on each GPU. The last four fields trade precision; the others change only rounding."""

    model_config = ConfigDict(frozen=True)

    zero_stage: int = 0
    offload_optimizer: bool = False
    offload_parameters: bool = False
    streamed_blocks: int = 0
    """At stage 0, so many of the denoiser's blocks are offloaded, and each is fetched while the one before computes."""
    recompute: float = 0.0
    """The share of blocks that run again in the backward pass, so as not to keep their activations."""
    keep_gathered: bool = False
    """At stage 3, hold gathered weights from the forward pass to the backward pass, and so gather them only once."""
    node_ranks: int = 0
    """At stage 3, a node's ranks share a second copy of the weights, and gather from that (ZeRO++'s hpZ)."""
    compile: bool = False
    cuda_graph: bool = False
    stochastic_rounding: bool = False
    """Keep no fp32 master weights, and round each update up or down at random so that small ones survive on average."""
    eight_bit_adam: bool = False
    frozen_codec: CodecName | None = None
    """Store the blocks' frozen matrices in fewer bits."""
    fp8_matmul: bool = False
    """Multiply by the denoiser's frozen weights in 8 bits."""

    @property
    def streams(self) -> bool:
        return self.offload_parameters and self.zero_stage == 0

    @computed_field
    def fp8_frozen(self) -> bool:
        return self.frozen_codec == "fp8"

    @model_validator(mode="before")
    @classmethod
    def _read_fp8_frozen(cls, fields: dict[str, Any]) -> dict[str, Any]:
        """A layout that was stored when fp8 was the only codec has no other word for it."""
        return {"frozen_codec": "fp8"} | fields if fields.get("fp8_frozen") else fields


class Job(BaseModel):
    model_config = ConfigDict(frozen=True)

    settings: Settings
    """With the family's and the hardware's defaults filled in."""
    model: Model
    assistant_digest: str | None = None
    assistant_size: int = 0
    """How many values the assistant LoRA has."""
    subjects: tuple[Subject, ...]
    preview_references: tuple[Photo, ...] = ()
    layout: Layout
    nodes: int
    world_size: int
    work_dir: Path
    """This run's scratch folder on this node."""
    cache_dir: Path
    """This node's caches, which outlive the run: latents, text embeddings, compiled kernels, downloads."""

    @property
    def trained_text_encoders(self) -> tuple[str, ...]:
        return self.model.trainable_text_encoders if self.settings.train_text_encoder else ()

    @property
    def global_batch_size(self) -> int:
        return self.settings.train_batch_size * self.settings.gradient_accumulation_steps * self.world_size
