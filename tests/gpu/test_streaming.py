"""Streaming over a real bus changes no bit, whichever of the two streams lags."""

import pytest
import torch

from tests.engine.test_streaming import LORA, PREVIEWS, STREAMED, assert_same_run
from tests.harness import on_ranks, train
from trainer.engine.streaming import Streamer, pinned_zeros

MILLISECOND = 2_000_000
"""In cycles, roughly."""


def sums_under_lag():
    """Blocks of 96 MiB take longer to copy than to add up, unless the computing stream dawdles."""
    device = torch.device("cuda", 0)
    blocks = [(pinned_zeros((3 * 2**23,), torch.int32, device).fill_(index),) for index in range(4)]
    streamer, order, sums = Streamer(device), 3 * [0, 1, 2, 3, 3, 2, 1, 0] + 3 * [0, 1, 2, 3], []
    for lag in (0, 10 * MILLISECOND):
        for index in order:
            (copy,) = streamer.fetch(blocks[index])
            torch.cuda._sleep(lag)
            sums.append((copy != index).sum())
            del copy
            torch.full_like(blocks[0][0], -1, device=device)  # takes the memory that was just freed
    is_pinned = blocks[0][0].is_pinned()
    del blocks, streamer
    return is_pinned, torch.stack(sums).tolist()


def test_no_block_is_read_early_or_overwritten():
    ((is_pinned, wrong),) = on_ranks(1, sums_under_lag)
    assert is_pinned
    assert not any(wrong)


def deterministic():
    """The fast attention kernels add their gradients up in any order."""
    for name in ("flash", "mem_efficient", "cudnn"):
        getattr(torch.backends.cuda, f"enable_{name}_sdp")(False)
    torch.backends.cudnn.deterministic = True


@pytest.mark.parametrize(
    "options",
    [{"compile": "off"}, {"compile": "off", "base_precision": "nf4"}, {"compile": "on", "fp8_base": True}],
    ids=str,
)
def test_streamed_equals_resident_with_previews(settings, tmp_path, options):
    job = LORA | PREVIEWS | options | {"max_train_steps": 4, "validation_steps": 2, "work_dir": str(tmp_path / "work")}
    resident = train(**settings(name="resident", **job), layout={"cuda_graph": False}, before=deterministic)
    streamed = train(**settings(**job, **STREAMED), layout={"streamed_blocks": 99}, before=deterministic)
    assert assert_same_run(streamed, resident)
