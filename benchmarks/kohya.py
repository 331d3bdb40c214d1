"""kohya's Flux trainers, from a checkout of sd-scripts and with the libraries that it pins.

It needs a process that has imported none of ours.
"""

import sys
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from .peers import DEVICE, Clock, randomised

HIDDEN = "kernels deepspeed jax flax onnxruntime peft scipy sklearn timm torchaudio wandb"
"""Not in its requirements. Its libraries would import them where they are installed, slowly or in vain."""
DOUBLE_AND_SINGLE_BLOCKS = 19, 38


def train(checkout: Path, libraries: Path, model: Path, flags: list[str], steps: int, shrink: bool) -> dict[str, Any]:
    """Only the tokenizers are read from `model`."""
    sys.path[:0] = str(checkout), str(libraries)
    sys.modules.update(dict.fromkeys(HIDDEN.split()))
    from library import train_util

    _lend_tokenizers(model)
    _lend_weights(fp8="--fp8_base" in flags, swapped="--blocks_to_swap" in flags)
    _shorten_t5()
    if shrink:
        _shrink()
    clock, add = Clock(steps), train_util.LossRecorder.add

    def timed_add(*arguments: Any, loss: float, **options: Any) -> None:
        add(*arguments, loss=loss, **options)
        clock.tick(loss)

    train_util.LossRecorder.add = timed_add  # each step ends here, with a loss that it has just waited for
    torch.backends.cuda.enable_cudnn_sdp(False)  # as for diffusers' script
    unread = [f"--{name}=random" for name in ("pretrained_model_name_or_path", "clip_l", "t5xxl", "ae")]
    script = "flux_train_network.py" if "--network_module" in flags else "flux_train.py"
    return clock.run(checkout / script, [*flags, *unread, f"--max_train_steps={steps}"])


def _lend_tokenizers(model: Path) -> None:
    from library import strategy_flux
    from transformers import PreTrainedTokenizerFast

    def load(_: Any, __: type, name: str, **___: Any) -> Any:
        folder, pad = ("tokenizer", "<|endoftext|>") if "clip" in name else ("tokenizer_2", "<pad>")
        return PreTrainedTokenizerFast(tokenizer_file=str(model / folder / "tokenizer.json"), pad_token=pad)

    strategy_flux.FluxTokenizeStrategy._load_tokenizer = load


def _lend_weights(*, fp8: bool, swapped: bool) -> None:
    """Its loaders build each network, find nothing to read, and leave it on the meta device."""
    from library import flux_utils

    flux_utils.analyze_checkpoint_state = lambda _: (False, False, DOUBLE_AND_SINGLE_BLOCKS, [])
    flux_utils.load_safetensors = lambda *_, **__: {}

    def filling(load: Callable[..., Any], dtype: torch.dtype) -> Callable[..., Any]:
        def filled(*arguments: Any, **options: Any) -> Any:
            loaded = load(*arguments, **options)
            # A run that swaps blocks starts from host memory, or its peak on the GPU would be of our making.
            randomised(loaded[-1] if isinstance(loaded, tuple) else loaded, dtype, "cpu" if swapped else DEVICE)
            return loaded

        return filled

    large = torch.float8_e4m3fn if fp8 else torch.bfloat16
    for name, dtype in {"flow_model": large, "t5xxl": large, "clip_l": torch.bfloat16, "ae": torch.bfloat16}.items():
        setattr(flux_utils, f"load_{name}", filling(getattr(flux_utils, f"load_{name}"), dtype))


def _shorten_t5() -> None:
    """Its outputs are cached, so one layer gives the same steps as all, and sooner."""
    from library import flux_utils

    t5 = flux_utils.T5Config
    flux_utils.T5Config = lambda **config: t5(**config | {"num_layers": 1})


def _shrink() -> None:
    from library import flux_models, flux_utils

    dev, t5 = flux_models.configs["dev"], flux_utils.T5Config
    dev.params = replace(dev.params, context_in_dim=32, hidden_size=32, num_heads=2, axes_dim=[4, 6, 6])
    dev.ae_params = replace(dev.ae_params, ch=32, ch_mult=[1, 1, 1, 1])
    flux_utils.T5Config = lambda **config: t5(**config | {"d_model": 32, "d_ff": 32, "num_heads": 2})
