"""What to change when a job does not fit."""

from dataclasses import replace
from typing import Any

from ..config import Settings
from ..job import Job, Layout
from .batch_sizes import flags_for_single_pictures
from .hardware import Hardware
from .layouts import as_settings, first_that_fits, ranked
from .memory import GIB, Footprint
from .workload import Workload

CODEC_SETTINGS = {"fp8_base", "base_precision"}


def why_nothing_fits(layouts: list[Layout], work: Workload, settings: Settings, hardware: Hardware) -> str:
    assert hardware.gpu_memory is not None
    footprints = [Footprint.of(work, settings, layout, hardware.ranks) for layout in layouts]
    if hosts := [footprint.host for footprint in footprints if footprint.gpu <= hardware.gpu_memory]:
        return (
            f"This job needs about {min(hosts) / GIB:.0f} GiB of host memory for each rank, and its container or "
            f"--host_memory allows {hardware.host_memory / GIB:.1f}. Raise that limit"
            f"{'' if work.frozen else ', or train a LoRA'}.{_in_less_host_memory(work, settings, hardware)}"
        )
    return (
        f"This job needs about {min(footprint.gpu for footprint in footprints) / GIB:.1f} GiB on each GPU and has "
        f"{hardware.gpu_memory / GIB:.1f}. {_nearest(work, settings, hardware)}"
        f"{_in_four_bits(work, settings, hardware)} "
        "If you think the estimate too high, a larger --gpu_memory overrules it."
    )


def advice_after_running_out(job: Job) -> str:
    work = Workload.of_job(job)
    lower = int(0.8 * Footprint.of(work, job.settings, job.layout, job.world_size).gpu / GIB)
    smaller = flags_for_single_pictures(job.settings) or "a lower --resolution"
    return (
        f"If another program shares it, end that. Otherwise run again with --gpu_memory {max(lower, 1)}, which chooses "
        f"a leaner layout, or with --gradient_checkpointing or {smaller}."
    )


def _nearest(work: Workload, settings: Settings, hardware: Hardware) -> str:
    """What would fit: the same job with fewer demands on the layout, or on more GPUs."""
    if flags := _flags_that_fit(work, settings, hardware):
        return f"It would fit with {flags}."
    free = _without_demands(settings)
    for ranks in (hardware.ranks * 2**doublings for doublings in range(1, 7)):
        if _best_that_fits(work, free, replace(hardware, ranks=ranks)):
            return f"It would fit on {ranks} such GPUs{'' if work.frozen else ', and may as a LoRA (--rank 16)'}."
    return "More such GPUs would not help: lower --train_batch_size or --resolution."


def _in_four_bits(work: Workload, settings: Settings, hardware: Hardware) -> str:
    flags = _flags_that_fit(work, settings, hardware, base_precision="nf4")
    return f" A less exact base in 4 bits would fit: {flags}." if flags else ""


def _in_less_host_memory(work: Workload, settings: Settings, hardware: Hardware) -> str:
    """Trained blocks stream only if no gradients add up, and Adafactor has next to no state to go with them."""
    if work.frozen:
        flags = _flags_that_fit(work, settings, hardware)
        return f" It would fit with {flags}." if flags else _in_four_bits(work, settings, hardware)
    single: dict[str, Any] = {}
    if settings.gradient_accumulation_steps > 1:
        batch = {"global_batch_size": settings.train_batch_size * hardware.ranks}
        single = {"gradient_accumulation_steps": 1} | (batch if settings.global_batch_size else {})
    offers = (
        _flags_that_fit(work, settings, hardware, **each) for each in (single, single | {"optimizer": "adafactor"})
    )
    return next((f" It would fit with {flags}." for flags in offers if flags), "")


def _flags_that_fit(work: Workload, settings: Settings, hardware: Hardware, **added: Any) -> str:
    """Those that add these settings, and take back any demands on the layout that stand in the way, the codec last."""
    chosen, free = settings.model_dump(exclude_unset=True), _without_demands(settings).replace(**added)
    codec = {name: chosen[name] for name in CODEC_SETTINGS & chosen.keys() if not CODEC_SETTINGS & added.keys()}
    layout = _best_that_fits(work, free.replace(**codec), hardware) if codec else None
    if layout is None:
        layout = _best_that_fits(work, free, hardware)
        if "fp8_base" in chosen:  # either way it rules out int8
            chosen.setdefault("base_precision", "auto")
    if layout is None:
        return ""
    changes = {name: value for name, value in as_settings(layout).items() if chosen.get(name, value) != value}
    return " ".join(f"--{name} {str(value).lower()}" for name, value in (added | changes).items())


def _best_that_fits(work: Workload, settings: Settings, hardware: Hardware) -> Layout | None:
    return first_that_fits(ranked(work, settings, hardware), work, settings, hardware)


def _without_demands(settings: Settings) -> Settings:
    return Settings(**settings.model_dump(exclude_unset=True, exclude=set(as_settings(Layout()))))
