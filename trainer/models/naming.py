"""From diffusers' name for a tensor to its place in the file that the model's authors released.

Single files and kohya's LoRAs both go by those original names. One direction serves for reading too: the reader knows
which tensors it wants, and looks each one up.
"""

import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

Config = dict[str, Any]


@dataclass(frozen=True)
class Place:
    key: str
    part: int = 0
    """Where the original stacks several layers in one tensor (query, key, value), this one's turn."""
    swapped: bool = False
    """The original has shift, then scale, where diffusers has scale, then shift."""
    transposed: bool = False
    convolution: bool = False
    """The original has a 1×1 convolution for this linear layer."""


Scheme = Callable[[str, Config], Place]


def originals(scheme: Scheme, names: Iterable[str], config: Config) -> dict[str, list[tuple[str, Place]]]:
    """For each original tensor, those of diffusers that make it up, in order."""
    groups: dict[str, list[tuple[str, Place]]] = {}
    for name in names:
        place = scheme(name, config)
        groups.setdefault(place.key, []).append((name, place))
    return {key: sorted(parts, key=lambda part: part[1].part) for key, parts in groups.items()}


def _rename(name: str, table: dict[str, str]) -> tuple[str, int]:
    """Apply each rule in turn to whole dotted words. `#n` in a replacement marks the nth part of a stack."""
    for pattern, replacement in table.items():
        name = re.sub(rf"(?<![^.]){pattern}(?![^.])", replacement, name, count=1)
    part = re.search(r"#(\d)", name)
    return (name.replace(part[0], ""), int(part[1])) if part else (name, 0)


def _stack(parts: str, original: str) -> dict[str, str]:
    return {part: f"{original}#{number}" for number, part in enumerate(parts.split())}


def unchanged(name: str, config: Config) -> Place:
    return Place(name)


def clip(name: str, config: Config) -> Place:
    return Place(name if name.startswith(("text_model.", "text_projection.")) else f"text_model.{name}")


OPEN_CLIP = {
    "embeddings.position_embedding.weight": "positional_embedding",
    "embeddings.token_embedding": "token_embedding",
    "final_layer_norm": "ln_final",
    "text_projection.weight": "text_projection",
    "encoder.layers": "transformer.resblocks",
    r"layer_norm(\d)": r"ln_\1",
    "fc1": "c_fc",
    "fc2": "c_proj",
    **_stack(r"q_proj.(\w+) k_proj.(\w+) v_proj.(\w+)", r"in_proj_\1"),
    "self_attn": "attn",
}


def open_clip(name: str, config: Config) -> Place:
    key, part = _rename(name.removeprefix("text_model."), OPEN_CLIP)
    return Place(key, part, transposed=key == "text_projection")


UNET_ENDS = {
    "time_embedding.linear_1": "time_embed.0",
    "time_embedding.linear_2": "time_embed.2",
    "add_embedding.linear_1": "label_emb.0.0",
    "add_embedding.linear_2": "label_emb.0.2",
    "conv_in": "input_blocks.0.0",
    "conv_norm_out": "out.0",
    "conv_out": "out.2",
}
UNET_RESNET = {
    "norm1": "in_layers.0",
    "conv1": "in_layers.2",
    "time_emb_proj": "emb_layers.1",
    "norm2": "out_layers.0",
    "conv2": "out_layers.3",
    "conv_shortcut": "skip_connection",
}


def unet(name: str, config: Config) -> Place:
    """The original numbers all stages of the way down, and of the way up, in one row."""
    match = re.fullmatch(r"(down|mid|up)_block(?:s\.(\d+))?\.(\w+)\.(\d+)\.(.+)", name)
    if match is None:
        return Place(_rename(name, UNET_ENDS)[0])
    side, block, kind, number, rest = match[1], int(match[2] or 0), match[3], int(match[4]), match[5]
    if kind == "resnets":
        rest = _rename(rest, UNET_RESNET)[0]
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


VAE = {
    r"(down|up)_blocks.(\d+).resnets": r"\1.\2.block",
    r"(down|up)_blocks.(\d+).\w+samplers.0": r"\1.\2.\1sample",
    "mid_block.resnets.0": "mid.block_1",
    "mid_block.resnets.1": "mid.block_2",
    "mid_block.attentions.0": "mid.attn_1",
    "group_norm": "norm",
    "(to_q|query)": "q",
    "(to_k|key)": "k",
    "(to_v|value)": "v",
    "(to_out.0|proj_attn)": "proj_out",
    "conv_shortcut": "nin_shortcut",
    "conv_norm_out": "norm_out",
}


