"""What the planner allows for a VAE, against the tensors that the published one makes on the meta device."""

import weakref

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from benchmarks import architectures
from trainer.families import SPECS
from trainer.plan.workload import DECODING, ENCODING

KIND_WITH = {SPECS[family].vae_class: kind for kind, family in architectures.FAMILY.items()}
SIDE = 1024


class Live(TorchDispatchMode):
    """The most values at once. cuDNN copies a convolution's input and output into another order."""

    def __init__(self):
        super().__init__()
        self.sizes, self.most = weakref.WeakKeyDictionary(), 0

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        output = operator(*args, **kwargs or {})
        for tensor in output if isinstance(output, tuple | list) else [output]:
            self.sizes[tensor.untyped_storage()] = tensor.untyped_storage().nbytes() // 2
        copies = args[0].numel() + output.numel() if operator is torch.ops.aten.convolution.default else 0
        self.most = max(self.most, sum(self.sizes.values()) + copies)
        return output


@pytest.mark.families
@pytest.mark.parametrize("vae_class", KIND_WITH)
@torch.no_grad()
def test_a_vae_takes_a_little_less_than_is_planned(monkeypatch, vae_class):
    monkeypatch.setattr(torch.nn.functional, "scaled_dot_product_attention", lambda query, *_, **__: query.clone())
    vae = architectures.empty(KIND_WITH[vae_class], "vae").bfloat16()
    frames = (1,) * ("z_dim" in vae.config)
    pixels = torch.empty(1, vae.config.get("in_channels", 3), *frames, SIDE, SIDE, dtype=vae.dtype, device="meta")
    with Live() as encoding:
        latents = vae.encode(pixels).latent_dist.mode()
    with Live() as decoding:
        vae.decode(latents)
    assert decoding.most / SIDE**2 <= DECODING[vae_class] <= 1.1 * decoding.most / SIDE**2
    assert encoding.most / SIDE**2 <= ENCODING[vae_class] <= 1.1 * encoding.most / SIDE**2
