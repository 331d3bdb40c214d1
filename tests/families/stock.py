"""The stock pipelines as the oracle: load one, watch what it tells its denoiser, and read its latents."""

import functools
import inspect
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any
from unittest import mock

import torch
from diffusers.image_processor import VaeImageProcessor

from tests.families.kinds import least_references
from tests.families.modular import stock_pipeline
from trainer.config import Settings
from trainer.families.model import Family, family_for
from trainer.models import open_model

HEIGHT, WIDTH = 32, 64  # not square, so that a swap of the two shows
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

    def __post_init__(self):
        self.references = least_references(self.family.spec).get("image", [])

    @classmethod
    def load(cls, folder, **chosen):
        family = family_of(folder, **chosen)
        pipeline = stock_pipeline(folder, dtype=family.dtype)
        pipeline.set_progress_bar_config(disable=True)
        return cls(family, pipeline)

    @property
    def denoiser(self):
        return getattr(self.pipeline, self.family.model.denoiser)

    @torch.no_grad()
    def run(self, height=HEIGHT, width=WIDTH, **arguments):
        if "max_sequence_length" in inspect.signature(self.pipeline.__call__).parameters:
            arguments["max_sequence_length"] = self.family.settings.max_sequence_length
        usual = self.family.spec.size_arguments(width, height) | {"num_inference_steps": 3, "output_type": "pt"}
        usual |= self.family.spec.reference_arguments(self.references) if self.references else {}
        return self.pipeline(generator=torch.Generator().manual_seed(0), **usual | arguments).images

    @torch.no_grad()
    def encode(self, prompts):
        """The conditioning as the family makes it, from the pipeline's own tokenizers and encoders."""
        rows = []
        for prompt in prompts:
            rows.append({})
            for encoder in self.family.model.text_encoders:
                tokens = self.tokens(encoder, prompt)
                share = self.family.encode_text(encoder, getattr(self.pipeline, encoder), tokens)
                assert not share.keys() & rows[-1].keys()
                rows[-1] |= {key: value[0] for key, value in share.items()}
        text = self.family.collate(rows)
        if self.references:
            pixels = self.pixels(list(map(self.family.fit_reference, self.references)))
            text["references"] = torch.stack([self.family.encode_pixels(self.pipeline.vae, pixels)[0]] * len(prompts))
        return text

    def tokens(self, encoder, prompt):
        tokenizer = getattr(self.pipeline, self.family.spec.tokenizer_of(encoder))
        return self.family.tokenize_edit(encoder, tokenizer, prompt, self.references)

    def answer(self, prompts, noisy, time, **arguments):
        """What the pipeline, unguided, hands its scheduler when it stands at these latents and this level of noise."""
        pipeline, scheduler = self.pipeline, self.pipeline.scheduler
        if self.family.spec.is_modular:
            return self._modular_answer(prompts, noisy, time, **arguments)
        set_timesteps, prepare_latents = scheduler.set_timesteps, pipeline.prepare_latents

        @functools.wraps(set_timesteps)
        def at_our_time(*args, **kwargs):
            set_timesteps(*args, **kwargs)
            scheduler.timesteps = time[None] * (1000 if self.family.spec.objective == "flow" else 1)

        def with_our_latents(*args, **kwargs):
            found = prepare_latents(*args, **kwargs)
            return (self.packed(noisy), *found[1:]) if isinstance(found, tuple) else self.packed(noisy)

        step = mock.Mock(side_effect=lambda output, time, latents, **_: (latents,))
        ours = {"set_timesteps": at_our_time, "step": step, "scale_model_input": lambda latents, time: latents}
        spec = self.family.spec
        arguments |= spec.guidance_arguments(self.family.settings.guidance_scale if spec.takes_guidance else 0)
        if "use_kv_cache" in inspect.signature(pipeline.__call__).parameters:
            arguments["use_kv_cache"] = False
        with mock.patch.dict(vars(scheduler), ours), mock.patch.dict(vars(pipeline), prepare_latents=with_our_latents):
            self.run(prompt=list(prompts), num_inference_steps=1, **arguments)
        return self.unpacked(step.call_args.args[0], noisy.shape)

    def _modular_answer(self, prompts, noisy, time, **arguments):
        """Its first step, on a schedule whose next level is the same: a flow map is told both."""
        scheduler = self.pipeline.scheduler

        def stay(sigmas, device):
            scheduler.timesteps = 1000 * time.repeat(2)

        step, latents = mock.Mock(side_effect=StopIteration), self.pipeline._patchify_latents(noisy)
        with mock.patch.dict(vars(scheduler), set_timesteps=stay, step=step), suppress(StopIteration):
            self.run(prompt=prompts, latents=latents, guidance_scale=1, **arguments)
        return self.unpacked(step.call_args.args[0], noisy.shape)

    def without_text_encoders(self):
        pipeline = self.pipeline
        absent = {name: None for name in pipeline.components if name.startswith(("text_encoder", "tokenizer"))}
        if self.family.spec.is_modular:
            blocks = pipeline.blocks
            blocks.sub_blocks.pop("text_encoder")
            rest = type(pipeline)(blocks)
            rest.update_components(**{name: getattr(pipeline, name) for name in rest.pretrained_component_names})
        else:
            rest = type(pipeline).from_pipe(pipeline, **absent)
        rest.set_progress_bar_config(disable=True)
        return Stock(self.family, rest)

    def pixels(self, pictures):
        """FLUX.3's own processor is for references only, and pads a miniature's."""
        plain = VaeImageProcessor(do_resize=False)
        return (plain if self.family.spec.is_modular else self.pipeline.image_processor).preprocess(pictures)

    def posterior(self, pixels):
        """A VAE that was made for films takes a picture as one frame."""
        vae = self.pipeline.vae
        if vae.config.get("in_channels") == 4:
            pixels = torch.cat([pixels, torch.ones_like(pixels[:, :1])], dim=1)  # opaque
        return vae.encode(pixels[:, :, None] if "temperal_downsample" in vae.config else pixels).latent_dist

    def packed(self, latents):
        """Latents (B, C, H, W) in the form that the pipeline carries them in."""
        if hasattr(self.pipeline, "_patchify_latents"):
            return self.pipeline._pack_latents(self.pipeline._patchify_latents(latents))
        if hasattr(self.pipeline, "_pack_latents"):
            return self.pipeline._pack_latents(latents, *latents.shape)
        return latents

    def unpacked(self, carried, shape):
        """The inverse of `packed`, found by packing each element's index."""
        origins = self.packed(torch.arange(carried.numel()).view(shape))
        return carried.flatten()[origins.flatten().argsort()].view(shape)
