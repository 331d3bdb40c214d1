"""How big a job is, from its model's configs and file headers."""

import math
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Self

from ..config import Settings
from ..data import Dataset, Subject, prompts
from ..families.spec import Saved
from ..job import Job
from ..models import Model
from .adapters import adapter_size, saved_beyond_the_usual
from .previews import draws_between_steps
from .streaming import streamed_blocks

UNUSED_IN_ENCODERS = re.compile(r"(^|\.)(visual|vision_tower|multi_modal_projector|lm_head)\.")
DECODING = {
    "AutoencoderKL": 1300,
    "AutoencoderKLFlux2": 1300,
    "AutoencoderKLQwenImage": 2150,
    "AutoencoderKLQwenImage21": 3400,
}
"""The values that are live for each pixel, with the copies in which cuDNN reorders a convolution's input and output."""
ENCODING = {
    "AutoencoderKL": 780,
    "AutoencoderKLFlux2": 780,
    "AutoencoderKLQwenImage": 1400,
    "AutoencoderKLQwenImage21": 1200,
}


@dataclass(frozen=True)
class Workload:
    """Counts of elements. Those of activations are for one rank's micro-batch."""

    trained: int
    frozen: int
    """In the networks that take part in a step."""
    assistant: int
    largest_block: int
    outside_blocks: int
    last_used: int
    """What ZeRO-3 still holds when the backward pass begins: one block, and the layers outside any."""
    largest_frozen_encoder: int
    """Without the layers whose states are not needed, and the parts that see pictures or predict words."""
    encoder_layer: int
    """The most that any of them holds when it is read a layer at a time."""
    vae: int
    vae_activations: int
    """The most that are live at once, for one picture."""
    block_sizes: Mapping[str, int]
    """Of the denoiser's blocks, by name."""
    tokens: float
    """That pass through a block. A UNet's count is that of its first level."""
    activations: float
    """In ordinary blocks."""
    saved: Saved
    saved_by_adapters: float
    """On top of that."""
    block_inputs: float
    """What remains of the activations when every block is recomputed."""
    shapes: int
    """How many sizes of picture the run has."""
    prompt_lengths: int
    """At most."""
    denoiser_calls: int
    """In one forward pass."""
    is_unet: bool
    has_fixed_shapes: bool
    is_fused: bool
    bytes_per_value: int
    bytes_to_build: int

    @property
    def blocks(self) -> int:
        return len(self.block_sizes)

    def streamed(self, count: int) -> list[int]:
        """The sizes of the blocks in host memory, when there are so many."""
        return [self.block_sizes[name] for name in streamed_blocks(self.block_sizes, count)] if count else []

    @classmethod
    def of_job(cls, job: Job) -> Self:
        pictures = Dataset(job.subjects, job.settings, job.model.multiple).sizes
        return cls.of(job.model, job.settings, job.subjects, pictures, job.assistant_size)

    @classmethod
    def of(
        cls,
        model: Model,
        settings: Settings,
        subjects: Sequence[Subject],
        pictures: Sequence[tuple[int, int]],
        assistant: int,
    ) -> Self:
        """`pictures` are the sizes that the run trains at, and `assistant` counts the values of its assistant LoRA."""
        area, references = max(map(math.prod, pictures)), len(settings.reference_data_dir)
        pixels, text = model.spec.with_references(area, settings.max_sequence_length, references)
        in_step = [model.denoiser, *(model.trainable_text_encoders if settings.train_text_encoder else ())]
        shapes = {name: {key: info.shape for key, info in model.tensors(name).items()} for name in model.spec.networks}
        sizes = {name: sum(map(math.prod, tensors.values())) for name, tensors in shapes.items()}
        base = sum(sizes[name] for name in in_step)
        trained, frozen, by_adapters = base, 0, 0.0
        if settings.method == "lora":
            trained = sum(adapter_size(shapes[name], settings, name == model.denoiser) for name in in_step)
            frozen = base
            by_adapters = saved_beyond_the_usual(model, shapes[model.denoiser], settings, pixels, text)

        blocks: Counter[str] = Counter()
        for key, shape in shapes[model.denoiser].items():
            blocks[model.spec.block_of(key)] += math.prod(shape)
        activations, inputs = model.spec.activations(model, pixels, text, frozen=bool(frozen))
        images = settings.train_batch_size * (2 if settings.with_prior_preservation else 1)
        depth = max(model.spec.text_layers(model), default=math.inf)
        encoders = [_layers(shapes[name], depth) for name in model.text_encoders if name not in in_step]
        draws = draws_between_steps(settings) or settings.with_prior_preservation
        per_pixel = (DECODING if draws else ENCODING)[model.spec.vae_class]
        saved, is_stock = model.spec.saved, model.spec.keeps_stock_layers(model.config(model.denoiser))
        return cls(
            trained=trained,
            frozen=frozen,
            assistant=assistant,
            largest_block=max(blocks.values()),
            outside_blocks=blocks[""],
            last_used=blocks[""] + min(size for name, size in blocks.items() if name),
            largest_frozen_encoder=max((layers.total() for layers in encoders), default=0),
            encoder_layer=max((layers.pop("", 0) + max(layers.values()) for layers in encoders), default=0),
            vae=sizes["vae"],
            vae_activations=max(pixels, settings.resolution**2) * per_pixel,
            block_sizes={name: size for name, size in blocks.items() if name},
            tokens=images * (pixels / model.token_side**2 + text),
            activations=images * activations,
            saved=saved._replace(fused=saved.stock) if is_stock else saved,
            saved_by_adapters=images * by_adapters,
            block_inputs=images * inputs,
            shapes=len(pictures),
            prompt_lengths=1 if model.spec.pads_prompts else _own_prompts(subjects, settings),
            denoiser_calls=1 if model.spec.predicts_batches else images,
            is_unet=model.denoiser == "unet",
            has_fixed_shapes=model.spec.has_fixed_shapes,
            is_fused=model.spec.is_fused and not is_stock,
            bytes_per_value=4 if settings.mixed_precision == "no" else 2,
            bytes_to_build=model.spec.bytes_to_build(shapes[model.denoiser]),
        )


def _own_prompts(subjects: Sequence[Subject], settings: Settings) -> int:
    """A class prompt only ever shares a batch with one of these."""
    return max(1, len(set(prompts(subjects, settings)) - {subject.class_prompt for subject in subjects}))


def _layers(shapes: dict[str, tuple[int, ...]], depth: float) -> Counter[str]:
    """The sizes of a text encoder's layers down to that `depth`, and under "" that of the rest."""
    sizes: Counter[str] = Counter()
    for key, shape in shapes.items():
        layer = re.match(r".*?\.(\d+)\.", key)
        if not (UNUSED_IN_ENCODERS.search(key) or (layer and int(layer[1]) >= depth)):
            sizes[layer[0] if layer else ""] += math.prod(shape)
    return sizes
