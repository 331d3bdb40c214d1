"""A checked base model: always a plain diffusers folder with safetensors weights, whatever the user named."""

import hashlib
from collections import Counter
from collections.abc import Iterable
from functools import lru_cache
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ConfigDict

from ..families import SPECS
from ..families.spec import Spec
from . import layout
from .headers import FLOATS, TensorInfo, parse_head, read_head

FINGERPRINT_ELEMENTS = 256
REMEMBERED = 128
"""Headers, and fingerprints. Each run asks for those of its base a dozen times, and a batch's runs share one base."""

Stamps = tuple[tuple[Path, int, int, int], ...]

_parse_once = lru_cache(REMEMBERED)(parse_head)


class InitialLora(BaseModel):
    """The LoRA that a run starts from, rewritten at the run's rank and alpha under the trainer's names."""

    model_config = ConfigDict(frozen=True)

    file: Path
    rank: int
    alpha: float
    layers: dict[str, tuple[str, ...]]
    """For each component, the endings of the names of its adapted modules."""


class Model(BaseModel):
    model_config = ConfigDict(frozen=True)

    path: Path
    source: str
    """As the user named it."""
    family: str
    variant: str | None = None
    is_single_file: bool = False
    lora: InitialLora | None = None
    overruled_prediction: str | None = None
    """What the pipeline's scheduler predicts, where nothing but a single file's header says otherwise."""

    @property
    def spec(self) -> Spec:
        return SPECS[self.family]

    @property
    def pipeline_class(self) -> str:
        return self.spec.pipeline_of(self)

    @property
    def denoiser(self) -> str:
        return self.spec.denoiser

    @property
    def text_encoders(self) -> tuple[str, ...]:
        return self.spec.text_encoders

    @property
    def trainable_text_encoders(self) -> tuple[str, ...]:
        return self.spec.trainable_text_encoders

    @property
    def index(self) -> dict[str, Any]:
        return layout.read_json(self.path / layout.INDEX)

    def folder(self, component: str) -> Path:
        return self.path / component

    @property
    def components(self) -> list[str]:
        """The family's, and those optional ones, such as a safety checker, that are there as safetensors."""
        return [
            name
            for name in layout.listed_components(self.index)
            if name in self.spec.components or layout.is_whole(layout.files_in(self.folder(name)))
            if all(file.suffix == ".safetensors" for file in self.weight_files(name))
        ]

    @property
    def portable_index(self) -> dict[str, Any]:
        """The model_index.json for a copy of `components`."""
        index = {key: value for key, value in self.index.items() if key not in ("_name_or_path", layout.FINGERPRINT)}
        absent = layout.listed_components(index).keys() - set(self.components)
        return index | {"_class_name": self.pipeline_class} | {name: [None, None] for name in absent}

    def config_file(self, component: str) -> Path:
        kind = "tokenizer" if component in self.spec.tokenizers else component.partition("_")[0]
        return self.folder(component) / (f"{kind}_config.json" if kind in ("scheduler", "tokenizer") else "config.json")

    def config(self, component: str) -> dict[str, Any]:
        return layout.ComponentConfig(self.config_file(component))

    def weights_stem(self, component: str) -> str:
        """How the component's library begins the names of its weight files."""
        library, _ = layout.listed_components(self.index)[component]
        return "diffusion_pytorch_model" if library == "diffusers" else "model"

    def weight_files(self, component: str) -> list[Path]:
        folder = self.folder(component)
        return [folder / name for name in layout.weight_files(layout.files_in(folder), self.variant)]

    def tensors(self, component: str) -> dict[str, TensorInfo]:
        """The component's tensors, under the names that they have in its files."""
        return _tensors_in(self.weight_files(component))

    def stamps(self, component: str) -> Stamps:
        """Change with any byte of the weights. `cp -p` can keep a size and a modification time, but no change time."""
        stats = {file: file.stat() for file in self.weight_files(component)}
        return tuple((file, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns) for file, stat in stats.items())

    def dtype(self, component: str) -> str:
        """The precision that most of the component is stored in: F32, F16 or BF16."""
        elements: Counter[str] = Counter()
        for info in self.tensors(component).values():
            if info.dtype in FLOATS:
                elements[info.dtype] += info.numel
        return elements.most_common(1)[0][0]

    def fingerprint(self, component: str | None = None) -> str:
        """Tells weights apart by a sample of every tensor, whatever their path and however they are sharded.

        Checkpoints record it, so what goes into it must not change.
        """
        return _fingerprint(*map(self.stamps, [component] if component else self.spec.networks))

    def description_digest(self, component: str) -> str:
        """Changes with a component's config or vocabulary, which `fingerprint` does not see."""
        folder, digest = self.folder(component), hashlib.blake2b(digest_size=16)
        for name in filter(layout.is_description, layout.files_in(folder)):
            digest.update(name.encode() + hashlib.blake2b((folder / name).read_bytes()).digest())
        return digest.hexdigest()

    @property
    def vae_scale(self) -> int:
        """Pixels along the side of one latent pixel."""
        return self.spec.vae_scale(self.config("vae"))

    @property
    def multiple(self) -> int:
        """What the sides of a picture must divide by."""
        return self.token_side * self.spec.side_in_tokens

    @property
    def token_side(self) -> int:
        """Pixels along the side of one token."""
        patch = self.config(self.denoiser).get("patch_size") or self.spec.patch_size
        return self.vae_scale * max(self.spec.packing, patch)  # a config may also state the pipeline's packing

    @property
    def largest_side(self) -> int | None:
        """The longest side in pixels that a denoiser with a fixed table of positions can take."""
        positions = self.config(self.denoiser).get("pos_embed_max_size")
        return positions * self.token_side if positions else None

    def defaults(self, method: str) -> dict[str, Any]:
        """Settings that suit this model, for those that the user leaves open."""
        spec = self.spec
        defaults = {**spec.defaults, **(spec.distilled if spec.is_distilled(self) else {})}
        defaults["resolution"] = spec.resolution(self)
        defaults["learning_rate"] = spec.lora_rate if method == "lora" else spec.full_rate
        if method != "lora":
            del defaults["lora_layers"]
        if length := defaults.get("max_sequence_length"):
            defaults["max_sequence_length"] = int(
                min(length, self.config(spec.tokenizers[-1]).get("model_max_length") or length)
            )
        if self.lora:
            defaults |= {"rank": self.lora.rank, "lora_alpha": self.lora.alpha}
            defaults["lora_layers"] = ",".join(self.lora_modules(self.denoiser)) or defaults["lora_layers"]
            defaults["train_text_encoder"] = any(map(self.lora_modules, self.text_encoders))
        return defaults

    def lora_modules(self, component: str) -> list[str]:
        """What the run must adapt in a component so as to keep all of the LoRA that it starts from."""
        return list(self.lora.layers.get(component, ())) if self.lora else []


def _tensors_in(files: Iterable[Path]) -> dict[str, TensorInfo]:
    tensors: dict[str, TensorInfo] = {}
    for file in files:
        with file.open("rb") as stream:
            tensors |= _parse_once(file, read_head(stream, str(file))).tensors
    return tensors


@lru_cache(REMEMBERED)
def _fingerprint(*networks: Stamps) -> str:
    digest = hashlib.blake2b(digest_size=16)
    for files in networks:
        for name, info in sorted(_tensors_in(file for file, *_ in files).items()):
            start = max(0, info.numel - FINGERPRINT_ELEMENTS) // 2
            digest.update(repr((name, info.dtype, info.shape)).encode())
            digest.update(info.read(start, min(info.numel, start + FINGERPRINT_ELEMENTS)))
    return digest.hexdigest()
