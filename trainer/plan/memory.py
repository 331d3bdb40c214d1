"""What a layout costs each rank: GPU memory, host memory and checkpoint."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from importlib.metadata import version
from typing import Self

from ..config import Settings
from ..families.spec import SAVED_BY_BLOCK
from ..job import CodecName, Layout
from .deepspeed import BUCKET, OPTIMIZER_PIECE
from .previews import draws_between_steps
from .workload import Workload

GIB = 2**30
RUNTIME = 0.8 * GIB
"""The CUDA context and the libraries' kernels."""
COLLECTIVES = 1.0 * GIB
"""NCCL's buffers."""
LONE_COMMUNICATOR = 0.625 * GIB
"""What NCCL takes with nobody to talk to, as under DeepSpeed on one GPU."""
WORKSPACE = 0.25 * GIB
PROMPTS = 1.0 * GIB
"""On their way through a text encoder."""
HOST_RUNTIME = int(2.6 * GIB)
"""The launcher, and a worker with torch, CUDA's libraries and its buffers for reading weights."""
HOST_DISTRIBUTED, HOST_LONE_DEEPSPEED = 1.2 * GIB, 0.5 * GIB
"""DeepSpeed and NCCL, with peers and without."""
HOST_UPDATE = 1.05
"""What an update on the CPU adds to the state that lies there."""
HOST_COMPILING_BLOCKS = 2.1 * GIB
"""The compiler and its processes, on 16 cores and with no kernel cached."""
HOST_COMPILING_UPDATE = 1.0 * GIB
"""The same, where it has only an optimizer's update to compile."""
HOST_SCORERS = 0.9 * GIB
"""The default DINO and CLIP, which run on the CPU in fp32."""
BLOCKS_FREED_LATE, OFFLOADED_BLOCKS_FREED_LATE = 8, 4
UPDATE_PIECES = 128
"""8-bit AdamW updates the weights in so many pieces, which bounds its fp32 temporaries."""
TUNING = 0.25 * GIB
"""What the compiler takes to time its kernels."""
HEADROOM = 1.02
VAE_WITH_ROOM = 1.25
"""Its tensors are of many sizes, and torch's allocator closes the gaps between them only when it must."""
GRAPH_PER_PICTURE = 0.5
"""What a denoiser's graph keeps for each further picture drawn at once, as a share of decoding one. Fitted to SDXL."""
PINS_EXACTLY_SINCE = (2, 14)
"""Earlier versions of torch round every pinned tensor up to a power of two."""
PINS_EXACTLY = tuple(map(int, version("torch").split(".")[:2])) >= PINS_EXACTLY_SINCE

OPTIMIZER_BYTES = {"adamw": 8.0, "adafactor": 0.01, "prodigy": 16.0}
EIGHT_BIT_BYTES = 2 + 8 / 256


