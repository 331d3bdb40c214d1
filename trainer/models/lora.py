"""An existing LoRA, as the start of a run.

Files differ in their names for layers, in which layers they fuse, and in rank and alpha from layer to layer. All
become one file with the trainer's names and the run's one rank and alpha, which changes the model in the same way.
"""

import logging
import math
import re
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from ..base.errors import BadInput
from ..base.seeds import derive_seed
from ..config import Settings
from ..families import naming
from . import prediction
from .cache import make_once
from .floats import decode
from .headers import FLOATS, TensorFile, TensorInfo
from .kohya import Layer, flatten, kohya_layers, layers
from .layout import LORA_FILE
from .model import InitialLora, Model
from .peft_config import PeftConfig
from .sources import Source, locate

log = logging.getLogger(__name__)

Matrix = NDArray[np.float32]

KEY = re.compile(
    r"(?P<layer>.+?)(?:\.alpha|"
    r"(?:[._]lora(?:_linear_layer)?|(?<=_lora[12]))[._](?P<half>A|B|down|up)(?:\.default)?\.weight)"
)
NOT_PLAIN = {
    "bundle_emb|emb_params|^clip_[lg]$": "a textual inversion embedding that its prompts need, and none is loaded here",
    "dora_scale|magnitude_vector": "which makes it a DoRA",
    "hada_": "which makes it a LoHa",
    "lokr_": "which makes it a LoKr",
    "oft_": "which makes it an OFT",
    "lora_mid": "the core of a Tucker decomposition",
    r"\.(diff|diff_b|bias)$": "a change to a whole weight or bias",
}
ROLES = {"A": "down", "down": "down", "B": "up", "up": "up", None: "alpha"}


@dataclass(frozen=True)
class Adapter:
    """Adds `scale * up @ down` to a module's weight."""

    down: Matrix
    up: Matrix
    scale: float
    shape: tuple[int, ...]
    """Of the module's weight."""


def open_lora(settings: Settings, model: Model, cache_dir: Path) -> InitialLora:
    source = locate(str(settings.pretrained_lora_name_or_path), cache_dir)
    path = source.only_file("LoRA", usual=LORA_FILE)
    tensors = source.tensors([path], weights=True)
    adapters = read_adapters(source, path, tensors, model)
    theirs, ours = prediction.stated(source.metadata(path)), prediction.stated(prediction.as_metadata(model))
    if theirs and ours and theirs != ours and not settings.prediction_type:
        log.warning(
            "%s was trained for %s, and %s says %s. See --prediction_type.", source.label, theirs, model.source, ours
        )

    widest = max(len(adapter.down) for adapter in adapters.values())
    rank = settings.rank if settings.given("rank") else widest
    if rank < widest:
        raise BadInput(f"{source.label} has rank {widest}, which does not fit in --rank {rank}. Leave --rank out.")
    usual_scale = Counter(adapter.scale for adapter in adapters.values()).most_common(1)[0][0]
    alpha = settings.lora_alpha or usual_scale * rank
    _check_all_trained(settings, model, list(adapters), source.label)

    def make(folder: Path) -> None:
        _write(folder / LORA_FILE, adapters, rank, alpha, settings.seed)

    recipe = ({name: adapter.scale for name, adapter in adapters.items()}, rank, alpha, settings.seed)
    folder = make_once(cache_dir, recipe, [info.file for info in tensors.values()], make)
    endings = {component: _endings(model, component, list(adapters)) for component in model.spec.networks}
    return InitialLora(file=folder / LORA_FILE, rank=rank, alpha=alpha, layers=endings)


def read_adapters(source: Source, path: str, tensors: dict[str, TensorInfo], model: Model) -> dict[str, Adapter]:
    """The adapters that the file's `tensors` make up, by `<component>.<module>`."""
    try:
        return _adapters(tensors, PeftConfig.of(source, path), model, source.label)
    except (ValueError, TypeError, AttributeError, re.error) as error:
        raise BadInput(f"{source.label} is damaged: {error}. Download it again.") from None


def _adapters(tensors: dict[str, TensorInfo], config: PeftConfig, model: Model, label: str) -> dict[str, Adapter]:
    known, stored = _known_layers(model), dict[str, dict[str, TensorInfo]]()
    for key, info in tensors.items():
        if not (match := KEY.fullmatch(key)):
            kind = next((kind for sign, kind in NOT_PLAIN.items() if re.search(sign, key)), "which is no adapter's")
            raise BadInput(f"{label} is not a plain LoRA: it holds {key}, {kind}. Use a LoRA without such tensors.")
        stored.setdefault(match["layer"], {})[ROLES[match["half"]]] = info

    adapters: dict[str, Adapter] = {}
    for name, roles in stored.items():
        # diffusers once kept adapters in attention processors, where `to_out.0` was `to_out`.
        layer = known.get(flatten(name.replace(".processor.to_out", ".to_out.0").replace(".processor.", ".")))
        if layer is None:
            raise BadInput(f"{label} adapts {name}, which is not a layer that can be trained in {model.source}.")
        if not {"down", "up"} <= roles.keys():
            raise BadInput(f"{label} has only a part of the adapter for {name}. Download it again.")
        down, up = _matrix(roles["down"], label), _matrix(roles["up"], label)
        rows, columns = sum(shape[0] for shape in layer.shapes), math.prod(layer.shapes[0][1:])
        if not len(down) or down.shape[1] != columns or up.shape != (rows, len(down)):
            raise BadInput(f"In {label}, {name} does not fit {model.source}: the LoRA is for another model.")
        if "alpha" in roles:
            scale = _matrix(roles["alpha"], label).item() / len(down) or 1.0  # for kohya, 0 means unscaled
        else:
            scale = config.scale(layer.component, layer.modules[0], len(down))
        if not math.isfinite(scale) or not scale:
            raise ValueError(f"its config scales {name} by {scale}")
        adapters |= _split(layer, down, up, scale)
    if not adapters:
        raise BadInput(f"{label} holds no LoRA.")
    return adapters


