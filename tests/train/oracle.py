"""DreamBooth as a textbook would write it: stock models, peft, torch's optimizer, no packing and no sharding."""

import inspect
import threading

import diffusers
import peft
import torch

from tests.families.kinds import least_references, spec_for
from tests.families.modular import stock_pipeline
from trainer.data import Dataset, prompts
from trainer.engine.units import logical_name
from trainer.engine.world import World
from trainer.families.model import family_for
from trainer.train.batches import Batches
from trainer.train.model import TrainingModel
from trainer.train.runtime import Runtime
from trainer.train.text import Prompts


def batches_of(job):
    runtime, family = Runtime(World.join(), 1, threading.Event()), family_for(job.model, job.settings)
    dataset = Dataset(job.subjects, job.settings, job.model.multiple)
    batches = Batches(job, family, runtime, dataset, Prompts(job, family, runtime, prompts(job.subjects, job.settings)))
    batches.encode(step * job.global_batch_size for step in range(job.settings.max_train_steps))
    return batches


def stock_model(job, pipeline):
    """Our loss around the networks of a stock pipeline."""
    networks = TrainingModel(job, family_for(job.model, job.settings))
    networks.denoiser = getattr(pipeline, job.model.denoiser)
    networks.encoders = {name: getattr(pipeline, name) for name in networks.encoders}
    return networks


def textbook_run(job, make_optimizer):
    """The weights after a full fine-tune of the denoiser and the text encoders, with the loss at each step."""
    settings, batches = job.settings, batches_of(job)
    networks = stock_model(job, stock_pipeline(job.model.path))
    modules = {job.model.denoiser: networks.denoiser, **networks.encoders}
    groups = [{"params": list(network.parameters()), "lr": settings.text_encoder_lr} for network in modules.values()]
    groups[0]["lr"] = settings.learning_rate
    optimizer = make_optimizer(groups)
    schedule = diffusers.optimization.get_scheduler(
        settings.lr_scheduler,
        optimizer,
        num_warmup_steps=settings.lr_warmup_steps,
        num_training_steps=settings.max_train_steps,
    )
    losses = []
    for step in range(settings.max_train_steps):
        (batch,) = batches.at(step * job.global_batch_size)
        loss = networks.losses(batch.tensors)[0]
        loss.backward()
        torch.nn.utils.clip_grad_norm_([p for group in groups for p in group["params"]], settings.max_grad_norm)
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    weights = {f"{name}.{key}": p.detach() for name, net in modules.items() for key, p in net.named_parameters()}
    return weights, losses


def with_weights(job, trained):
    """The stock base pipeline, with peft's adapters if the job has any, holding the trained weights."""
    pipeline, settings = stock_pipeline(job.model.path), job.settings
    for component in (job.model.denoiser, *job.trained_text_encoders):
        network = getattr(pipeline, component)
        if settings.method == "lora":
            endings = settings.adapted_layers(is_denoiser=component == job.model.denoiser)
            layers = [  # in full, since FLUX.2's `attn.to_out` is a layer in some blocks and a list in others
                path
                for path, module in network.named_modules()
                if f".{path}".endswith(tuple(f".{ending}" for ending in endings)) and hasattr(module, "weight")
            ]
            config = peft.LoraConfig(r=settings.rank, lora_alpha=settings.lora_alpha, target_modules=layers)
            peft.inject_adapter_in_model(config, network)
        for name, parameter in network.named_parameters():
            if settings.method == "full" or "lora_" in name:
                parameter.data = trained[logical_name(component, name)]
    return pipeline


def draw(pipeline, prompt="a photo of sks toy", seed=0, text_tokens=64, **options):
    pipeline.set_progress_bar_config(disable=True)
    if "max_sequence_length" in inspect.signature(pipeline.__call__).parameters:
        options["max_sequence_length"] = text_tokens
    options = spec_for(pipeline).size_arguments(32, 32) | {"num_inference_steps": 2, "output_type": "pt"} | options
    options = least_references(spec_for(pipeline)) | options
    return pipeline(prompt=prompt, generator=torch.Generator().manual_seed(seed), **options).images[0]
