"""Running a block again for its backward pass, less the products that lead to nothing but its result.

The backward pass needs what a block saved on the way, and a third of its arithmetic comes after the last of that. A
compiled block runs as a whole, so those products are found in its graph, and do nothing the second time.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor
from torch._inductor.custom_graph_pass import CustomPartitionerFn, get_hash_for_files
from torch.fx import GraphModule, Node
from torch.utils._pytree import tree_map_only
from torch.utils.checkpoint import checkpoint

from ..families.fused.products import empty_product, sum_of_products

aten, ours = torch.ops.aten, torch.ops.dreamfleet

_is_recomputing = ContextVar("is_recomputing", default=False)


def recomputed(function: Callable[..., Any], *args: Any, draws_random_numbers: bool) -> Any:
    options: dict[str, Any] = {"use_reentrant": False, "preserve_rng_state": draws_random_numbers}
    return checkpoint(function, *args, context_fn=lambda: (nullcontext(), _recomputing()), **options)


@contextmanager
def _recomputing() -> Iterator[None]:
    token = _is_recomputing.set(True)
    try:
        yield
    finally:
        _is_recomputing.reset(token)


def compile_recomputed(forward: Callable[..., Any]) -> Callable[..., Any]:
    """It serves blocks that are not recomputed as well, so that all of a kind still share one graph."""

    def marked(*args: Any, **kwargs: Any) -> Any:
        outputs = forward(*args, **kwargs)
        return tree_map_only(Tensor, _as_result, outputs) if torch.is_grad_enabled() else outputs

    return torch.compile(marked, dynamic=False, options=_OPTIONS)


@torch.library.custom_op("dreamfleet::as_result", mutates_args=())
def _as_result(tensor: Tensor) -> Tensor:
    """Marks what a block returns. A graph's other outputs may feed a next graph, if the compiler split the block."""
    return tensor.clone()


_as_result.register_fake(lambda tensor: torch.empty_like(tensor))
_as_result.register_autograd(lambda ctx, gradient: gradient)


class _Partitioner(CustomPartitionerFn):
    """Divides a block into its two passes as the compiler would, and so learns what the first one saves."""

    def __call__(
        self, gm: GraphModule, joint_inputs: Sequence[object], **kwargs: Any
    ) -> tuple[GraphModule, GraphModule]:
        from torch._functorch.partitioners import min_cut_rematerialization_partition  # it takes a second

        forward, backward = min_cut_rematerialization_partition(gm, joint_inputs, **kwargs)
        unneeded: set[Node] = set()
        for node in reversed(forward.graph.nodes):
            if node.target is ours.as_result.default:
                node.target = aten.clone.default
                unneeded.add(node)
            elif node.users and unneeded.issuperset(node.users):
                unneeded.add(node)
                if operands := _as_sum_of_products(node):
                    node.target, node.args = ours.last_products.default, operands
        forward.recompile()
        return forward, backward

    def uuid(self) -> bytes:
        return get_hash_for_files((__file__,))


_OPTIONS: dict[str, Any] = {"custom_partitioner_fn": _Partitioner()}


def _as_sum_of_products(node: Node) -> tuple[Any, ...] | None:
    if node.target is aten.mm.default:
        return [node.args[0]], [node.args[1]], None
    if node.target is aten.addmm.default and not node.kwargs:
        return [node.args[1]], [node.args[2]], node.args[0]
    return node.args if node.target is ours.sum_of_products.default else None


@torch.library.custom_op("dreamfleet::last_products", mutates_args=())
def _last_products(lefts: list[Tensor], rights: list[Tensor], bias: Tensor | None) -> Tensor:
    return (empty_product if _is_recomputing.get() else sum_of_products)(lefts, rights, bias)


_last_products.register_fake(empty_product)
