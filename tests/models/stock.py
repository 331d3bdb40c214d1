"""Shorthands for these tests, and the stock libraries as their oracle."""

import inspect
import json

import peft
import torch
from safetensors.torch import load_file

from tests.families.kinds import least_references, spec_for
from tests.families.modular import stock_pipeline
from trainer.config import Settings
from trainer.models import open_model
from trainer.train import export

UNET = "unet/diffusion_pytorch_model.safetensors"
TRANSFORMER = "transformer/diffusion_pytorch_model.safetensors"
CLIP_LAYERS = ["q_proj", "k_proj", "v_proj", "out_proj"]


def settings_for(model, **changes):
    job = {"instance_data_dir": "photos", "instance_prompt": "sks", "output_dir": "output"}
    changes = {name: str(value) if name.endswith(("_path", "_pipeline")) else value for name, value in changes.items()}
    return Settings(pretrained_model_name_or_path=str(model), **job | changes)


def opened(model, tmp_path, weights=True, **changes):
    return open_model(settings_for(model, **changes), tmp_path / "cache", weights=weights)


def exported(base, trained, folder, triggers=(), **changes):
    model = opened(base, folder.parent, **changes)
    shapes = {name: tuple(tensor.shape) for name, tensor in trained.items()}
    return export.write(settings_for(base, **changes), model, shapes, trained.__getitem__, folder, triggers)


def edit_json(file, **changes):
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))


def pipeline(folder, **options):
    return stock_pipeline(folder, **options)


def state(pipe):
    networks = {name: module for name, module in pipe.components.items() if isinstance(module, torch.nn.Module)}
    return dict(torch.nn.ModuleDict(networks).state_dict())


def stored(model):
    """Every tensor of a model, as the safetensors library reads it."""
    return {
        f"{component}.{name}": tensor
        for component in model.spec.networks
        for file in model.weight_files(component)
        for name, tensor in load_file(file).items()
    }


def assert_same(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


def picture(pipe):
    pipe.set_progress_bar_config(disable=True)
    length = {"max_sequence_length": 16} if "max_sequence_length" in inspect.signature(pipe.__call__).parameters else {}
    generator = torch.Generator().manual_seed(0)
    options = spec_for(pipe).size_arguments(32, 32) | {"num_inference_steps": 2, "output_type": "latent"}
    return pipe(prompt="sks", generator=generator, **options, **length, **least_references(spec_for(pipe))).images


def add_lora(pipe, layers, rank=4, alpha=16):
    """Adapt components with peft, as training does, and return the random weights under the trainer's names."""
    generator, weights = torch.Generator().manual_seed(0), {}
    for component, endings in layers.items():
        module = getattr(pipe, component)
        if isinstance(endings, list) and "attn.to_out" in endings:  # for klein, diffusers names these in full
            singles = [f"single_transformer_blocks.{block}.attn.to_out" for block in range(24)]
            endings = [ending for ending in endings if ending != "attn.to_out"] + singles
        peft.inject_adapter_in_model(peft.LoraConfig(r=rank, lora_alpha=alpha, target_modules=endings), module)
        for name, parameter in module.named_parameters():
            if "lora_" in name:
                parameter.data.normal_(std=0.1, generator=generator)
                weights[f"{component}.{name.replace('.default', '')}"] = parameter.detach()
    return weights


def usual_layers(model):
    denoiser = {model.denoiser: model.defaults("lora")["lora_layers"].split(",")}
    return denoiser | dict.fromkeys(model.trainable_text_encoders, CLIP_LAYERS)


def deltas(weights, scale):
    """What a LoRA adds to each module's weight."""
    return {
        name.removesuffix(".lora_A.weight").replace(".text_model.", "."): (
            scale * weights[name.replace("lora_A", "lora_B")].flatten(1).float() @ down.flatten(1).float()
        )
        for name, down in weights.items()
        if "lora_A" in name and down.any()
    }
