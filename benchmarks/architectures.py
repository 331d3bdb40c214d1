"""Full-size pipelines with random weights: the real models' time and memory, with nothing to download.

python -m benchmarks.architectures flux /scratch/flux --device cuda
"""

import argparse
import copy
import functools
import json
import os
import re
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import diffusers
import torch
import transformers
from torch import Tensor, nn

from trainer.base.seeds import derive_seed
from trainer.families import miniature
from trainer.models.headers import TensorFile

SHARD_BYTES = 4 << 30
PIECE_BYTES = 16 << 20
"""Few enough that the host reuses its buffers, since fresh pages cost more than the copy."""
IN_A_LAYER = re.compile(r"\.\d+\.")
PICTURE_MARKS = ("image_token_id", "vision_start_token_id", "vision_end_token_id")
"""They must be those of the tokenizer, which is the miniature's."""
STORED_AS = {torch.float32: "F32", torch.bfloat16: "BF16", torch.int64: "I64"}


FAMILY = {kind: name for name, module in miniature.modules().items() for kind in module.PUBLISHED}
ARCHITECTURES = {kind: miniature.modules()[name].PUBLISHED[kind] for kind, name in FAMILY.items()}


@functools.cache
def _miniature(kind: str) -> Any:
    """It supplies the classes, the scheduler and the tokenizers."""
    module = miniature.modules()[FAMILY[kind]]
    return module.miniature(module.KINDS[0])


def empty(kind: str, component: str, *, shrink: bool = False, **changes: Any) -> nn.Module:
    """One network of a pipeline, on the meta device."""
    small = getattr(_miniature(kind), component)
    with torch.device("meta"):
        if isinstance(small, diffusers.ModelMixin):
            return type(small).from_config(dict(small.config if shrink else ARCHITECTURES[kind][component]) | changes)
        marks = {name: getattr(small.config, name) for name in PICTURE_MARKS if hasattr(small.config, name)}
        return type(small)(
            copy.deepcopy(small.config) if shrink else small.config_class(**ARCHITECTURES[kind][component], **marks)
        )


def write(
    kind: str,
    folder: Path | str,
    device: torch.device | str,
    *,
    shrink: bool = False,
    sparse_encoders: bool = False,
    **denoiser: Any,
) -> Path:
    """Write a diffusers folder, drawing its weights on `device` one tensor at a time. `shrink` makes it a toy.

    On the meta device the files are sparse: their headers are true, which is all that `plan` reads. With
    `sparse_encoders` the matrices in the text encoders' layers are holes: zeros that take no room until they are read.
    `denoiser` amends that network's config.
    """
    folder = Path(folder)
    dtype = torch.float32 if kind == "sd15" else torch.bfloat16
    networks = {
        component: empty(kind, component, shrink=shrink, **({} if index else denoiser)).to(dtype)
        for index, component in enumerate(ARCHITECTURES[kind])
    }
    shards: dict[Path, dict[str, Tensor]] = {}
    for component, network in networks.items():
        shards |= _lay_out(network, folder / component)

    def write_shard(file: Path) -> None:
        _write_shard(file, shards[file], device, sparse=sparse_encoders and "text_encoder" in file.parent.name)

    with ThreadPoolExecutor(max_workers=16) as pool:  # one writer cannot keep a fast disk busy
        list(pool.map(write_shard, shards))

    for name, component in copy.deepcopy(_miniature(kind).components).items():
        if getattr(component, "model_max_length", None) == miniature.TOKENS:
            component.model_max_length = 512
        if hasattr(component, "save_pretrained") and name not in networks:
            component.save_pretrained(folder / name)
    _miniature(kind).save_config(folder)
    return folder


def _lay_out(network: Any, folder: Path) -> dict[Path, dict[str, Tensor]]:
    """Write a network's config and index, and say which of its (still empty) tensors go into which file."""
    if isinstance(network, diffusers.ModelMixin):
        stem = "diffusion_pytorch_model"
        network.save_config(folder)
    else:
        stem = "model"
        network.config.update({"architectures": [type(network).__name__], "dtype": network.dtype})
        network.config.save_pretrained(folder)

    untied = dict(network.named_parameters()) | dict(network.named_buffers())
    tensors = {name: tensor for name, tensor in network.state_dict().items() if name in untied}
    if isinstance(network, transformers.CLIPTextModel):  # the published files keep a level that the class has lost
        tensors = {"text_model." + name.removeprefix("text_model."): tensor for name, tensor in tensors.items()}

    size = sum(tensor.nbytes for tensor in tensors.values())
    if size <= SHARD_BYTES:
        return {folder / f"{stem}.safetensors": tensors}
    parts: dict[int, dict[str, Tensor]] = {}
    start = 0
    for name, tensor in tensors.items():
        parts.setdefault(start // SHARD_BYTES, {})[name] = tensor
        start += tensor.nbytes
    shards = {
        folder / f"{stem}-{number:05}-of-{len(parts):05}.safetensors": part
        for number, part in enumerate(parts.values(), start=1)
    }
    weight_map = {name: file.name for file, shard in shards.items() for name in shard}
    index = {"metadata": {"total_size": size}, "weight_map": weight_map}
    (folder / f"{stem}.safetensors.index.json").write_text(json.dumps(index, indent=2))
    return shards


def _write_shard(file: Path, tensors: dict[str, Tensor], device: torch.device | str, *, sparse: bool) -> None:
    shapes = {name: (STORED_AS[tensor.dtype], tuple(tensor.shape)) for name, tensor in tensors.items()}
    shard = TensorFile(file, shapes)
    os.truncate(file, file.stat().st_size + sum(tensor.nbytes for tensor in tensors.values()))
    if device == "meta":
        return
    generator = torch.Generator(device).manual_seed(derive_seed(0, file.parent.name, file.name))
    for name, like in tensors.items():
        if sparse and like.ndim > 1 and IN_A_LAYER.search(name):
            continue
        # Small matrices, norms at 1 and biases at 0 keep even the deepest of these models finite.
        tensor = torch.empty_like(like, device=device)
        if tensor.ndim > 1:
            tensor.normal_(std=0.5 * tensor[0].numel() ** -0.5, generator=generator)
        else:
            tensor.fill_(int(name.endswith(("weight", "running_var"))))
        pieces = tensor.flatten().view(torch.uint8).split(PIECE_BYTES)
        shard.write(name, (piece.cpu().numpy().data for piece in pieces))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("kind", choices=ARCHITECTURES)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--shrink", action="store_true", help="write a toy of the same shape, to rehearse on a CPU")
    parser.add_argument("--sparse_encoders", action="store_true", help="leave the text encoders' layers as holes")
    write(**vars(parser.parse_args()))
