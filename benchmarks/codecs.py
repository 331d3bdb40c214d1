"""What each codec for a frozen base does to pretrained transformers: their weights, outputs and a LoRA's gradient.

python -m benchmarks.codecs
"""

import copy
import re
import tempfile
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import partial
from pathlib import Path

import torch
import torch.nn.functional as F
from peft import LoraConfig, inject_adapter_in_model
from PIL import Image
from torch import Tensor, nn
from transformers import AutoImageProcessor, AutoModel, AutoTokenizer, T5EncoderModel

from trainer.commands.demo.pictures import draw_subject
from trainer.engine.packs import ALIGNMENT
from trainer.engine.quantised import CODECS, FP8, Codec

T5, DINO = "google-t5/t5-small", "facebook/dinov2-small"
BLOCK = re.compile(r"encoder\.(block|layer)\.\d+\.")
PROMPTS = [
    "a photo of sks dog in a bucket",
    "an oil painting of a red robot waving on a beach at sunset",
    "a close-up portrait of an old fisherman, soft window light, shallow depth of field",
    "a backpack on a wooden bench in the snow, with a mountain in the background",
    "a pencil sketch of a cat asleep on a pile of books",
]
SEEDS = range(3)

Inputs = Mapping[str, Tensor]
Rounding = Callable[[Tensor], Tensor]


def through(codec: Codec, weight: Tensor) -> Tensor:
    """As in a unit, where a matrix is padded to the alignment, and vectors are left alone."""
    if weight.ndim == 1:
        return weight
    flat = F.pad(weight.flatten(), (0, -weight.numel() % ALIGNMENT))
    return codec.decode(*codec.encode(flat))[: weight.numel()].view_as(weight)


ROUNDINGS: dict[str, Rounding] = {
    "bf16": lambda weight: weight,
    **{name: partial(through, codec) for name, codec in CODECS.items()},
    "unscaled fp8": lambda weight: weight.to(FP8),
}


def models() -> Iterator[tuple[str, nn.Module, Inputs]]:
    tokens = AutoTokenizer.from_pretrained(T5)(PROMPTS, padding=True, return_tensors="pt")
    yield "T5-small's encoder", T5EncoderModel.from_pretrained(T5).eval(), tokens
    with tempfile.TemporaryDirectory() as folder:
        pictures = [Image.open(file).convert("RGB") for file in sorted(draw_subject(Path(folder)).iterdir())]
    pixels = AutoImageProcessor.from_pretrained(DINO)(pictures, return_tensors="pt")
    yield "DINOv2-small", AutoModel.from_pretrained(DINO).eval(), pixels


def in_blocks(model: nn.Module) -> list[Tensor]:
    return [weight.detach() for name, weight in model.named_parameters() if BLOCK.match(name)]


def rounded(model: nn.Module, rounding: Rounding) -> nn.Module:
    """Still in fp32, so that only the storage differs."""
    model = copy.deepcopy(model)
    for weight in in_blocks(model):
        weight.copy_(rounding(weight.bfloat16()))
    return model


def output_and_gradient(model: nn.Module, inputs: Inputs, seed: int) -> tuple[Tensor, Tensor]:
    """Of a new LoRA on the blocks' linear layers, when the output is to match noise, as a denoiser's is."""
    torch.manual_seed(seed)
    layers = [name for name, module in model.named_modules() if BLOCK.match(name) and isinstance(module, nn.Linear)]
    config = LoraConfig(r=16, lora_alpha=16, init_lora_weights="gaussian", target_modules=layers)
    model = inject_adapter_in_model(config, copy.deepcopy(model))
    output = model(**inputs).last_hidden_state
    if "attention_mask" in inputs:
        output = output[inputs["attention_mask"].bool()]
    F.mse_loss(output, torch.randn_like(output)).backward()
    return output.detach(), torch.cat([weight.grad.flatten() for weight in model.parameters() if weight.requires_grad])


def measure(model: nn.Module, inputs: Inputs) -> tuple[Iterable[Tensor], ...]:
    outputs, gradients = zip(*(output_and_gradient(model, inputs, seed) for seed in SEEDS), strict=True)
    return [weight for weight in in_blocks(model) if weight.ndim > 1], outputs, gradients


def error(found: Tensor, exact: Tensor) -> float:
    return ((found - exact).double().norm() / exact.double().norm()).item()


def mean_error(found: Iterable[Tensor], exact: Iterable[Tensor]) -> str:
    errors = list(map(error, found, exact))
    return f"{sum(errors) / len(errors):.1%}"


def main() -> None:
    print("| Model | Blocks stored in | Matrices | Output | LoRA's gradient |\n|---|---|---|---|---|")
    for title, model, inputs in models():
        exact = measure(model, inputs)
        for name, rounding in ROUNDINGS.items():
            errors = map(mean_error, measure(rounded(model, rounding), inputs), exact)
            print(f"| {title} | {name} | {' | '.join(errors)} |", flush=True)


if __name__ == "__main__":
    main()
