"""What the families with a UNet have in common."""

import re
from typing import Any

from ..base.errors import BadInput
from .naming import Config, Place, rename
from .spec import OF_THE_TEXT, Configs, Shapes, Spec

# Values that a block saves for the backward pass, for each value of its input. Fitted to benchmarks/results.json.
SAVED_BY_RESNET = 7.5
SAVED_BY_ATTENTION = 28.0
SAVED_WHEN_FROZEN = 0.85
"""Its share of those: a frozen layer has no use for its input."""
CLIP_TOKENS = 77
OPERATIONS_PER_VALUE = 1700, 250
"""Of the layers and of attention in a forward pass, as counted for SD 1.5 and SDXL at their own sizes."""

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
        activations = inputs = 0.0
        for level, channels in enumerate(config["block_out_channels"]):
            size = pixels / (model.vae_scale * 2**level) ** 2 * channels
            resnets, blocks = _on_level(config, level)
            activations += size * (resnets * SAVED_BY_RESNET + blocks * SAVED_BY_ATTENTION)
            inputs += size * (2 * resnets + blocks)
        return activations * (SAVED_WHEN_FROZEN if frozen else 1), inputs

    def tokens_into(self, model: Configs, layer: str, pixels: int, text_tokens: int) -> float:
        lowest, level = len(model.config("unet")["block_out_channels"]) - 1, 0
        if place := re.search(r"(down|mid|up)_block(?:s\.(\d+))?", layer):
            number = int(place[2] or 0)
            level = number if place[1] == "down" else lowest - number - ("upsamplers" in layer)
        is_text = re.search(OF_THE_TEXT, layer)
        return super().tokens_into(model, layer, pixels // 4**level, CLIP_TOKENS if is_text else 0)

    def operations_per_value(self, model: Configs, pixels: int, text_tokens: int, blocks: int) -> tuple[float, float]:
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


def _on_level(config: Config, level: int) -> tuple[int, int]:
    """Its resnets and transformer blocks: on the way down, in the middle and on the way up."""
    lowest, layers = len(config["block_out_channels"]) - 1, _at(config.get("layers_per_block", 2), level)
    down = _at(config.get("transformer_layers_per_block", 1), level)
    up = _at(reverse, lowest - level) if (reverse := config.get("reverse_transformer_layers_per_block")) else down
    resnets, blocks = 2 * layers + 1, 0
    if "Attn" in config["down_block_types"][level]:
        blocks += sum(_at(down, layer) for layer in range(layers))
    if "Attn" in config["up_block_types"][lowest - level]:
        blocks += sum(_at(up, layer) for layer in range(layers + 1))
    if level == lowest and (middle := config.get("mid_block_type", "UNetMidBlock2DCrossAttn")):
        return (resnets + 2, blocks + _at(down, 0)) if "Attn" in middle else (resnets + 1, blocks)
    return resnets, blocks


def _at(setting: Any, index: int) -> Any:
    return setting[index] if isinstance(setting, list) else setting
