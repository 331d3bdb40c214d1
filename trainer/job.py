"""What crosses from the launcher to its workers: everything about the run, checked and resolved."""

from pathlib import Path

from pydantic import BaseModel, ConfigDict

from .config import Settings
from .models import Model
from .photos import Subject


class Layout(BaseModel):
    """How the job is laid out on each GPU. It changes speed and memory, and the result only by rounding."""

    model_config = ConfigDict(frozen=True)

    zero_stage: int = 0
    offload_optimizer: bool = False
    offload_parameters: bool = False
    recompute: float = 0.0
    """The share of blocks that run again in the backward pass, so as not to keep their activations."""
    keep_gathered: bool = False
    """At stage 3, hold gathered weights from the forward pass to the backward pass, and so gather them only once."""
    compile: bool = False


class Job(BaseModel):
    model_config = ConfigDict(frozen=True)

    settings: Settings
    """With the family's and the hardware's defaults filled in."""
    model: Model
    subjects: tuple[Subject, ...]
    layout: Layout
    nodes: int
    world_size: int
    work_dir: Path
    """This run's scratch folder on this node."""
    cache_dir: Path
    """This node's caches, which outlive the run: latents, text embeddings, compiled kernels, downloads."""

    @property
    def global_batch_size(self) -> int:
        return self.settings.train_batch_size * self.settings.gradient_accumulation_steps * self.world_size
