"""kohya's LoRA format, which ComfyUI and A1111 read: flattened original names, and an alpha beside each layer."""

from dataclasses import dataclass

from ..families import naming
from .model import Model


@dataclass(frozen=True)
class Layer:
    """One layer of the original model, which diffusers may have split in several."""

    component: str
    path: str
    modules: tuple[str, ...]
    """Diffusers' modules, as the base model's files name them, in the order in which their rows are stacked."""
    shapes: tuple[tuple[int, ...], ...]
    swapped: bool = False


def layers(model: Model, component: str, scheme: naming.Scheme) -> list[Layer]:
    tensors = model.tensors(component)
    weights = [name for name, info in tensors.items() if name.endswith(".weight") and len(info.shape) > 1]
    weights = [name for name in weights if "embeddings." not in name]
    return [
        Layer(
            component,
            path=key.removesuffix(".weight"),
            modules=tuple(name.removesuffix(".weight") for name, _ in parts),
            shapes=tuple(tensors[name].shape for name, _ in parts),
            swapped=parts[0][1].swapped,
        )
        for key, parts in naming.originals(scheme, weights, model.config(component)).items()
    ]


def kohya_layers(model: Model) -> dict[str, Layer]:
    """Every layer that a LoRA could adapt, by kohya's name for it."""
    schemes: dict[str, naming.Scheme] = {model.denoiser: model.spec.kohya_place}
    prefixes = {model.denoiser: "lora_unet"}
    for encoder in model.trainable_text_encoders:
        schemes[encoder] = naming.clip
        prefixes[encoder] = model.spec.kohya_prefix(encoder)
    return {
        flatten(f"{prefixes[component]}.{layer.path}"): layer
        for component, scheme in schemes.items()
        for layer in layers(model, component, scheme)
    }


def flatten(path: str) -> str:
    return path.replace(".", "_")
