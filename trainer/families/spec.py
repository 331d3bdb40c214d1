"""What the launcher knows of a family, with no torch: its components, defaults, tensor names and arithmetic."""

import re
from collections.abc import Mapping, Sequence
from typing import Any, Literal, NamedTuple, Protocol

from .kohya import KohyaScripts
from .naming import VAE, Config, Place, Scheme, Section

Shapes = Mapping[str, tuple[int, ...]]

ATTENTION = "to_q,to_k,to_v,to_out.0"
JOINT_ATTENTION = (
    "attn.to_q,attn.to_k,attn.to_v,attn.to_out.0,attn.add_q_proj,attn.add_k_proj,attn.add_v_proj,attn.to_add_out"
)
CLIP_BLOCKS = r"(text_model\.)?encoder\.layers\.\d+"
OF_THE_TIME = r"\.norm\w*\.linear$|_mod\.|modulation|\.time_|\.t_embedder|_embedder\.linear_|\.distilled_guidance"
OF_THE_TEXT = r"context\b|\.(to_)?add_|\.txt_|\.attn2\.to_[kv]$"
"""In the names of layers that the picture's tokens do not pass."""
SAVED_BY_BLOCK = 16.5
"""Values that an ordinary block saves for the backward pass, for each value of its input."""


class Saved(NamedTuple):
    """The same for a family's blocks under its usual LoRA, by the kernels that they run on."""

    compiled: float = 14.0
    """Fitted to benchmarks. A test counts the others."""
    fused: float = SAVED_BY_BLOCK
    stock: float = SAVED_BY_BLOCK
    more_if_trained: float = 0
    """Unless they are compiled."""
    more_in_fp8: float = 0
    """Where one layer makes attention's inputs and the feed-forward's, its whole output is kept. Fitted."""


class Configs(Protocol):
    """A base model, as far as its JSON files describe it."""

    @property
    def family(self) -> str: ...

    @property
    def index(self) -> Config: ...

    @property
    def vae_scale(self) -> int: ...

    @property
    def multiple(self) -> int: ...

    @property
    def token_side(self) -> int: ...

    def config(self, component: str) -> Config: ...


