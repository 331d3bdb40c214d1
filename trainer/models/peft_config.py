"""The scale of a LoRA that PEFT trained, which is in a config and not among its tensors."""

import json
import math
import posixpath
import re
from dataclasses import dataclass
from typing import Any, Self

from ..base.errors import BadInput
from .layout import PEFT_CONFIG, PEFT_STEM, read_json
from .sources import WEIGHT_SUFFIXES, Source

CHANGE_THE_BASE = ("pissa", "olora", "corda", "loftq", "lora_ga")
"""Initialisations that move a part of each base weight into its adapter."""


@dataclass(frozen=True)
class PeftConfig:
    values: dict[str, Any]
    """A LoraConfig's fields. In a pipeline's file, each key begins with the name of its component."""

    @classmethod
    def of(cls, source: Source, path: str) -> Self:
        """From the file's header, where diffusers keeps it, or else from beside the file, where PEFT does."""
        if inside := source.metadata(path).get("lora_adapter_metadata"):
            return cls(dict(json.loads(inside)))
        folder, name = posixpath.split(path)
        names, beside = source.files_in(folder), posixpath.join(folder, PEFT_CONFIG)
        is_alone = sum(other.endswith(WEIGHT_SUFFIXES) for other in names) == 1
        if PEFT_CONFIG in names and (is_alone or name.startswith(PEFT_STEM)):
            return cls(read_json(source.fetch([beside]) / beside))
        if name.startswith(PEFT_STEM):
            raise source.lacks(f"lacks the {PEFT_CONFIG} that holds its alpha. Put that beside {name}.")
        return cls({})

    def scale(self, component: str, module: str, rank: int) -> float:
        config = self.values | {key.removeprefix(f"{component}."): value for key, value in self.values.items()}
        if (start := str(config.get("init_lora_weights"))).startswith(CHANGE_THE_BASE):
            raise BadInput(f"The LoRA fits a base that {start} has changed. Have PEFT convert it to a plain LoRA.")
        bare = module.removeprefix("text_model.")  # a level that CLIP has in some versions of transformers
        special = (
            alpha
            for pattern, alpha in (config.get("alpha_pattern") or {}).items()
            if any(re.fullmatch(rf"(.*\.)?({pattern})", name) for name in (bare, f"text_model.{bare}"))
        )
        alpha = float(next(special, config.get("lora_alpha", rank)))
        return alpha / (math.sqrt(rank) if config.get("use_rslora") else rank)
