"""A stock modular pipeline, called as the classic ones are."""

from collections.abc import Callable, Mapping
from functools import wraps
from typing import Any

import diffusers
import torch
from diffusers.hooks import apply_group_offloading
from torch import nn

from .model import Model


class Pipeline:
    def __init__(self, model: Model, components: Mapping[str, Any]) -> None:
        """Without its text encoder, it takes embeddings in place of a prompt."""
        cls = getattr(diffusers, model.pipeline_class)
        blocks = getattr(diffusers, cls.default_blocks_name)()
        for step in (*model.spec.skipped_steps, *(name for name in model.text_encoders if components[name] is None)):
            blocks.sub_blocks.pop(step)
        self._stock, self._blocks, self._denoiser = cls(blocks), blocks, components[model.denoiser]
        self._stock.update_components(**{name: each for name, each in components.items() if each is not None})

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stock, name)

    def __call__(
        self,
        guidance_scale: float,
        negative_prompt: str | None = None,
        max_sequence_length: int | None = None,
        callback_on_step_end: Callable[[Any], object] = lambda pipeline: None,
        **inputs: Any,
    ) -> Any:
        """A distilled model has no guider, and ignores both the scale and the negative prompt."""
        if "guider" in self._stock.components:
            self._stock.guider.guidance_scale = max(guidance_scale, 1.0)
            inputs |= {"negative_prompt": negative_prompt} if negative_prompt else {}
        inputs |= {"max_sequence_length": max_sequence_length} if max_sequence_length else {}
        forward = self._denoiser.forward

        @wraps(type(self._denoiser).forward)  # the pipeline passes only what this signature names
        def watched(*args: Any, **kwargs: Any) -> Any:
            output = forward(*args, **kwargs)
            callback_on_step_end(self)
            return output

        self._denoiser.forward = watched
        try:
            return self._stock(**inputs)
        finally:
            self._denoiser.forward = forward

    @property
    def do_classifier_free_guidance(self) -> bool:
        return self._stock.requires_unconditional_embeds

    def set_progress_bar_config(self, **options: Any) -> None:
        """The stock method does not reach a loop that is nested."""
        steps = [self._blocks]
        for step in steps:
            steps += step.sub_blocks.values()
            if isinstance(step, diffusers.LoopSequentialPipelineBlocks):
                step.set_progress_bar_config(**options)

    def enable_model_cpu_offload(self, device: str = "cuda") -> None:
        manager = diffusers.ComponentsManager()
        for name, network in self._networks.items():
            manager.add(name, network)
        manager.enable_auto_cpu_offload(device)

    def enable_sequential_cpu_offload(self, device: str = "cuda") -> None:
        for network in self._networks.values():
            apply_group_offloading(network, torch.device(device), offload_type="leaf_level")

    @property
    def _networks(self) -> dict[str, nn.Module]:
        return {name: each for name, each in self._stock.components.items() if isinstance(each, nn.Module)}
