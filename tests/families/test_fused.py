"""Every family's fused layers against diffusers' own. Without a GPU, Triton's interpreter runs the kernels."""

from importlib.util import find_spec

import pytest
import torch

from tests.families.kinds import FAMILY_OF, TRANSFORMERS
from tests.families.modular import stock_pipeline
from tests.harness import interpret_triton, job_for, on_ranks
from tests.train.oracle import batches_of, draw, stock_model
from trainer.families.model import family_for
from trainer.train.lora import add_adapters

FUSED = [kind for kind in ("sdxl", *TRANSFORMERS) if find_spec(f"trainer.families.{FAMILY_OF[kind]}.fused")]
FUSED.remove("flux")  # which has a test of its own


def stock_and_fused(job):
    interpret_triton()
    pipeline = stock_pipeline(job.model.path)
    model, (batch,) = stock_model(job, pipeline), batches_of(job).at(0)
    denoiser, family = model.denoiser, family_for(job.model, job.settings)
    family.prepare(denoiser)
    if job.settings.method == "lora":
        add_adapters(denoiser.requires_grad_(False), job.settings, job.settings.adapted_layers(is_denoiser=True))
        drawn = {name: 0.2 * torch.randn(each.shape) for name, each in denoiser.named_parameters() if each.is_meta}
        denoiser.load_state_dict(drawn, strict=False, assign=True)

    def answers():
        loss, trained = model.losses(batch.tensors)[0], [each for each in denoiser.parameters() if each.requires_grad]
        gradients = torch.autograd.grad(loss, trained, materialize_grads=True)
        pictures = [draw(pipeline, num_inference_steps=1, text_tokens=8)] if job.settings.method == "lora" else []
        return loss.detach(), torch.cat([each.flatten() for each in gradients]), *pictures

    stock = answers()
    family.fuse(denoiser)
    processors = (layer.processor for layer in denoiser.modules() if hasattr(layer, "processor"))
    return stock, answers(), {type(each).__module__.partition(".")[0] for each in processors}


@pytest.mark.parametrize("method", ["lora on a pair", "full"])
@pytest.mark.parametrize("kind", FUSED)
def test_fused_layers_give_the_stock_loss_gradient_and_picture(settings, photos, tmp_path, monkeypatch, kind, method):
    """The prompts of a pair differ in length, so that it needs a mask, or angles for each sample."""
    monkeypatch.setenv("TRITON_INTERPRET", "1")
    options = {"max_train_steps": 1, "max_sequence_length": 40 if kind == "z-image" else 8}  # it pads to 32
    if method != "full":
        options |= {"rank": 2, "lora_alpha": 3, "train_batch_size": 2}
        options["instance_data_dir"] = str(captioned(photos, tmp_path / "captioned"))
    assert_fused_as_stock(job_for(**settings(kind, **options)))


@pytest.mark.parametrize("layers", ["conv1,conv2,conv_in", "conv_shortcut"])
def test_a_fused_unet_keeps_the_adapters_of_its_convolutions(settings, monkeypatch, layers):
    monkeypatch.setenv("TRITON_INTERPRET", "1")
    assert_fused_as_stock(job_for(**settings("sdxl", max_train_steps=1, rank=2, lora_layers=layers)))


def assert_fused_as_stock(job):
    ((stock, fused, libraries),) = on_ranks(1, stock_and_fused, job)
    assert "trainer" in libraries
    for ours, expected in zip(fused, stock, strict=True):
        assert (ours - expected).norm() < 1e-4 * expected.norm()


def captioned(photos, folder):
    folder.mkdir()
    for photo, words in zip(sorted(photos.iterdir()), (1, 40), strict=False):
        (folder / photo.name).write_bytes(photo.read_bytes())
        (folder / photo.name).with_suffix(".txt").write_text("a " * words)
    return folder
