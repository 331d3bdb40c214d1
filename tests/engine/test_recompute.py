"""Recomputed blocks under the real compiler: the gradient of plain autograd, from fewer products."""

import pytest
import torch
from torch import nn

from tests.harness import master_weights, on_ranks, train
from trainer.engine import recompute
from trainer.engine.recompute import compile_recomputed, recomputed
from trainer.families.fused.products import empty_product, sum_of_products

pytestmark = pytest.mark.families


class Block(nn.Module):
    def __init__(self, ending):
        super().__init__()
        self.first, self.last, self.ending = nn.Linear(8, 16), nn.Linear(16, 8), ending
        self.gate = nn.Parameter(torch.randn(8), requires_grad=ending == "a trained gate")

    def forward(self, tokens):
        hidden = self.first(tokens)
        if self.ending == "a graph of its own":
            torch._dynamo.graph_break()
        hidden = hidden.tanh()
        if self.ending == "our op":
            return tokens + self.gate * Summed.apply(hidden, self.last.weight.detach())
        return tokens + self.gate * self.last(hidden)


class Summed(torch.autograd.Function):
    @staticmethod
    def forward(ctx, hidden, weight):
        ctx.save_for_backward(weight)
        return sum_of_products([hidden], [weight.T], None)

    @staticmethod
    def backward(ctx, gradient):
        return gradient @ ctx.saved_tensors[0], None


def poison_what_is_skipped():
    recompute.empty_product = lambda *operands: empty_product(*operands).fill_(torch.nan)


def gradients_and_products(ending):
    poison_what_is_skipped()
    torch.manual_seed(0)
    block, tokens = Block(ending), torch.randn(4, 8, requires_grad=True)
    compiled = compile_recomputed(block.forward)

    def run(forward):
        loss = forward(forward(tokens)).square().sum()
        with torch.profiler.profile() as profiler:
            gradients = torch.autograd.grad(loss, [tokens, block.first.weight])
        return gradients, sum(event.name in ("aten::mm", "aten::addmm") for event in profiler.events())

    run(compiled)
    return run(block), run(compiled), run(lambda each: recomputed(compiled, each, draws_random_numbers=False))


@pytest.mark.parametrize(
    ("ending", "repeated"), [("a layer", 1), ("our op", 1), ("a trained gate", 2), ("a graph of its own", 2)]
)
def test_only_the_products_that_the_gradient_needs_are_repeated(ending, repeated):
    (((plain, _), (_, when_kept), (gradients, products)),) = on_ranks(1, gradients_and_products, ending)
    torch.testing.assert_close(gradients, plain)
    assert products - when_kept == 2 * repeated


def test_a_lora_with_compiled_and_recomputed_blocks_is_the_plain_one(settings):
    job = {"rank": 4, "max_train_steps": 3, "adam_epsilon": 1e-4, "learning_rate": 1e-2}
    plain = train(**settings(name="plain", **job, compile="off"))
    fast = train(**settings(**job, compile="on", gradient_checkpointing=True), before=poison_what_is_skipped)
    torch.testing.assert_close(master_weights(fast), master_weights(plain), rtol=0, atol=5e-5)
