"""A model's components as objects.

Classes come from diffusers and transformers by name. The Auto classes are never used, because they can be told by a
config to run a repository's code.
"""

import importlib
import inspect
from typing import Any

import torch
from torch import nn

from ..base.errors import BadInput
from . import Model
from .group_norm import speed_up_group_norms
from .layout import listed_components, variant_of
from .modular_pipeline import Pipeline
from .processors import Processor
from .weights import BaseWeights


def component_class(model: Model, component: str) -> Any:
    library, name = listed_components(model.index)[component]
    module = importlib.import_module("transformers" if library == "transformers" else "diffusers")
    # transformers 5 has one tokenizer where there were a slow and a fast one.
    found = getattr(module, name.removesuffix("Fast"), None) or getattr(module, name, None)
    if found is None or (name.startswith("Auto") and not name.startswith("Autoencoder")):
        raise BadInput(f"The {component} of {model.source} is a {name}, which is not a model class of {library}.")
    return found


def build_empty(model: Model, component: str) -> nn.Module:
    """The network with fp32 parameters on the meta device, checked against its files, and its buffers loaded."""
    cls = component_class(model, component)
    with nn.modules.module.register_module_parameter_registration_hook(_to_meta):
        if component in model.text_encoders:
            module = cls._from_config(_text_config(model, component), dtype=torch.float32)
        else:
            module = cls.from_config(model.config(component))

    weights = BaseWeights(model)
    for name, parameter in module.named_parameters():
        if (stored := weights.info(f"{component}.{name}").shape) != parameter.shape:
            raise BadInput(
                f"In {model.source}, {component}.{name} has the shape {stored}, but the config beside it makes it "
                f"{tuple(parameter.shape)}. The weights and the config are from different models."
            )
    for name, buffer in module.state_dict().items():
        if not buffer.is_meta and f"{component}.{name}" in weights:
            buffer.copy_(weights.tensor(f"{component}.{name}"))
    return module


def load_component(
    model: Model, component: str, dtype: torch.dtype = torch.float32, device: torch.device | str = "cpu"
) -> Any:
    """A frozen network, a tokenizer or a scheduler, through its library's own loader."""
    if listed_components(model.index)[component][1].endswith("Processor"):
        return Processor(model, component)
    cls, folder = component_class(model, component), model.folder(component)
    if component not in model.spec.networks:
        return cls.from_pretrained(folder, local_files_only=True)
    options: dict[str, Any] = {"torch_dtype": dtype}
    if component in model.text_encoders:
        options = {"dtype": dtype, "config": _text_config(model, component)}
    variant = variant_of(model.weight_files(component)[0].name)
    module, report = cls.from_pretrained(
        folder, variant=variant, use_safetensors=True, local_files_only=True, output_loading_info=True, **options
    )
    if missing := report["missing_keys"]:
        raise BadInput(f"The weights of {model.source} lack {component}.{min(missing)}. Download it again.")
    if component == "vae":
        speed_up_group_norms(module)
    return module.to(device).requires_grad_(False).eval()


def load_pipeline(
    model: Model, dtype: torch.dtype = torch.float32, device: torch.device | str = "cpu", **given: Any
) -> Any:
    """The stock pipeline, with no safety checker. Components that are `given`, even as None, are not loaded."""
    components = {
        name: load_component(model, name, dtype, device) for name in model.spec.components if name not in given
    }
    if model.spec.is_modular:
        return Pipeline(model, components | given)
    cls = getattr(importlib.import_module("diffusers"), model.pipeline_class)
    options = {name: value for name, value in model.index.items() if not _names_a_class(value)}
    options |= {"safety_checker": None, "feature_extractor": None, "requires_safety_checker": False}
    options |= components | given
    return cls(**{name: value for name, value in options.items() if name in inspect.signature(cls).parameters})


def _names_a_class(entry: Any) -> bool:
    """Whether an entry of a model_index.json is a component. The others are the pipeline's options."""
    return isinstance(entry, list) and all(isinstance(part, str | None) for part in entry)


def _text_config(model: Model, component: str) -> Any:
    # An implementation may be named by a Hub repository, from which transformers would download and import a kernel.
    values = {key: value for key, value in model.config(component).items() if "_implementation" not in key}
    return component_class(model, component).config_class.from_dict(values)


def _to_meta(module: nn.Module, name: str, parameter: nn.Parameter | None) -> Any:
    if parameter is None or parameter.is_meta:
        return None
    return nn.Parameter(parameter.to("meta"), parameter.requires_grad)
