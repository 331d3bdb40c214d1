"""The layouts that a job's settings allow, fastest first."""

from collections.abc import Iterator
from itertools import product
from typing import Any

from ..config import Settings
from ..job import CodecName, Layout
from .cost import cost_of
from .hardware import Hardware
from .memory import Footprint
from .workload import Workload

COMPILING_PAYS = 2e12
"""Activations over a whole run, in elements, whose traffic compiling saves enough of: 150 steps of 12 B weights."""
GAIN_WHEN_FUSED = 0.1
"""The share of that saving which blocks that are fused by hand leave."""


def ranked(work: Workload, settings: Settings, hardware: Hardware) -> list[Layout]:
    layouts = [
        _streaming_least(layout, work, settings, hardware) if layout.streams else layout
        for layout in _layouts(work, settings, hardware)
        if not _broken_rules(layout, work, settings, hardware) and _is_allowed(layout, settings)
    ]
    return sorted(layouts, key=lambda layout: cost_of(layout, work, settings, hardware))


def first_that_fits(layouts: list[Layout], work: Workload, settings: Settings, hardware: Hardware) -> Layout | None:
    def fits(layout: Layout) -> bool:
        footprint = Footprint.of(work, settings, layout, hardware.ranks)
        return hardware.gpu_memory is None or (
            footprint.gpu <= hardware.gpu_memory and footprint.host <= hardware.host_memory
        )

    return next(filter(fits, layouts), None)


def as_settings(layout: Layout) -> dict[str, Any]:
    """The layout in the terms in which users ask for it."""
    return {
        "zero_stage": layout.zero_stage,
        "offload_optimizer_device": "cpu" if layout.offload_optimizer else "none",
        "offload_param_device": "cpu" if layout.offload_parameters else "none",
        "gradient_checkpointing": layout.recompute > 0,
        "use_8bit_adam": layout.eight_bit_adam,
        "stochastic_rounding": layout.stochastic_rounding,
        "fp8_base": layout.frozen_codec == "fp8",
        "base_precision": layout.frozen_codec or "auto",
    }


def contradiction(work: Workload, settings: Settings, hardware: Hardware) -> str:
    allowed = (layout for layout in _layouts(work, settings, hardware) if _is_allowed(layout, settings))
    fewest = min((_broken_rules(layout, work, settings, hardware) for layout in allowed), key=len)
    return f"These settings do not go together: {'; '.join(fewest)}."


def _streaming_least(layout: Layout, work: Workload, settings: Settings, hardware: Hardware) -> Layout:
    """With as many blocks on the GPU as fit. If none does, or there is no GPU, all are streamed."""
    for count in range(1, work.blocks + 1):
        layout = layout.model_copy(update={"streamed_blocks": count})
        if Footprint.of(work, settings, layout, hardware.ranks).gpu <= (hardware.gpu_memory or 0):
            break
    return layout


def _layouts(work: Workload, settings: Settings, hardware: Hardware) -> Iterator[Layout]:
    may_graph = hardware.is_cuda and work.has_fixed_shapes and settings.compile != "off" and not settings.lora_dropout
    recomputes = [eighths / 8 for eighths in range(9)]
    codecs = _codecs(settings)
    for stage, recompute, flags, codec in product(range(4), recomputes, product((False, True), repeat=7), codecs):
        offload_optimizer, offload_parameters, keep, node_copy, graph, eight_bit, rounding = flags
        if (stage < 3 and (keep or node_copy)) or keep + node_copy + offload_parameters > 1:
            continue
        if (graph and (stage or offload_parameters or not may_graph)) or (node_copy and not hardware.node_ranks):
            continue
        yield Layout.model_construct(
            zero_stage=stage,
            offload_optimizer=offload_optimizer,
            offload_parameters=offload_parameters,
            recompute=recompute,
            keep_gathered=keep,
            node_ranks=hardware.node_ranks if node_copy else 0,
            compile=_compiles(work, settings, hardware, codec),
            cuda_graph=graph,
            stochastic_rounding=rounding,
            eight_bit_adam=eight_bit,
            frozen_codec=codec,
            fp8_matmul=settings.fp8_matmul,
        )


