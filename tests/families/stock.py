"""The stock pipelines as the oracle: load one, watch what it tells its denoiser, and read its latents."""

import inspect
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from diffusers import DiffusionPipeline

from trainer.config import Settings
from trainer.families import Family, family_for
from trainer.models import open_model
from trainer.models.catalog import tokenizer_of

HEIGHT, WIDTH = 32, 48  # not square, so that a swap of the two shows
PROMPTS = ["a photo of sks dog!", "the same dog, " + "very " * 30 + "far away"]  # the second is cut off


def family_of(folder, **chosen) -> Family:
    settings = Settings(
        pretrained_model_name_or_path=str(folder),
        instance_data_dir="photos",
        instance_prompt=PROMPTS[0],
        output_dir="output",
        **{"mixed_precision": "no"} | chosen,
    )
    model = open_model(settings, folder)
    return family_for(model, settings.with_defaults(**model.defaults(settings.method)))


@contextmanager
def calls_to(module):
    """Each call's arguments by name, defaults included, with its `output`."""
    calls = []

    def record(module, args, kwargs, output):
        arguments = inspect.signature(module.forward).bind(*args, **kwargs)
        arguments.apply_defaults()
        calls.append({**arguments.arguments, "output": output[0]})

    with module.register_forward_hook(record, with_kwargs=True):
        yield calls


@dataclass
class Stock:
    family: Family
    pipeline: Any

    @classmethod
    def load(cls, folder, **chosen):
        family = family_of(folder, **chosen)
        pipeline = DiffusionPipeline.from_pretrained(folder, dtype=family.dtype)
        pipeline.set_progress_bar_config(disable=True)
        return cls(family, pipeline)

    @property
    def denoiser(self):
        return getattr(self.pipeline, self.family.model.denoiser)

    @torch.no_grad()
    def run(self, **arguments):
        if "max_sequence_length" in inspect.signature(self.pipeline.__call__).parameters:
            arguments["max_sequence_length"] = self.family.settings.max_sequence_length
        usual = {"height": HEIGHT, "width": WIDTH, "num_inference_steps": 3, "output_type": "pt"}
        return self.pipeline(generator=torch.Generator().manual_seed(0), **usual | arguments).images

    @torch.no_grad()
    def encode(self, prompts):
        """The conditioning as the family makes it, from the pipeline's own tokenizers and encoders."""
        text = {}
        for encoder in self.family.model.text_encoders:
            tokens = self.family.tokenize(encoder, getattr(self.pipeline, tokenizer_of(encoder)), prompts)
            share = self.family.encode_text(encoder, getattr(self.pipeline, encoder), tokens)
            assert not share.keys() & text.keys()
            text |= share
        return text

    def packed(self, latents):
        """Latents (B, C, H, W) in the form that the pipeline carries them in."""
        match self.family.model.family:
            case "flux":
                return self.pipeline._pack_latents(latents, *latents.shape)
            case "flux2":
                return self.pipeline._pack_latents(self.pipeline._patchify_latents(latents))
        return latents

    def unpacked(self, carried):
        """The inverse of `packed`, found by packing each element's index."""
        scale = self.pipeline.vae_scale_factor
        shape = (len(carried), self.pipeline.vae.config.latent_channels, HEIGHT // scale, WIDTH // scale)
        origins = self.packed(torch.arange(carried.numel()).view(shape))
        return carried.flatten()[origins.flatten().argsort()].view(shape)
