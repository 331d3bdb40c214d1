import math

import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from trainer.engine.packs import ALIGNMENT, Pack, Partition

SHAPES = st.lists(st.lists(st.integers(1, 24), min_size=1, max_size=3).map(tuple), min_size=1, max_size=6)


@settings(derandomize=True, max_examples=60, deadline=None)
@given(SHAPES, st.integers(1, 7))
def test_the_ranks_shards_put_together_are_the_parameters(shapes, ranks):
    pack = Pack({str(number): shape for number, shape in enumerate(shapes)}, ranks)
    flat = torch.arange(pack.numel, dtype=torch.float32)
    rebuilt = [torch.full((math.prod(shape),), -1.0) for shape in shapes]
    for rank, held in enumerate(flat.chunk(ranks)):
        for shard in Partition(held, pack.window(rank * len(held), len(held))).shards("weight", held):
            assert shard.start % ALIGNMENT == 0
            assert (rebuilt[int(shard.name)][shard.start : shard.stop] == -1).all()
            rebuilt[int(shard.name)][shard.start : shard.stop] = shard.values
    views = pack.unpack(flat)
    assert [tuple(view.shape) for view in views] == shapes
    assert all(torch.equal(view.flatten(), values) for view, values in zip(views, rebuilt, strict=True))
