"""What the families with a UNet have in common."""

import re
from typing import Any

from ..base.errors import BadInput
from .naming import Config, Place, rename
from .spec import Configs, Shapes, Spec

# Values that a block saves for the backward pass, for each value of its input. Fitted to benchmarks/results.json.
SAVED_BY_RESNET = 7.5
SAVED_BY_ATTENTION = 28.0
SAVED_WHEN_FROZEN = 0.85
"""Its share of those: a frozen layer has no use for its input."""
OPERATIONS_PER_VALUE = 1950
"""In a forward pass, as counted for SD 1.5 and SDXL at their own sizes."""

ENDS = {
    "time_embedding.linear_1": "time_embed.0",
    "time_embedding.linear_2": "time_embed.2",
    "add_embedding.linear_1": "label_emb.0.0",
    "add_embedding.linear_2": "label_emb.0.2",
    "conv_in": "input_blocks.0.0",
    "conv_norm_out": "out.0",
    "conv_out": "out.2",
}
RESNET = {
    "norm1": "in_layers.0",
    "conv1": "in_layers.2",
    "time_emb_proj": "emb_layers.1",
    "norm2": "out_layers.0",
    "conv2": "out_layers.3",
    "conv_shortcut": "skip_connection",
}


class UNetSpec(Spec):
    denoiser = "unet"
    denoiser_class = "UNet2DConditionModel"
    objective = "diffusion"

    def check(self, model: Configs, label: str) -> None:
        unet, scheduler = model.config("unet"), model.config("scheduler")
        if unet.get("time_cond_proj_dim"):
            raise BadInput(f"{label} is a latent consistency model. Train the model that it was distilled from.")
        if unet.get("class_embed_type") or unet.get("num_class_embeds"):
            raise BadInput(f"The UNet of {label} is conditioned on more than text. Use a text-to-image model.")
        if str(scheduler.get("_class_name")).startswith("EDM") or model.config("vae").get("latents_mean"):
            raise BadInput(f"{label} is an EDM model, such as Playground 2.5 or CosXL. Use a standard model.")
        if (prediction := scheduler.get("prediction_type", "epsilon")) not in ("epsilon", "v_prediction"):
            raise BadInput(f"{label} predicts the {prediction}. Only epsilon and v_prediction can be trained.")

    def activations(self, model: Configs, pixels: int, text_tokens: int, *, frozen: bool) -> tuple[float, float]:
        config = model.config("unet")
        channels = config["block_out_channels"]
        activations = inputs = 0.0
        for level, kind in enumerate(config["down_block_types"]):
            size = pixels / (model.vae_scale * 2**level) ** 2 * channels[level]
            is_lowest = level == len(channels) - 1
            layers = 2 * _at(config.get("layers_per_block", 2), level) + 1  # down and up
            resnets, attentions = layers + 2 * is_lowest, layers * ("Attn" in kind) + is_lowest
            depth = _at(config.get("transformer_layers_per_block", 1), level)
            activations += size * (resnets * SAVED_BY_RESNET + attentions * depth * SAVED_BY_ATTENTION)
            inputs += size * (2 * resnets + attentions * depth)
        return activations * (SAVED_WHEN_FROZEN if frozen else 1), inputs

    def operations_per_value(self, model: Configs, pixels: int, text_tokens: int, blocks: int) -> float:
        return OPERATIONS_PER_VALUE

    def original_place(self, name: str, config: Config) -> Place:
        """The original numbers all stages of the way down, and of the way up, in one row."""
        match = re.fullmatch(r"(down|mid|up)_block(?:s\.(\d+))?\.(\w+)\.(\d+)\.(.+)", name)
        if match is None:
            return Place(rename(name, ENDS)[0])
        side, block, kind, number, rest = match[1], int(match[2] or 0), match[3], int(match[4]), match[5]
        if kind == "resnets":
            rest = rename(rest, RESNET)[0]
        layers = config.get("layers_per_block", 2)
        first, slot = block * (layers + 1), int(kind == "attentions")
        if side == "mid":
            return Place(f"middle_block.{2 * number + slot}.{rest}")
        if kind == "downsamplers":
            return Place(f"input_blocks.{first + layers + 1}.0.{rest.replace('conv', 'op')}")
        if kind == "upsamplers":
            return Place(f"output_blocks.{first + layers}.{1 + ('Attn' in config['up_block_types'][block])}.{rest}")
        stage = f"input_blocks.{first + number + 1}" if side == "down" else f"output_blocks.{first + number}"
        return Place(f"{stage}.{slot}.{rest}")

    def takes_extra_channels(self, denoiser: Shapes) -> bool:
        return denoiser.get("input_blocks.0.0.weight", (0, 4))[1] != 4


def context_width(denoiser: Shapes) -> int:
    """Of the text that a single file's UNet attends to."""
    return denoiser.get("middle_block.1.transformer_blocks.0.attn2.to_k.weight", (0,))[-1]


def _at(setting: Any, level: int) -> int:
    return setting[level] if isinstance(setting, list) else setting
