"""Each way around a library, with a test that fails without it."""

import math
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch.multiprocessing.reductions import StorageWeakRef

from tests.harness import job_for, metrics, on_ranks, train
from tests.train.oracle import batches_of
from trainer.engine import kernels
from trainer.engine.build import build_engine
from trainer.engine.world import GLOO_TIMEOUT
from trainer.families.model import family_for
from trainer.models.weights import BaseWeights
from trainer.train.memory import allocator_settings
from trainer.train.model import TrainingModel


def gradient_strides_reaching_attention(cache):
    kernels.choose_kernels(cache, allow_tf32=False)
    strides, attend = [], kernels._attention

    def watched(*arguments):
        output = attend(*arguments)
        output.register_hook(lambda gradient: strides.append(gradient.stride()))
        return output

    kernels._attention = watched
    query = torch.randn(1, 2, 8, 4, requires_grad=True)
    for followers in ([], [torch.zeros(1, 8, 32)]):  # as in Flux's double blocks, and in its single ones
        output = F.scaled_dot_product_attention(query, query, query).transpose(1, 2).flatten(2)
        joined = torch.cat([output, *followers], dim=2)
        joined.backward(torch.ones_like(joined))
    return strides


def test_attention_gets_its_gradient_in_one_layout(tmp_path):
    ((double, single),) = on_ranks(1, gradient_strides_reaching_attention, tmp_path)
    assert double == single


def watch_a_sharded_model(job):
    """How much each rank reads, and how many gathered blocks outlive the forward pass."""
    batches, networks = batches_of(job), TrainingModel(job, family_for(job.model, job.settings))
    engine = build_engine(job, batches._runtime.world, networks.family, networks.components, networks.losses, {})
    base, reads = BaseWeights(job.model), []

    class Counted:
        def read(self, name, start, stop):
            reads.append(stop - start)
            return base.read(name, start, stop)

    engine.load_trained(Counted())
    gathered = []
    for unit in engine.assembly.blocks:
        unit.register_forward_pre_hook(lambda unit, _: gathered.append(StorageWeakRef(unit.trained.untyped_storage())))
    loss = engine.assembly(batches.at(0)[0].tensors)[0]
    alive = sum(not storage.expired() for storage in gathered)
    return sum(reads), sum(map(math.prod, engine.shapes().values())), len(gathered), alive, loss.requires_grad


def test_ranks_read_each_weight_once_and_free_gathered_blocks_before_the_backward_pass(settings):
    job = job_for(2, **settings(zero_stage=3), layout={"keep_gathered": False})
    (first, total, blocks, alive, differentiable), (second, *_) = on_ranks(2, watch_a_sharded_model, job)
    assert first + second == total
    assert max(first, second) < 0.6 * total
    assert (blocks, differentiable) == (4, True)
    assert alive <= 1  # gloo may still hold the output of its last collective


def load_an_op_that_was_not_built():
    from deepspeed.ops.op_builder import CPUAdamBuilder

    CPUAdamBuilder().load()


def test_deepspeed_cannot_compile():
    with pytest.raises(RuntimeError, match="compiles none"):
        on_ranks(1, load_an_op_that_was_not_built)


def hide_the_compiler():
    torch._inductor.config.cpp.cxx = (None, "no-such-compiler")


def test_training_goes_on_uncompiled_where_torch_cannot_compile(settings):
    eager = metrics(train(**settings(name="eager")))
    fallen_back = metrics(train(**settings(compile="on"), before=hide_the_compiler))
    assert [row["loss"] for row in fallen_back] == [row["loss"] for row in eager]


def graphs_compiled(job):
    graphs, compile_function = [], torch.compile
    torch.compile = partial(compile_function, backend=lambda graph, inputs: graphs.append(graph) or graph)
    batches, networks = batches_of(job), TrainingModel(job, family_for(job.model, job.settings))
    engine = batches._runtime.load_engine(job, networks)
    graphs.clear()
    engine.step(1, batches.at(0), {job.model.denoiser: 0.0})
    return len(graphs)


@pytest.mark.families
def test_the_first_block_of_a_kind_needs_no_graph_of_its_own(settings):
    assert on_ranks(1, graphs_compiled, job_for(**settings(rank=4, compile="on"))) == [2]


def blocks_with_a_backward_pass(job):
    torch.compile = lambda forward, **_: forward
    batches, networks, found = batches_of(job), TrainingModel(job, family_for(job.model, job.settings)), []
    engine = batches._runtime.load_engine(job, networks)
    for unit in engine.assembly.blocks:
        unit.register_forward_hook(lambda unit, inputs, outputs: found.append(outputs[1].requires_grad))
    engine.assembly(batches.at(0)[0].tensors)
    return found


def test_compiled_blocks_before_the_first_adapter_have_no_backward_pass(settings):
    job = job_for(**settings(rank=4, compile="on", lora_layers="single_transformer_blocks.1.attn.to_q"))
    assert on_ranks(1, blocks_with_a_backward_pass, job) == [[False, False, False, True]]


def allocator_settings_in_force():
    torch._C._accelerator_setAllocatorSettings(allocator_settings())
    return torch._C._accelerator_getAllocatorSettings()


def test_a_users_allocator_settings_come_after_ours(monkeypatch):
    monkeypatch.setenv("PYTORCH_ALLOC_CONF", "max_split_size_mb:128")
    assert on_ranks(1, allocator_settings_in_force) == ["pinned_max_round_threshold_mb:64,max_split_size_mb:128"]


def timeout_of_deepspeeds_group(job):
    runtime = batches_of(job)._runtime
    engine = runtime.load_engine(job, TrainingModel(job, family_for(job.model, job.settings)))
    group = engine._zero.dp_process_group
    return group is torch.distributed.group.WORLD, group._get_backend(runtime.world.device).options._timeout


def test_the_group_that_deepspeed_clones_has_our_timeout(settings):
    assert on_ranks(1, timeout_of_deepspeeds_group, job_for(**settings(zero_stage=2))) == [(False, GLOO_TIMEOUT)]