class Spec:
    """The defaults are those of a flow transformer with one frozen text encoder."""

    title: str
    pipeline_class: str
    sibling_pipelines: tuple[str, ...] = ()
    """Pipelines that run the very same components, under whose name a model is sometimes saved."""
    skipped_steps: tuple[str, ...] = ()
    """Those of a modular pipeline's blocks that rewrite the prompt, which would lose the words that were trained."""
    own_scheduler: Mapping[str, Any] = {}
    """The config of the one that a modular pipeline makes for itself."""
    denoiser = "transformer"
    denoiser_class: str
    vae_class = "AutoencoderKL"
    text_encoders: tuple[str, ...] = ("text_encoder",)
    trainable_text_encoders: tuple[str, ...] = ()
    if_incomplete = ""
    """Added to the refusal of a pipeline that lacks a component."""
    blocks: str
    """Matches the paths of the denoiser's repeated modules: the units of sharding, recompute and compiling."""
    packing = 1
    """The side of the square of latent pixels that the pipeline packs into one token."""
    patch_size = 1
    """The same, where the denoiser does the packing and its config does not say so."""
    side_in_tokens = 1
    """What the number of tokens along a picture's side must divide by."""
    has_fixed_shapes = True
    """Whether steps can be CUDA graphs: all prompts' conditioning has one shape, and nothing comes from the host."""
    pads_prompts = True
    """Whether all reach the blocks with one length. Each other length is compiled apart."""
    weighs_scores = False
    """Whether attention always has a mask of floats, which slows it."""
    saved = Saved()
    is_fused = False
    """Whether `Family.fuse` leaves so little for the compiler to gain that only a long run repays it."""
    objective: Literal["flow", "diffusion"] = "flow"
    takes_guidance = False
    reference_frames: tuple[int, ...] = ()
    """For each reference picture that an edit may have, its coordinate on the axis that tells pictures apart."""
    needs_references = False
    """Whether the stock pipeline only edits."""
    draws_batches = True
    """Whether it takes several prompts in a call."""
    predicts_batches = True
    """Whether `Family.predict` calls the denoiser once, and not once for each sample."""
    full_rate = 1e-5
    lora_rate = 1e-4
    defaults: Mapping[str, Any]
    distilled: Mapping[str, Any] = {}
    """What differs for the family's few-step model."""
    kohya_scripts: KohyaScripts | None = None
    other_lora_schemes: tuple[Scheme, ...] = ()
    """How LoRAs that are neither kohya's nor diffusers' name the denoiser's layers."""

    @property
    def tokenizers(self) -> tuple[str, ...]:
        return tuple(map(self.tokenizer_of, self.text_encoders))

    @property
    def is_modular(self) -> bool:
        return self.pipeline_class.endswith("ModularPipeline")

    def pipeline_of(self, model: Configs) -> str:
        return self.pipeline_class

    def tokenizer_of(self, encoder: str) -> str:
        return encoder.replace("text_encoder", "tokenizer")

    @property
    def networks(self) -> tuple[str, ...]:
        """The components that have weights."""
        return (self.denoiser, "vae", *self.text_encoders)

    @property
    def components(self) -> tuple[str, ...]:
        return (*self.networks, *self.tokenizers, "scheduler")

    def block_of(self, name: str) -> str:
        """The path of the block that holds a module or parameter of the denoiser or of CLIP. Empty if none does."""
        match = re.match(rf"({self.blocks}|{CLIP_BLOCKS})(?![^.])", name)
        return match[0] if match else ""

    def text_layers(self, model: Configs) -> Sequence[int]:
        """Those of a language model whose states are taken, if that is not just its last. No deeper one is read."""
        return ()

    def bytes_to_build(self, shapes: Shapes) -> int:
        """The host memory that it takes to make a denoiser with these tensors, before any weight is read."""
        return 0

    def keeps_stock_layers(self, denoiser: Config) -> bool:
        """Whether it is built in a way that the family's fused layers are not made for."""
        return False

    def is_distilled(self, model: Configs) -> bool:
        return bool(model.index.get("is_distilled"))

    def resolution(self, model: Configs) -> int:
        """The side of the pictures that the model was made for."""
        latent = model.config(self.denoiser).get("sample_size")
        return side(latent) * model.vae_scale if latent else side(model.config("vae").get("sample_size", 1024))

    def vae_scale(self, config: Config) -> int:
        """Pixels along the side of one latent pixel, given the VAE's config."""
        return 2 ** (len(config["block_out_channels"]) - 1)

    def latent_channels(self, config: Config) -> int:
        return config.get("latent_channels", 4)

    def guidance_arguments(self, guidance: float) -> dict[str, Any]:
        """How the stock pipeline is asked for so much guidance."""
        return {"guidance_scale": guidance}

    def size_arguments(self, width: int, height: int) -> dict[str, Any]:
        """How it is asked for a picture of just this size."""
        return {"width": width, "height": height}

    def reference_arguments(self, pictures: list[Any]) -> dict[str, Any]:
        """How it is given an edit's references, along with a prompt."""
        return {"image": pictures}

    def check(self, model: Configs, label: str) -> None:
        """Refuse a relative that has the family's classes and cannot be trained as it is."""

    def with_references(self, pixels: int, text_tokens: int, references: int) -> tuple[int, int]:
        """The pixels and the text tokens of a sample that has so many."""
        return pixels * (1 + references), text_tokens

    def activations(self, model: Configs, pixels: int, text_tokens: int, *, frozen: bool) -> tuple[float, float]:
        """The values that one picture saves in ordinary blocks, and those among them that are the blocks' inputs."""
        inputs = (pixels / model.token_side**2 + text_tokens) * self.width_and_depth(model.config(self.denoiser))
        return SAVED_BY_BLOCK * inputs, inputs

    def tokens_into(self, model: Configs, layer: str, pixels: int, text_tokens: int) -> float:
        """How many pass through a layer of the denoiser, at most."""
        if re.search(OF_THE_TIME, layer):
            return 1
        return text_tokens + (0 if re.search(OF_THE_TEXT, layer) else pixels / model.token_side**2)

    def operations_per_value(self, model: Configs, pixels: int, text_tokens: int, blocks: int) -> tuple[float, float]:
        """The arithmetic of a forward pass, for each of `activations`' values: a block's layers, and its attention."""
        width, tokens = self.width_and_depth(model.config(self.denoiser)) / blocks, pixels / model.token_side**2
        return 24 * width / SAVED_BY_BLOCK, 4 * (tokens + text_tokens) / SAVED_BY_BLOCK

    def width_and_depth(self, config: Config) -> float:
        """The values for each token that enter all blocks together."""
        blocks = config["num_layers"] + config.get("num_single_layers", 0)
        return config["num_attention_heads"] * config["attention_head_dim"] * blocks

    def original_place(self, name: str, config: Config) -> Place:
        """Where a tensor of the denoiser lies in the file that the model's authors released."""
        return Place(name)

    def kohya_place(self, name: str, config: Config) -> Place:
        """The same, in the model that kohya's LoRAs are named after."""
        return self.original_place(name, config)

    def kohya_prefix(self, encoder: str) -> str:
        return f"lora_te{self.text_encoders.index(encoder) + 1}"

    def kohya_metadata(self, model: Configs) -> dict[str, str]:
        """What kohya's LoRAs say of such a model in their headers. It has names only for the families it trains."""
        return {}

    def sections(self, config: Config) -> dict[str, Section]:
        """Where each component lies in a single file."""
        return {self.denoiser: Section.bare(self.original_place), "vae": VAE.unexported()}

    def usual_pipeline(self, denoiser: Shapes) -> str | None:
        """The Hub model with the architecture of a single file's denoiser, where its tensors leave no doubt."""
        return None

    def takes_extra_channels(self, denoiser: Shapes) -> bool:
        """Whether a single file's denoiser is the family's inpainting or control model."""
        return False


def side(size: int | list[int]) -> int:
    return max(size) if isinstance(size, list) else size
