"""Frozen text encoders cost a node little host memory, and compute what transformers' own do."""

import shutil

import pytest
import torch

from tests.harness import job_for, on_ranks
from tests.models.stock import edit_json
from tests.train.oracle import batches_of
from trainer.engine import state
from trainer.models.loading import load_component
from trainer.models.weights import BaseWeights
from trainer.train.text import load_encoder


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("kind", ["sd3", "flux2"])
def test_a_streamed_encoder_is_the_one_that_transformers_loads(settings, kind, dtype):
    model, tokens = job_for(**settings(kind)).model, torch.arange(12)[None]
    for name in model.text_encoders:
        ours, stock = load_encoder(model, name, dtype, torch.device("cpu")), load_component(model, name, dtype)
        torch.testing.assert_close(ours.state_dict(), stock.state_dict(), rtol=0, atol=0)
        assert torch.equal(ours(tokens)[0], stock(tokens)[0])


def sizes_read_of_t5(job):
    state.PIECE, read, sizes = 100, BaseWeights.read, []

    def counted(weights, name, start, stop):
        if name.startswith("text_encoder_2."):
            sizes.append(stop - start)
        return read(weights, name, start, stop)

    BaseWeights.read = counted
    batches_of(job)
    return sizes


def test_only_a_rank_with_a_prompt_reads_an_encoder_and_it_reads_in_pieces(settings):
    job = job_for(2, **settings())
    first, second = on_ranks(2, sizes_read_of_t5, job)
    assert sum(first) == sum(info.numel for info in job.model.tensors("text_encoder_2").values())
    assert (max(first), second) == (100, [])


def test_a_language_model_that_was_saved_with_its_head_loads_without(settings, miniature, tmp_path):
    folder = shutil.copytree(miniature("flux2"), tmp_path / "model")
    edit_json(folder / "model_index.json", text_encoder=["transformers", "Qwen3Model"])
    model = job_for(**settings(pretrained_model_name_or_path=str(folder))).model
    ours = load_encoder(model, "text_encoder", torch.float32, torch.device("cpu"))
    torch.testing.assert_close(ours.state_dict(), load_component(model, "text_encoder").state_dict(), rtol=0, atol=0)
