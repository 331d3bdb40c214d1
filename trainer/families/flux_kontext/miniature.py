from typing import Any

import diffusers

from ..flux import miniature as flux
from ..miniature import randomised

KINDS = ("flux_kontext",)
PUBLISHED = {"flux-kontext": flux.PUBLISHED["flux"]}


def miniature(kind: str) -> Any:
    return randomised(diffusers.FluxKontextPipeline(**flux.untrained(dev=True).components), kind)
