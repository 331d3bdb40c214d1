"""Z-Image's attention, whose samples each have their own angles."""

from typing import Any

from torch import Tensor

from ..fused.attention import angles_of, attend, own_heads, set_processors_of_pairs
from ..fused.projections import project


def fuse(denoiser: Any) -> None:
    blocks = *denoiser.noise_refiner, *denoiser.context_refiner, *denoiser.layers
    set_processors_of_pairs(blocks, "attention", _Processor())


class _Processor:
    def __call__(
        self,
        attn: Any,
        hidden_states: Tensor,
        encoder_hidden_states: None,
        attention_mask: Tensor | None,
        freqs_cis: Tensor,
    ) -> Tensor:
        mask = None if attention_mask is None else attention_mask[:, None, None]
        return project(attend(*own_heads(attn, hidden_states, angles_of(freqs_cis)), mask=mask), [attn.to_out[0]])[0]
