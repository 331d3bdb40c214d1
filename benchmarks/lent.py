"""Steps on models whose files have no contents: each weight is drawn on the device at the moment that it is read.

A step's time does not depend on where its weights came from, and writing them would take longer than measuring it.
"""

import functools
import sys
from importlib.machinery import ModuleSpec
from importlib.util import module_from_spec
from pathlib import Path
from typing import Any

import accelerate
import diffusers
import peft
import torch
import transformers
from diffusers.pipelines.qwenimage import pipeline_qwenimage_edit_plus
from PIL import Image
from torch import Tensor, nn

from trainer.families.model import family_for
from trainer.job import Job
from trainer.models.loading import load_component
from trainer.models.weights import BaseWeights
from trainer.train.model import TrainingModel

from . import architectures, baselines, ours
from .cases import PROMPT
from .command import planned
from .one_of_many import pretend
from .peers import DEVICE, drawn


def write_model(kind: str, folder: Path, shrink: bool) -> None:
    architectures.write(kind, folder, "meta", shrink=shrink)


def steps(settings: dict[str, Any], ranks: int, profile: bool) -> dict[str, Any]:
    _lend()
    return ours.steps(settings, ranks, profile)


def script(path: Path, flags: list[str], settings: dict[str, Any], steps: int, cudnn: bool) -> dict[str, Any]:
    """It adapts the layers that we do with those settings."""
    _lend()
    flags += ["--lora_layers", ",".join(_adapted(planned(settings, 1)))]
    sys.modules.setdefault("deepspeed", None)  # or accelerate would take seconds to import it, for nothing
    sys.modules["datasets"] = datasets = module_from_spec(ModuleSpec("datasets", None))
    datasets.load_dataset = lambda folder, *_, **__: {"train": _Pairs(Path(folder))}
    transformers.PixtralProcessor.from_pretrained = transformers.AutoTokenizer.from_pretrained  # all that ours has
    torch.backends.cuda.enable_cudnn_sdp(cudnn)
    return baselines.script(path, flags, steps, to_the_end=False)


def loop(settings: dict[str, Any], recompute: bool, steps: int, cudnn: bool) -> dict[str, Any]:
    """The stock model with peft's adapters in bf16 and fused AdamW, on a batch that is on the device already."""
    _lend()
    job = planned(settings, 1)
    family, batches = ours.encoded(job, pretend(1))
    batch = {name: tensor.to(DEVICE) for name, tensor in batches.at(0)[0].tensors.items()}
    torch.backends.cuda.enable_cudnn_sdp(cudnn)
    torch.backends.cuda.matmul.allow_tf32 = True

    model = TrainingModel(job, family)
    model.denoiser = stock = load_component(job.model, job.model.denoiser, family.dtype, DEVICE).train()
    peft.inject_adapter_in_model(peft.LoraConfig(r=job.settings.rank, target_modules=_adapted(job)), stock)
    if recompute:
        stock.enable_gradient_checkpointing()
    trained = [parameter for parameter in stock.parameters() if parameter.requires_grad]
    optimizer = torch.optim.AdamW(trained, 1e-4, fused=True)

    def step() -> Tensor:
        model.losses(batch)[0].backward()
        norm = nn.utils.clip_grad_norm_(trained, 1.0)
        optimizer.step()
        optimizer.zero_grad()
        return norm

    return baselines.timed(step, steps)


def _adapted(job: Job) -> list[str]:
    layers = TrainingModel(job, family_for(job.model, job.settings)).denoiser.named_modules()
    return [path for path, layer in layers if isinstance(layer, peft.tuners.lora.Linear)]


class _Pairs:
    """As much of a `datasets` table as the scripts for edits read. Each photo is its own reference."""

    column_names = ("after", "before", "instruction")

    def __init__(self, folder: Path) -> None:
        photos = map(Image.open, sorted(folder.iterdir()))
        self._rows = [dict(zip(self.column_names, (photo, photo, PROMPT), strict=True)) for photo in photos]

    def __len__(self) -> int:
        return len(self._rows)

    def __getitem__(self, key: int | str) -> Any:
        return [row[key] for row in self._rows] if isinstance(key, str) else self._rows[key]


def _lend() -> None:
    BaseWeights.read = lambda weights, name, start, stop: drawn(name, weights.info(name).shape, stop - start)
    diffusers.ModelMixin.from_pretrained = classmethod(_network)
    transformers.PreTrainedModel.from_pretrained = classmethod(_text_encoder)
    if DEVICE == "cpu":  # a rehearsal, whose references this pipeline would scale up to a megapixel
        pipeline_qwenimage_edit_plus.VAE_IMAGE_SIZE = pipeline_qwenimage_edit_plus.CONDITION_IMAGE_SIZE = 64**2


def _parameter(name: str, shape: torch.Size, dtype: torch.dtype) -> nn.Parameter:
    return nn.Parameter(drawn(name, shape, shape.numel()).view(shape).to(dtype))


def _network(cls: Any, folder: Path, subfolder: str | None = None, **options: Any) -> Any:
    with accelerate.init_empty_weights():
        network = cls.from_config(cls.load_config(folder, subfolder=subfolder))
    dtype = options.get("torch_dtype") or torch.bfloat16
    for path, layer in network.named_modules():
        is_exact = set(path.split(".")) & set(network._keep_in_fp32_modules or ())
        for name, like in list(layer.named_parameters(recurse=False)):
            setattr(layer, name, _parameter(name, like.shape, torch.float32 if is_exact else dtype))
    network.to(DEVICE).eval()
    return (network, {"missing_keys": []}) if options.get("output_loading_info") else network


def _text_encoder(cls: Any, folder: Path, subfolder: str, **_: Any) -> nn.Module:
    """It takes no part in a step, so its layers all share their weights, and it fits beside any denoiser."""
    with accelerate.init_empty_weights():
        encoder = cls._from_config(cls.config_class.from_pretrained(folder, subfolder=subfolder))
    shared = functools.cache(_parameter)
    for layer in encoder.modules():
        for name, like in list(layer.named_parameters(recurse=False)):
            setattr(layer, name, shared(name, like.shape, torch.bfloat16))
    return encoder.to(DEVICE).eval()
