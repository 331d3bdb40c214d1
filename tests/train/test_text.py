"""Frozen text encoders cost a node little host memory, and compute what transformers' own do."""

import dataclasses
import re
import shutil
import threading
from collections import Counter
from functools import partial
from types import SimpleNamespace

import pytest
import torch

from tests.families.kinds import FIRST_KINDS
from tests.families.stock import PROMPTS, Stock
from tests.harness import job_for, on_ranks
from tests.models.stock import edit_json
from tests.train.oracle import batches_of
from trainer.base.errors import BadInput
from trainer.base.storage import scratch
from trainer.engine import state
from trainer.engine.world import World
from trainer.families.model import family_for
from trainer.models.loading import load_component
from trainer.models.weights import BaseWeights
from trainer.train import text
from trainer.train.encoders import Encoder
from trainer.train.runtime import Runtime

CPU = torch.device("cpu")


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("kind", ["sd3", "flux2"])
def test_a_streamed_encoder_is_the_one_that_transformers_loads(settings, kind, dtype):
    model, tokens = job_for(**settings(kind)).model, torch.arange(12)[None]
    for name in model.text_encoders:
        ours, stock = Encoder(model, name, dtype, CPU).whole(), load_component(model, name, dtype)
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
    ours = Encoder(model, "text_encoder", torch.float32, CPU).whole()
    torch.testing.assert_close(ours.state_dict(), load_component(model, "text_encoder").state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("kind", FIRST_KINDS)
@torch.no_grad()
def test_layer_by_layer_gives_the_stock_encoders_bits_with_one_layer_present(miniature, monkeypatch, kind):
    stock, read, reads, present = Stock.load(miniature(kind)), BaseWeights.read, Counter(), []
    family = stock.family

    def counted(weights, name, start, stop):
        reads[name] += 1
        held = [key for key, parameter in encoder.module.named_parameters() if not parameter.is_meta]
        present.append(len({layer[0] for key in held if (layer := re.match(r".*?(layers|blocks?)\.\d+\.", key))}))
        return read(weights, name, start, stop)

    monkeypatch.setattr(BaseWeights, "read", counted)
    for name in family.model.text_encoders:
        encoder = Encoder(family.model, name, torch.float32, CPU, family.used_part)
        tokens = [stock.tokens(name, each) for each in PROMPTS]
        ours = encoder.layer_by_layer(partial(family.encode_text, name, encoder.module), tokens)
        expected = [family.encode_text(name, getattr(stock.pipeline, name), each) for each in tokens]
        torch.testing.assert_close(ours, expected, rtol=0, atol=0)
    assert (set(reads.values()), max(present)) == ({1}, 1)


CAPTIONS = [f"toy {number}" for number in range(5)]


def encoded_with_room_for_two_prompts(job, nodes):
    """Also how often this rank read one tensor of T5's, and how many prompts it keeps in memory."""
    world, read, names = World.join(), BaseWeights.read, []
    BaseWeights.read = lambda weights, name, *span: names.append(name) or read(weights, name, *span)
    text.BESIDE_WEIGHTS, text.room_on, text.MEMORY = 100, lambda device: 400, 3 * 64 * 16 * 4
    if nodes > 1:
        world = dataclasses.replace(world, local_rank=0)
        job = job.model_copy(update={"cache_dir": job.cache_dir / str(world.rank)})
    family = family_for(job.model, job.settings)
    prompts = text.Prompts(job, family, Runtime(world, nodes, threading.Event()), CAPTIONS)
    encoded, reads = prompts(CAPTIONS), names.count("text_encoder_2.encoder.block.1.layer.0.SelfAttention.q.weight")
    return encoded, reads, prompts._caches[1].get.cache_info().currsize


@pytest.mark.parametrize(("nodes", "passes"), [(1, [3, 0]), (2, [2, 1])])
def test_an_encoder_that_does_not_fit_is_read_by_one_rank_of_each_node(settings, miniature, nodes, passes):
    ranks = on_ranks(2, encoded_with_room_for_two_prompts, job_for(2, **settings()), nodes)
    encoded, reads, kept = zip(*ranks, strict=True)
    expected = {f"text/{key}": value for key, value in Stock.load(miniature("flux")).encode(CAPTIONS).items()}
    torch.testing.assert_close(encoded, (expected, expected), rtol=0, atol=1e-6)
    assert list(reads) == passes
    assert 0 < kept[0] * expected["text/states"][0].nbytes <= 3 * 64 * 16 * 4 < expected["text/states"].nbytes


def encoded_with_room_on_disk(job, free, by_layer):
    """Only the second rank's node is short of it. Returns the refusal, and how many of T5's answers were written."""
    world = dataclasses.replace(World.join(), local_rank=0)
    job = job.model_copy(update={"cache_dir": job.cache_dir / str(world.rank)})
    if by_layer:
        text.BESIDE_WEIGHTS, text.room_on = 100, lambda device: 1000
    if world.rank:
        scratch.shutil.disk_usage = lambda folder: SimpleNamespace(total=10**9, free=free)
    with pytest.raises(BadInput) as refusal:
        family, captions = family_for(job.model, job.settings), map(str, range(30))
        text.Prompts(job, family, Runtime(world, 2, threading.Event()), captions)
    return str(refusal.value), sorted(len(list(folder.iterdir())) for folder in job.cache_dir.glob("text/*/"))


@pytest.mark.families
@pytest.mark.parametrize(("by_layer", "written"), [(False, 16), (True, 20)])
def test_captions_that_would_fill_a_nodes_disk_are_refused_after_a_few(settings, by_layer, written):
    """There is room for all of CLIP's answers, and for five of T5's."""
    first, second = on_ranks(2, encoded_with_room_on_disk, job_for(2, **settings()), 5 * 64 * 16 * 4, by_layer)
    assert first == second
    assert re.search(rf"{30 - written} more prompts \(text_encoder_2\) needs .*--work_dir", first[0])
    assert first[1] == [written, 30]
