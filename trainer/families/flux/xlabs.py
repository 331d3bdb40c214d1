"""XLabs' LoRAs for FLUX.1, which are kept in attention processors: 1 is the picture's stream, and 2 the text's."""

from ..naming import Config, Place, rename, stack

DOUBLE = {
    "transformer_blocks": "double_blocks",
    **stack("attn.to_q attn.to_k attn.to_v", "qkv_lora1"),
    **stack("attn.add_q_proj attn.add_k_proj attn.add_v_proj", "qkv_lora2"),
    "attn.to_out.0": "proj_lora1",
    "attn.to_add_out": "proj_lora2",
}
SINGLE = {
    "single_transformer_blocks": "single_blocks",
    **stack("attn.to_q attn.to_k attn.to_v", "qkv"),
    "proj_out": "proj",
}


def place(name: str, config: Config) -> Place:
    table = {"transformer_blocks": DOUBLE, "single_transformer_blocks": SINGLE}.get(name.partition(".")[0], {})
    return Place(*rename(name, table))