def _codecs(settings: Settings) -> list[CodecName | None]:
    """Of the two with 8 bits, int8 has a third of the error. nf4 has too much to be taken unasked."""
    if settings.base_precision != "auto":
        return [settings.base_precision]
    if settings.given("fp8_base"):
        return ["fp8" if settings.fp8_base else None]
    return [None, "int8"]


def _compiles(work: Workload, settings: Settings, hardware: Hardware, codec: CodecName | None) -> bool:
    if settings.compile != "auto" or not hardware.is_cuda:
        return settings.compile == "on"
    passes = settings.max_train_steps * settings.gradient_accumulation_steps
    kernels = work.shapes * work.prompt_lengths * (4 if work.is_unet else 1)  # every level of a UNet is compiled apart
    gain = GAIN_WHEN_FUSED if work.is_fused and not (codec or settings.fp8_matmul) else 1
    return gain * passes * work.activations > COMPILING_PAYS * kernels


def _broken_rules(layout: Layout, work: Workload, settings: Settings, hardware: Hardware) -> list[str]:
    plain, lean = layout.zero_stage == 0, layout.eight_bit_adam or settings.optimizer == "adafactor"
    quantised = layout.frozen_codec is not None
    codec_flag = "--fp8_base" if settings.base_precision == "auto" else f"--base_precision {settings.base_precision}"
    blockwise = layout.streams and settings.method == "full"
    rules = {
        "offloading the optimizer needs fp32 AdamW and ZeRO stage 1, 2 or 3": (
            layout.offload_optimizer and (plain or lean)
        ),
        "offloading the weights needs ZeRO stage 3, or stage 0 and gradient checkpointing": (
            layout.offload_parameters and layout.zero_stage < 3 and not (plain and layout.recompute == 1)
        ),
        "offloading trained weights at ZeRO stage 0 needs 8-bit AdamW or Adafactor, with no master copy": (
            blockwise and not (lean and (layout.stochastic_rounding or settings.mixed_precision == "no"))
        ),
        "offloading trained weights at ZeRO stage 0 needs one GPU, and no accumulation, EMA or trained text encoder": (
            blockwise
            and (
                hardware.ranks * settings.gradient_accumulation_steps > 1
                or settings.use_ema
                or settings.train_text_encoder
            )
        ),
        "offloading this model's trained weights at ZeRO stage 0 needs one picture in a step, and so no class image": (
            blockwise and work.denoiser_calls > 1
        ),
        "--use_8bit_adam needs --optimizer adamw": layout.eight_bit_adam and settings.optimizer != "adamw",
        "Prodigy takes its rate from all weights at once, so it needs ZeRO stage 0": (
            settings.optimizer == "prodigy" and not plain
        ),
        "--stochastic_rounding needs bf16, ZeRO stage 0, and 8-bit AdamW or Adafactor": (
            layout.stochastic_rounding and not (plain and lean and settings.mixed_precision == "bf16")
        ),
        f"{codec_flag} needs a LoRA, ZeRO stage 0 and gradient checkpointing": (
            quantised and not (plain and settings.method == "lora" and layout.recompute == 1)
        ),
        f"--fp8_matmul needs ZeRO stage 0, 1 or 2, weights on the GPU, and no {codec_flag}": (
            layout.fp8_matmul and (layout.zero_stage == 3 or layout.offload_parameters or quantised)
        ),
    }
    return [rule for rule, broken in rules.items() if broken]


def _is_allowed(layout: Layout, settings: Settings) -> bool:
    if settings.gradient_checkpointing and layout.recompute < 1:
        return False
    chosen = as_settings(layout)
    return all(getattr(settings, name) in (value, "auto") for name, value in chosen.items() if settings.given(name))
