"""FLUX.1 dev and schnell: a transformer over patches and T5's tokens, modulated by CLIP's pooled vector."""

from typing import Any

import torch
from torch import Tensor, nn

from .. import patches
from ..model import Family, Tensors


class Flux(Family):
    rounds_time = True
    fused = f"{__package__}.fused"

    def encode_text(self, encoder: str, module: nn.Module, tokens: Tensors) -> Tensors:
        output = module(tokens["input_ids"])  # unmasked: the model was trained to read the padding too
        return {"pooled": output.pooler_output} if encoder == "text_encoder" else {"states": output.last_hidden_state}

    def predict(self, denoiser: Any, noisy: Tensor, time: Tensor, text: Tensors, geometry: Tensor) -> Tensor:
        takes_guidance, references = denoiser.config.guidance_embeds, text.get("references")
        velocity = denoiser(
            hidden_states=patches.pack(noisy, references),
            timestep=time,
            guidance=torch.full_like(time, self.settings.guidance_scale) if takes_guidance else None,
            pooled_projections=text["pooled"],
            encoder_hidden_states=text["states"],
            img_ids=patches.positions(noisy, 3, references, self.spec.reference_frames),
            txt_ids=torch.zeros(text["states"].shape[1], 3, device=noisy.device),
            return_dict=False,
        )[0]
        return patches.unpack(velocity, like=noisy)

    def pipeline_arguments(self, text: Tensors, negative: Tensors, guidance: float) -> dict[str, Any]:
        return {"prompt_embeds": text["states"], "pooled_prompt_embeds": text["pooled"], "guidance_scale": guidance}


FAMILY = Flux
