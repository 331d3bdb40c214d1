"""The networks that take part in a step, and the loss that they are trained on."""

from collections.abc import Iterable, Mapping
from functools import cached_property

import torch
from torch import Tensor, nn

from ..engine.graphs import Graphed
from ..families.model import Family, Tensors
from ..job import Job
from ..models.assistant import read_assistant
from ..models.loading import build_empty
from .assistant import add_assistant
from .lora import add_adapters

LOSSES = ("loss", "instance_loss", "prior_loss")


class TrainingModel:
    def __init__(self, job: Job, family: Family) -> None:
        """The networks have no weights until an engine takes them in."""
        self.family = family
        self.settings = job.settings
        self.denoiser = build_empty(job.model, job.model.denoiser)
        family.prepare(self.denoiser)
        self.encoders = {name: build_empty(job.model, name) for name in job.trained_text_encoders}
        self.components: dict[str, nn.Module] = {job.model.denoiser: self.denoiser, **self.encoders}
        for name, network in self.components.items():
            network.requires_grad_(job.settings.method == "full")
            if job.settings.method == "lora":
                layers = job.settings.adapted_layers(is_denoiser=network is self.denoiser)
                add_adapters(network, job.settings, layers + job.model.lora_modules(name))
        location = job.settings.assistant_lora_name_or_path
        adapters = read_assistant(location, job.model, job.cache_dir) if location else {}
        self.assistant = add_assistant(self.denoiser, adapters, family.dtype)
        self.set_training(True)
        # A UNet's small kernels would wait for Python. A transformer's do not, so recording them would only cost.
        is_recorded = job.layout.cuda_graph and job.model.denoiser == "unet"
        self._probe = Graphed(self._errors) if is_recorded else self._errors

    @cached_property
    def graphed_denoiser(self) -> Graphed:
        """For pictures. It must last as long as the step's graphs: freeing any frees the cuBLAS workspace of all."""
        return Graphed(self.denoiser.forward)

    def set_training(self, training: bool) -> None:
        for network in self.components.values():
            network.train(training)

    def condition(self, prompts: Mapping[str, Tensor]) -> Tensors:
        """The frozen encoders' cached features, those of the encoders that train, and an edit's references."""
        text = _under("text", prompts)
        for name, encoder in self.encoders.items():
            text |= self.family.encode_text(name, encoder, _under(name, prompts))
        return {key: value.to(self.family.dtype) if value.is_floating_point() else value for key, value in text.items()}

    def losses(self, batch: Mapping[str, Tensor]) -> Tensor:
        """The `LOSSES`, in fp32. With prior preservation, the second half of the batch is the class images."""
        errors = self._errors(batch)
        instance, prior = errors.mean(), errors.new_zeros(())
        if self.settings.with_prior_preservation:
            instance, prior = errors.view(2, -1).mean(1)
        return torch.stack([instance + self.settings.prior_loss_weight * prior, instance, prior])

    @torch.no_grad()
    def total_error(self, probes: Iterable[Tensors]) -> float:
        """The sum of these photos' losses, with no dropout."""
        self.set_training(False)
        total = sum(error for probe in probes for error in self._probe(probe).tolist())
        self.set_training(True)
        return total

    def _errors(self, batch: Mapping[str, Tensor]) -> Tensor:
        noisy = batch["noisy"].to(self.family.dtype)
        prediction = self.family.predict(self.denoiser, noisy, batch["time"], self.condition(batch), batch["geometry"])
        errors = (prediction.float() - batch["target"]).square() * batch["mask"]
        return errors.flatten(1).mean(1) * batch["weight"]


def _under(prefix: str, tensors: Mapping[str, Tensor]) -> Tensors:
    return {key.partition("/")[2]: value for key, value in tensors.items() if key.startswith(f"{prefix}/")}
