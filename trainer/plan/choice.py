"""The fastest layout that fits, among those that the user's settings allow."""

import logging
import math

from ..base.errors import BadInput
from ..config import Settings
from ..job import Layout
from .advice import why_nothing_fits
from .hardware import Hardware
from .layouts import contradiction, first_that_fits, ranked
from .memory import GIB, Footprint
from .traffic import over_pcie
from .workload import Workload

log = logging.getLogger(__name__)


def choose_layout(work: Workload, settings: Settings, hardware: Hardware) -> Layout:
    layouts = ranked(work, settings, hardware)
    if not layouts:
        raise BadInput(contradiction(work, settings, hardware))
    layout = first_that_fits(layouts, work, settings, hardware)
    if layout is None:
        raise BadInput(why_nothing_fits(layouts, work, settings, hardware))
    _announce_codec(layout, work, settings, hardware)
    _announce_streaming(layout, layouts, work, settings, hardware)
    return layout


def _announce_codec(layout: Layout, work: Workload, settings: Settings, hardware: Hardware) -> None:
    if settings.base_precision != "auto":
        exact = layout.model_copy(update={"frozen_codec": None})
        sizes = (Footprint.of(work, settings, each, hardware.ranks).weights / GIB for each in (layout, exact))
        traded = "With the frozen base in %s the weights take %.1f GiB instead of %.1f. This changes the result."
        log.info(traded, layout.frozen_codec, *sizes)


def _announce_streaming(
    layout: Layout, layouts: list[Layout], work: Workload, settings: Settings, hardware: Hardware
) -> None:
    def needs(layout: Layout) -> str:
        host = Footprint.of(work, settings, layout, hardware.ranks).offloaded
        crossing = over_pcie(work, settings, layout, hardware.ranks)
        return (
            f"{layout.streamed_blocks} of {work.blocks} blocks in {host / GIB:.1f} GiB of host memory, with "
            f"{crossing / GIB:.1f} GiB over PCIe in a step"
        )

    if layout.streamed_blocks:
        log.info("Streaming keeps %s.", needs(layout))
    if layout.streamed_blocks and not work.frozen and settings.max_grad_norm:
        log.warning("Each block is updated as its gradient arrives, so --max_grad_norm clips each by its own norm.")
    exact = next((each for each in layouts if each.streamed_blocks and not each.frozen_codec), None)
    if layout.frozen_codec and exact:
        footprint = Footprint.of(work, settings, exact, hardware.ranks)
        obstacles = {
            "still not fit the GPU": footprint.gpu > (hardware.gpu_memory or math.inf),
            "not fit the host": footprint.host > hardware.usable_memory,
        }
        obstacle = next(filter(obstacles.get, obstacles), "wait for those copies")
        log.info("An exact base would keep %s, and %s.", needs(exact), obstacle)