def vae(name: str, config: Config) -> Place:
    # The original counts the decoder's levels from the picture inwards.
    last = len(config["block_out_channels"]) - 1
    key = re.sub(r"(?<=\.up\.)\d+", lambda level: str(last - int(level[0])), _rename(name, VAE)[0])
    return Place(key, convolution=bool(re.search(r"attn_1\.(q|k|v|proj_out)\.weight", key)))


FLUX_ENDS = {
    "x_embedder": "img_in",
    "context_embedder": "txt_in",
    r"\w+_embed.timestep_embedder": "time_in",
    r"\w+_embed.guidance_embedder": "guidance_in",
    r"\w+_embed.text_embedder": "vector_in",
    "linear_1": "in_layer",
    "linear_2": "out_layer",
    r"(\w+_stream_modulation\w*).linear": r"\1.lin",
    "norm_out.linear": "final_layer.adaLN_modulation.1",
    "proj_out": "final_layer.linear",
}
FLUX_DOUBLE = {
    "transformer_blocks": "double_blocks",
    "norm1.linear": "img_mod.lin",
    "norm1_context.linear": "txt_mod.lin",
    **_stack("attn.to_q attn.to_k attn.to_v", "img_attn.qkv"),
    **_stack("attn.add_q_proj attn.add_k_proj attn.add_v_proj", "txt_attn.qkv"),
    "attn.norm_q.weight": "img_attn.norm.query_norm.scale",
    "attn.norm_k.weight": "img_attn.norm.key_norm.scale",
    "attn.norm_added_q.weight": "txt_attn.norm.query_norm.scale",
    "attn.norm_added_k.weight": "txt_attn.norm.key_norm.scale",
    "attn.to_out.0": "img_attn.proj",
    "attn.to_add_out": "txt_attn.proj",
    "ff": "img_mlp",
    "ff_context": "txt_mlp",
    "(net.0.proj|linear_in)": "0",
    "(net.2|linear_out)": "2",
}
FLUX_SINGLE = {
    "single_transformer_blocks": "single_blocks",
    "norm.linear": "modulation.lin",
    **_stack("attn.to_q attn.to_k attn.to_v proj_mlp", "linear1"),
    "attn.to_qkv_mlp_proj": "linear1",
    "attn.norm_q.weight": "norm.query_norm.scale",
    "attn.norm_k.weight": "norm.key_norm.scale",
    "(proj_out|attn.to_out)": "linear2",
}


def flux(name: str, config: Config) -> Place:
    """FLUX.1 and FLUX.2."""
    tables = {"transformer_blocks": FLUX_DOUBLE, "single_transformer_blocks": FLUX_SINGLE}
    key, part = _rename(name, tables.get(name.partition(".")[0], FLUX_ENDS))
    return Place(key, part, swapped=name.startswith("norm_out."))


SD3 = {
    "pos_embed.pos_embed": "pos_embed",
    "pos_embed.proj": "x_embedder.proj",
    "time_text_embed.timestep_embedder": "t_embedder",
    "time_text_embed.text_embedder": "y_embedder",
    "linear_1": "mlp.0",
    "linear_2": "mlp.2",
    "norm_out.linear": "final_layer.adaLN_modulation.1",
    "proj_out": "final_layer.linear",
    "transformer_blocks": "joint_blocks",
    "norm1.linear": "x_block.adaLN_modulation.1",
    "norm1_context.linear": "context_block.adaLN_modulation.1",
    **_stack("(attn2?).to_q (attn2?).to_k (attn2?).to_v", r"x_block.\1.qkv"),
    **_stack("attn.add_q_proj attn.add_k_proj attn.add_v_proj", "context_block.attn.qkv"),
    "(attn2?).norm_([qk])": r"x_block.\1.ln_\2",
    "attn.norm_added_([qk])": r"context_block.attn.ln_\1",
    "(attn2?).to_out.0": r"x_block.\1.proj",
    "attn.to_add_out": "context_block.attn.proj",
    "ff": "x_block.mlp",
    "ff_context": "context_block.mlp",
    "net.0.proj": "fc1",
    "net.2": "fc2",
}


def sd3(name: str, config: Config) -> Place:
    key, part = _rename(name, SD3)
    final_norms = ("norm_out.", f"transformer_blocks.{config['num_layers'] - 1}.norm1_context.")
    return Place(key, part, swapped=name.startswith(final_norms))


DENOISERS: dict[str, Scheme] = {"sd": unet, "sdxl": unet, "sd3": sd3, "flux": flux, "flux2": flux}