@dataclass(frozen=True)
class Footprint:
    """In bytes, for one rank unless stated."""

    weights: float
    optimizer: float
    """With the gradients and the master weights."""
    working: float
    """The most that any phase needs on top: encoding prompts, the passes, the update, decoding a picture."""
    gpu: float
    """What the job needs."""
    gpu_peak: float
    """What it takes if the card has room, within --gpu_memory."""
    offloaded: float
    """The weights and state that lie in host memory."""
    host_training: float
    """What the host holds from the first step on. A save's buffers come on top."""
    host: float
    """What the job needs: that, or more while the model is built or DeepSpeed starts."""
    checkpoint: float
    """Over all ranks."""

    @classmethod
    def of(cls, work: Workload, settings: Settings, layout: Layout, ranks: int) -> Self:
        value, stage, trained = work.bytes_per_value, layout.zero_stage, work.trained
        share = 1 / ranks if stage else 1

        base: float = (trained + work.frozen) * value
        if layout.frozen_codec:
            base -= (work.frozen - work.outside_blocks) * (value - encoded_bytes(layout.frozen_codec, value))
        weights = base * share if stage == 3 else base
        if layout.node_ranks:
            weights += base / layout.node_ranks
        master = value if layout.stochastic_rounding else 4
        stored = master + (state := state_bytes(settings, layout))
        stored += 4 * settings.use_ema
        if stage:
            gradients = trained * value * (1 if stage == 1 else share)
            optimizer = trained * share * stored + gradients
        else:  # a gradient like each master weight, and no separate master where the weights can serve
            optimizer = trained * (stored + master - (master if master == value else 0))

        offloaded, units = 0.0, (*work.block_sizes.values(), work.outside_blocks)
        if layout.offload_optimizer:  # it pins the master weights, their gradients and a copy of the weights
            denoiser = trained if work.frozen else sum(units)  # the text encoders' are pinned apart
            pinned = (values * share * size for values in (denoiser, trained - denoiser) for size in (4, 4, value))
            offloaded += optimizer + 4 * trained * share + _padding(pinned)
            optimizer = trained * value if stage == 1 else 0
        if streamed := streamed_bytes(work, layout):  # one block is always on its way
            offloaded, weights = offloaded + sum(streamed), weights - sum(streamed) + max(streamed)
            if not work.frozen:  # its state goes with a block, and no gradient is kept
                away = sum(streamed) / value
                offloaded, optimizer = offloaded + away * state, (trained - away) * state
        elif layout.offload_parameters:
            offloaded, weights = offloaded + weights + _padding(size * value * share for size in units), 0
        weights += work.assistant * value  # whole on every rank, in any layout

        joined = trained * share * value * (stage == 3 and not layout.offload_parameters)  # by DeepSpeed, on the host
        training = HOST_RUNTIME + offloaded * (HOST_UPDATE if layout.offload_optimizer else 1)
        training += HOST_DISTRIBUTED if ranks > 1 else HOST_LONE_DEEPSPEED * (stage > 0)
        training += compiler_on_host(settings, layout) + HOST_SCORERS * _scores(settings)

        working = _working(work, settings, layout, share)
        fixed = outside_torch(layout, ranks) + WORKSPACE
        whole_encoder = work.largest_frozen_encoder * value
        by_layer = min(whole_encoder, work.encoder_layer * value + PROMPTS)
        gpu = fixed + HEADROOM * max(weights + optimizer + working, by_layer)
        # An encoder is read whole if there is room, and else a layer at a time.
        encoding, cap = fixed + HEADROOM * whole_encoder, (settings.gpu_memory or math.inf) * GIB
        encoding = encoding if encoding <= cap else 0
        decoding = fixed + HEADROOM * (weights + optimizer + VAE_WITH_ROOM * decoding_bytes(work, settings, layout))
        gpu_peak = min(max(gpu + freed_late(work, layout), encoding, decoding), max(gpu, cap))
        if settings.gpu_memory:  # what it takes then fits by definition, but for what DeepSpeed frees late
            gpu = max(gpu, encoding) if stage else gpu_peak
        return cls(
            weights=weights,
            optimizer=optimizer,
            working=working,
            gpu=gpu,
            gpu_peak=gpu_peak,
            offloaded=offloaded,
            host_training=training,
            host=max(training, HOST_RUNTIME + max(joined, work.bytes_to_build)),
            checkpoint=trained * stored,
        )


def encoded_bytes(codec: CodecName, bytes_per_scale: int) -> float:
    """Of one value, with its share of a scale."""
    code, row = {"fp8": (1, 256), "int8": (1, 256), "nf4": (0.5, 64)}[codec]
    return code + bytes_per_scale / row


def state_bytes(settings: Settings, layout: Layout) -> float:
    """The optimizer's own, for one weight."""
    return EIGHT_BIT_BYTES if layout.eight_bit_adam else OPTIMIZER_BYTES[settings.optimizer]


def streamed_bytes(work: Workload, layout: Layout) -> list[float]:
    """Of each block that lies in host memory."""
    value = work.bytes_per_value
    each = encoded_bytes(layout.frozen_codec, value) if layout.frozen_codec else value
    return [size * each for size in work.streamed(layout.streamed_blocks)]


def outside_torch(layout: Layout, ranks: int) -> float:
    """The GPU memory that torch's allocator neither holds nor counts."""
    return RUNTIME + (COLLECTIVES if ranks > 1 else LONE_COMMUNICATOR if layout.zero_stage else 0)


