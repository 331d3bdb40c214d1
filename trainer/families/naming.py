"""From diffusers' name for a tensor to its place in the file that the model's authors released.

Single files and kohya's LoRAs both go by those original names. One direction serves for reading too: the reader knows
which tensors it wants, and looks each one up.
"""

import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from typing import Any, Self

Config = dict[str, Any]

DENOISER = "model.diffusion_model."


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
    flat: bool = False
    """The original has this table as one row."""


Scheme = Callable[[str, Config], Place]


@dataclass(frozen=True)
class Section:
    """Where one component lies in a single file."""

    prefixes: tuple[str, ...]
    """The first is the one that we write."""
    scheme: Scheme
    exported: bool = True

    @classmethod
    def bare(cls, scheme: Scheme) -> Self:
        """A denoiser that is released in a file of its own."""
        return cls(("", DENOISER), scheme)

    def unexported(self) -> Self:
        return replace(self, exported=False)


def originals(scheme: Scheme, names: Iterable[str], config: Config) -> dict[str, list[tuple[str, Place]]]:
    """For each original tensor, those of diffusers that make it up, in order."""
    groups: dict[str, list[tuple[str, Place]]] = {}
    for name in names:
        place = scheme(name, config)
        groups.setdefault(place.key, []).append((name, place))
    return {key: sorted(parts, key=lambda part: part[1].part) for key, parts in groups.items()}


def rename(name: str, table: dict[str, str]) -> tuple[str, int]:
    """Apply each rule in turn to whole dotted words. `#n` in a replacement marks the nth part of a stack."""
    for pattern, replacement in table.items():
        name = re.sub(rf"(?<![^.]){pattern}(?![^.])", replacement, name, count=1)
    part = re.search(r"#(\d)", name)
    return (name.replace(part[0], ""), int(part[1])) if part else (name, 0)


def stack(parts: str, original: str) -> dict[str, str]:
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
    **stack(r"q_proj.(\w+) k_proj.(\w+) v_proj.(\w+)", r"in_proj_\1"),
    "self_attn": "attn",
}


def open_clip(name: str, config: Config) -> Place:
    key, part = rename(name.removeprefix("text_model."), OPEN_CLIP)
    return Place(key, part, transposed=key == "text_projection")


VAE_NAMES = {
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
    key = re.sub(r"(?<=\.up\.)\d+", lambda level: str(last - int(level[0])), rename(name, VAE_NAMES)[0])
    return Place(key, convolution=bool(re.search(r"attn_1\.(q|k|v|proj_out)\.weight", key)))


VAE_ATTENTION = (
    ("q", "to_q", "query"),
    ("k", "to_k", "key"),
    ("v", "to_v", "value"),
    ("proj_out", "to_out.0", "proj_attn"),
)


def spellings(key: str) -> list[str]:
    """What converters have made of a name.

    Early files have no `text_model.` level, ComfyUI saves a norm's `scale` as `weight`, and a VAE's attention layers
    go by any of the three sets of names that they have had.
    """
    if match := re.fullmatch(r"(.*coder\.mid(?:\.attn_1|_block\.attentions\.0))\.(.+)\.(weight|bias)", key):
        layers = next((names for names in VAE_ATTENTION if match[2] in names), (match[2],))
        return [f"{match[1]}.{layer}.{match[3]}" for layer in layers]
    return [key, key.replace(".text_model.", "."), key.replace("_norm.scale", "_norm.weight")]


VAE = Section(("first_stage_model.", "vae."), vae)
T5 = Section(("text_encoders.t5xxl.transformer.",), unchanged, exported=False)
CLIP_L = Section(("text_encoders.clip_l.transformer.",), clip)
