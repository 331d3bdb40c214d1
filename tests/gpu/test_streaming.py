"""Streaming over a real bus changes no bit, whichever of the two streams lags."""

import pytest
import torch

from tests.engine.test_blockwise import ADAFACTOR, BLOCKWISE, eager_and_compiled_updates
from tests.engine.test_quantised import assert_every_fp8_code_decodes_alike
from tests.engine.test_streaming import LORA, PREVIEWS, STREAMED, assert_same_run
from tests.harness import on_ranks, train
from trainer.engine import quantised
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
    [
        {"compile": "off", "fp8_base": False},
        {"compile": "off", "base_precision": "nf4"},
        {"compile": "on", "fp8_base": True},
        {"compile": "on", "base_precision": "int8"},
    ],
    ids=str,
)
def test_streamed_equals_resident_with_previews(settings, tmp_path, options):
    job = LORA | PREVIEWS | options | {"max_train_steps": 4, "validation_steps": 2, "work_dir": str(tmp_path / "work")}
    resident = train(**settings(name="resident", **job), layout={"cuda_graph": False}, before=deterministic)
    streamed = train(**settings(**job, **STREAMED), layout={"streamed_blocks": 99}, before=deterministic)
    assert assert_same_run(streamed, resident)


def test_blocks_that_are_updated_and_sent_back_equal_resident_ones(settings):
    job = ADAFACTOR | PREVIEWS | {"mixed_precision": "no", "compile": "off", "max_grad_norm": 0, "max_train_steps": 4}
    resident = train(**settings(name="resident", **job), before=deterministic)
    streamed = train(**settings(**job, **BLOCKWISE), layout={"streamed_blocks": 99}, before=deterministic)
    assert assert_same_run(streamed, resident)


@pytest.mark.parametrize("optimizer", [{"use_8bit_adam": True}, {"optimizer": "adafactor"}], ids=str)
def test_a_compiled_update_is_the_same_wherever_the_blocks_lie(settings, tmp_path, optimizer):
    job = (
        BLOCKWISE | optimizer | {"stochastic_rounding": True, "max_train_steps": 4, "work_dir": str(tmp_path / "work")}
    )
    few, many = (
        train(**settings(name=str(count), **job), layout={"streamed_blocks": count}, before=deterministic)
        for count in (1, 99)
    )
    assert_same_run(many, few)


def test_adafactors_compiled_update_is_the_eager_one():
    (results,) = on_ranks(1, eager_and_compiled_updates, "cuda")
    torch.testing.assert_close(*results)


def decode_as_on_ampere():
    quantised._is_before_ada = lambda device: True
    assert_every_fp8_code_decodes_alike("cuda", torch.bfloat16)


def test_fp8_is_decoded_exactly_by_the_kernel_that_ampere_gets():
    on_ranks(1, decode_as_on_ampere)
