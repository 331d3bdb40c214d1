"""Pictures from an export, made as its users will make them: by the stock pipeline, in one process."""

import inspect
from pathlib import Path

import torch
from PIL import Image

from ..models import Model
from ..models.loading import load_pipeline

ROOM_FOR_WEIGHTS = 0.8  # of the GPU's free memory


class StockSampler:
    def __init__(self, model: Model, lora_file: Path | None, max_sequence_length: int | None) -> None:
        dtype = torch.float32
        if gpu := torch.cuda.is_available():
            dtype = torch.bfloat16 if torch.cuda.is_bf16_supported(including_emulation=False) else torch.float16
        self._pipeline = pipeline = load_pipeline(model, dtype)
        pipeline.set_progress_bar_config(disable=True)
        if lora_file:
            pipeline.load_lora_weights(str(lora_file.parent), weight_name=lora_file.name)
        if gpu:
            networks = [each for each in pipeline.components.values() if isinstance(each, torch.nn.Module)]
            size = sum(parameter.nbytes for network in networks for parameter in network.parameters())
            if size < ROOM_FOR_WEIGHTS * torch.cuda.mem_get_info()[0]:
                pipeline.to("cuda")
            else:
                pipeline.enable_model_cpu_offload()
        takes_length = "max_sequence_length" in inspect.signature(pipeline.__call__).parameters
        self._options = {"max_sequence_length": max_sequence_length} if takes_length else {}

    def draw(self, prompt: str, seed: int, size: tuple[int, int], steps: int, guidance: float) -> Image.Image:
        return self._pipeline(
            prompt=prompt,
            width=size[0],
            height=size[1],
            num_inference_steps=steps,
            guidance_scale=guidance,
            generator=torch.Generator().manual_seed(seed),
            **self._options,
        ).images[0]