def _known_layers(model: Model) -> dict[str, Layer]:
    """Layers under the names that kohya, OneTrainer, ai-toolkit, XLabs, peft and diffusers give them, flattened."""
    known = kohya_layers(model)
    for name, layer in list(known.items()):
        known[re.sub("^lora_te1?_", "lora_te_" if name.startswith("lora_te1") else "lora_te1_", name)] = layer
        known[name.replace("lora_unet_", "diffusion_model_")] = layer
    for scheme in (naming.unchanged, *model.spec.other_lora_schemes):
        for layer in layers(model, model.denoiser, scheme):
            for prefix in ("", "diffusion_model."):
                known.setdefault(flatten(prefix + layer.path), layer)
    for layer in layers(model, model.denoiser, naming.unchanged):
        for prefix in ("", f"{model.denoiser}.", f"lora_{model.denoiser}.", "base_model.model."):
            known[flatten(prefix + layer.path)] = layer
    for encoder in model.trainable_text_encoders:
        for layer in layers(model, encoder, naming.clip):
            for path in (layer.path, layer.path.removeprefix("text_model.")):
                known[flatten(f"{encoder}.{path}")] = layer
                if len(model.trainable_text_encoders) == 1:  # PEFT does not say which one it saved
                    known[flatten(f"base_model.model.{path}")] = layer
    return known


def _matrix(info: TensorInfo, label: str) -> Matrix:
    if info.dtype not in (*FLOATS, "I64", "I32"):
        raise BadInput(f"{label} is quantised ({info.dtype}). Use its fp32, fp16 or bf16 release.")
    values = decode(info.read(), info.dtype)
    if not np.isfinite(values).all():
        raise BadInput(f"{label} holds values that are not finite: its training diverged. Use an earlier one.")
    return values.reshape(math.prod(info.shape[:1]), math.prod(info.shape[1:]))


def _split(layer: Layer, down: Matrix, up: Matrix, scale: float) -> dict[str, Adapter]:
    """One adapter for each module of a fused layer. They share `down`, unless `up` gives each a block of its own."""
    ups = np.split(
        np.roll(up, len(up) // 2, axis=0) if layer.swapped else up, np.cumsum([s[0] for s in layer.shapes])[:-1]
    )
    downs = [down] * len(ups)
    if len(down) % len(ups) == 0:
        blocks = [np.hsplit(rows, len(ups))[part] for part, rows in enumerate(ups)]
        if 0 < np.count_nonzero(up) == sum(map(np.count_nonzero, blocks)):
            ups, downs = blocks, np.split(down, len(ups))
    return {
        f"{layer.component}.{module}": Adapter(own_down, own_up, scale, shape)
        for module, shape, own_down, own_up in zip(layer.modules, layer.shapes, downs, ups, strict=True)
        if own_down.any()
    }


def _write(path: Path, adapters: dict[str, Adapter], rank: int, alpha: float, seed: int) -> None:
    entries = {}
    for name, adapter in adapters.items():
        rows, *inputs = adapter.shape
        entries[f"{name}.lora_A.weight"] = ("F32", (rank, *inputs))
        entries[f"{name}.lora_B.weight"] = ("F32", (rows, rank, *[1] * len(inputs[1:])))
    file = TensorFile(path, entries)
    for name, adapter in adapters.items():
        # Added ranks start as in a new LoRA, random in A and zero in B: without effect, and able to learn.
        added = rank - len(adapter.down)
        fresh = np.random.default_rng(derive_seed(seed, "lora", name)).normal(
            0, 1 / rank, (added, adapter.down.shape[1])
        )
        up = np.pad(adapter.up * (adapter.scale * rank / alpha), [(0, 0), (0, added)])
        file.write(f"{name}.lora_A.weight", [np.vstack([adapter.down, fresh]).astype(np.float32).tobytes()])
        file.write(f"{name}.lora_B.weight", [up.astype(np.float32).tobytes()])


def _check_all_trained(settings: Settings, model: Model, names: list[str], label: str) -> None:
    """An adapter that the run does not have would be missing from its export."""
    for name in names:
        component, _, module = name.partition(".")
        if component != model.denoiser:
            if settings.given("train_text_encoder") and not settings.train_text_encoder:
                raise BadInput(f"{label} adapts the {component} too, so it needs --train_text_encoder.")
        elif settings.lora_layers and not any(_matches(module, end.strip()) for end in settings.lora_layers.split(",")):
            raise BadInput(f"{label} adapts {module}, which --lora_layers leaves out. Add it, or drop the flag.")


def _endings(model: Model, component: str, names: list[str]) -> tuple[str, ...]:
    """The shortest usual way to name just these modules: without their blocks' numbers, where that selects no more."""
    modules = {name.partition(".")[2].removeprefix("text_model.") for name in names if name.startswith(f"{component}.")}
    others = {name.removesuffix(".weight").removeprefix("text_model.") for name in model.tensors(component)} - modules
    short = {module: re.sub(r".*(blocks|layers|attentions|resnets)\.\d+\.", "", module) for module in modules}
    exact = {ending for ending in set(short.values()) if not any(_matches(other, ending) for other in others)}
    return tuple(sorted({ending if ending in exact else module for module, ending in short.items()}))


def _matches(module: str, ending: str) -> bool:
    return f".{module}".endswith(f".{ending}")
