"""How a family describes the scripts that train it in kohya's sd-scripts, so that their commands can be translated."""

from collections.abc import Mapping
from dataclasses import dataclass, field

BLOCK_LAYERS = "to_q,to_k,to_v,to_out.0,ff.net.0.proj,ff.net.2"
UNET_LAYERS = f"{BLOCK_LAYERS},proj_in,proj_out"
JOINT_LAYERS = (
    f"{BLOCK_LAYERS},add_q_proj,add_k_proj,add_v_proj,to_add_out,ff_context.net.0.proj,ff_context.net.2,"
    "norm1.linear,norm1_context.linear"
)


@dataclass(frozen=True)
class KohyaScripts:
    lora: str
    full: tuple[str, ...]
    network_module: str
    lora_layers: str
    """What that module adapts, in diffusers' names."""
    defaults: Mapping[str, str] = field(default_factory=dict)
    """Our settings that do what these scripts do where a command is silent."""
    with_text_encoder: tuple[str, ...] = ()
    """Those of `full` that train the text encoder unasked."""
    model_type: str = ""
    """The value of that flag which means this family."""
    takes_clip_skip: bool = False
    takes_timestep_sampling: bool = False
    negates_logit_mean: bool = False
    """They count noise levels from the other end."""