def freed_late(work: Workload, layout: Layout) -> float:
    """What torch's allocator keeps, given the room, since DeepSpeed's streams may still use it: blocks or gradients."""
    blocks = OFFLOADED_BLOCKS_FREED_LATE if layout.offload_parameters else BLOCKS_FREED_LATE
    lead = 1 + layout.recompute / 4 * (not work.frozen)  # the slower a block, the further the host runs ahead
    values = (0, work.trained, work.trained, blocks * lead * work.largest_block)[layout.zero_stage]
    return values * work.bytes_per_value


def compiler_on_host(settings: Settings, layout: Layout) -> float:
    compiles_update = settings.compile != "off" and (layout.eight_bit_adam or settings.optimizer == "adafactor")
    return HOST_COMPILING_BLOCKS if layout.compile else HOST_COMPILING_UPDATE * compiles_update


def _scores(settings: Settings) -> bool:
    return draws_between_steps(settings) and {settings.dino_model, settings.clip_model} != {"none"}


def _padding(pinned: Iterable[float]) -> float:
    return 0 if PINS_EXACTLY else sum(2 ** math.ceil(math.log2(size)) - size for size in pinned if size)


def saved_values(work: Workload, settings: Settings, layout: Layout) -> float:
    """What the passes keep if nothing is recomputed."""
    saved = work.saved
    eager = (saved.stock if settings.compile == "off" else saved.fused) + saved.more_if_trained * (not work.frozen)
    each = (saved.compiled if layout.compile else eager) + saved.more_in_fp8 * layout.fp8_matmul
    return work.activations * each / SAVED_BY_BLOCK + work.saved_by_adapters


def decoding_bytes(work: Workload, settings: Settings, layout: Layout) -> float:
    values = work.vae + work.vae_activations * settings.sample_batch_size
    return values * (2 if settings.mixed_precision == "bf16" else 4) + _drawing_graph(work, settings, layout)


def _drawing_graph(work: Workload, settings: Settings, layout: Layout) -> float:
    pictures = (settings.sample_batch_size - 1) * layout.cuda_graph
    return pictures * GRAPH_PER_PICTURE * work.vae_activations * work.bytes_per_value


def _working(work: Workload, settings: Settings, layout: Layout, share: float) -> float:
    value = work.bytes_per_value
    block = work.largest_block * value
    activations = saved_values(work, settings, layout)
    kept = (1 - layout.recompute) * activations + layout.recompute * work.block_inputs
    # A block's own backward pass. A UNet's first blocks are its largest, and kept activations leave gaps between them.
    live_blocks = 1.5 if layout.recompute == 1 and not work.is_unet else 4
    passes = value * (kept + live_blocks * activations / work.blocks)
    if not work.frozen:
        passes += 2 * block  # its gradients, loose and then packed
    passes += (streamed := max(streamed_bytes(work, layout), default=0))
    if layout.frozen_codec:
        passes += block
    if layout.frozen_codec == "nf4":  # before the block runs, decoding makes an int32 index for every two values
        passes += max(0, 2 * work.largest_block - value * activations / work.blocks)
    update, is_lean = 0.0, streamed and settings.compile != "off"  # one kernel, once a block has freed its own
    if layout.eight_bit_adam:
        update = 0 if is_lean else TUNING + 16 * work.trained * share / UPDATE_PIECES
    elif settings.optimizer == "adafactor":
        update = 0 if is_lean else TUNING + 6 * block
    if streamed and not work.frozen:  # a third block is on its way back, all three with their state
        passes += update + streamed * (1 + 3 * state_bytes(settings, layout) / value)
    if layout.zero_stage == 3:
        if share < 1 or layout.offload_parameters:  # a single rank's shard is the weight itself
            passes += (work.trained + work.frozen) * value if layout.keep_gathered else 3 * block
        passes += 4 * block * (not work.frozen)  # gradients on their way to their owners
        update += min(work.trained * share, OPTIMIZER_PIECE + work.largest_block * share) * (4 + value)
    elif layout.zero_stage:
        passes += 2 * BUCKET * value
        update += work.trained * share * (4 + value)
    if layout.offload_optimizer:
        update = 0
    decoding = decoding_bytes(work, settings, layout)
    if layout.cuda_graph:  # graphs keep their memory to themselves, and each new shape is first run outside it
        drawing = _drawing_graph(work, settings, layout)  # the step's graph then takes over its memory
        passes += max(update, drawing, (decoding - drawing) * draws_between_steps(settings), passes * (work.shapes > 1))
    return max(passes, update, decoding)
