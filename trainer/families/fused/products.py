"""Matrix products that are each added to the one before as they are written."""

import torch
import torch.nn.functional as F
from torch import Tensor


@torch.library.custom_op("dreamfleet::sum_of_products", mutates_args=())
def sum_of_products(lefts: list[Tensor], rights: list[Tensor], bias: Tensor | None) -> Tensor:
    """Opaque to the compiler, which would write each product out and add them up afterwards."""
    total = F.linear(lefts[0], rights[0].T, bias)
    for left, right in zip(lefts[1:], rights[1:], strict=True):
        total.addmm_(left, right)
    return total


def empty_product(lefts: list[Tensor], rights: list[Tensor], bias: Tensor | None) -> Tensor:
    return lefts[0].new_empty(len(lefts[0]), rights[0].shape[1])


sum_of_products.register_fake(empty_product)
