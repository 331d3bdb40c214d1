"""A quantised base is what numpy makes of the weights, and as exact for small ones as for large ones."""

import re
import shutil
from functools import partial
from statistics import NormalDist

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from tests.harness import job_for, master_weights, metrics, on_ranks, train
from tests.train.test_runtime import one_after_another
from trainer.engine import quantised
from trainer.engine.quantised import CODECS, nf4_levels
from trainer.engine.units import Assembly, Storage
from trainer.plan.memory import encoded_bytes

LORA = {"rank": 4, "learning_rate": 1e-2}


def fp8_in_numpy(rows):
    scales = 2 ** np.ceil(np.log2(np.maximum(abs(rows).max(1, keepdims=True) / 448, 2.0**-24)))
    steps = scales * 2 ** (np.floor(np.log2(np.maximum(abs(rows) / scales, 2.0**-6))) - 3)
    return np.rint(rows / steps) * steps


def int8_in_numpy(rows):
    steps = abs(rows).max(1, keepdims=True) / np.float32(127) + np.float32(2**-24)
    return np.rint(rows / steps) * steps


def nf4_in_numpy(rows):
    quantile, tail = NormalDist().inv_cdf, 31 / 960
    shares = [*np.linspace(tail, 0.5, 8), *np.linspace(0.5, 1 - tail, 9)[1:]]
    levels = np.float32([quantile(share) / quantile(1 - tail) for share in shares])
    candidates = abs(rows).max(1, keepdims=True) * levels
    return np.take_along_axis(candidates, abs(rows[:, :, None] - candidates[:, None]).argmin(2), 1)


def rounded_in_numpy(matrix, codec):
    oracle, row = {"fp8": (fp8_in_numpy, 256), "int8": (int8_in_numpy, 256), "nf4": (nf4_in_numpy, 64)}[codec]
    rows = np.pad(matrix.numpy().ravel(), (0, -matrix.numel() % row)).reshape(-1, row)
    return torch.from_numpy(oracle(rows).ravel()[: matrix.numel()]).view_as(matrix)


def normal(count=2**16):
    return torch.randn(count, generator=torch.Generator().manual_seed(0))


def round_trip(flat, codec):
    return CODECS[codec].decode(*CODECS[codec].encode(flat))


def assert_same_weights(output, expected):
    torch.testing.assert_close(master_weights(output), master_weights(expected), rtol=0, atol=0)


@pytest.mark.parametrize("codec", CODECS)
def test_a_codec_rounds_as_numpy_does(codec, monkeypatch):
    monkeypatch.setattr(quantised, "ROWS_AT_ONCE", 100)
    weights = (normal().view(256, 256) ** 3 * torch.logspace(-9, 2, 256)[:, None]).view(-1)
    weights[512:768] = 0
    assert torch.equal(round_trip(weights, codec), rounded_in_numpy(weights, codec))


def test_the_four_bit_levels_are_those_that_qlora_publishes():
    below = [-1, -0.696193, -0.525073, -0.394917, -0.284441, -0.184773, -0.091050]
    above = [0.079580, 0.160930, 0.246112, 0.337915, 0.440710, 0.562617, 0.722957, 1]
    assert nf4_levels().tolist() == pytest.approx([*below, 0, *above], abs=1e-6)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
@pytest.mark.parametrize("codec", CODECS)
def test_the_planner_counts_the_bytes_that_a_codec_keeps(codec, dtype):
    codes, scales, *_ = CODECS[codec].encode(normal().to(dtype))
    assert codes.nbytes + scales.nbytes == 2**16 * encoded_bytes(codec, dtype.itemsize)


@pytest.mark.parametrize("codec", CODECS)
def test_decoding_is_one_graph(codec):
    encoded, decode = CODECS[codec].encode(normal().bfloat16()), CODECS[codec].decode
    assert torch.equal(torch.compile(decode, fullgraph=True, backend="aot_eager")(*encoded), decode(*encoded))


def assert_every_fp8_code_decodes_alike(device, dtype):
    """Under every scale that encoding gives, and down to the sign of zero."""
    finite = [code for code in range(256) if code % 128 != 127]
    scales = torch.arange(quantised.LEAST_EXPONENT, 8.0, device=device).exp2().to(dtype)[:, None]
    codes = torch.tensor([[*finite, 0, 0]] * len(scales), dtype=torch.uint8, device=device).view(quantised.FP8)
    decoded = quantised.decode_in_one_pass(CODECS["fp8"], codes, scales)
    assert torch.equal(decoded.view(torch.uint8), (codes.float() * scales).to(dtype).view(-1).view(torch.uint8))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32], ids=str)
def test_before_ada_the_compiler_is_shown_no_fp8(monkeypatch, dtype):
    graphs = []

    def backend(graph, inputs):
        graphs.append(graph.print_readable(print_output=False))
        return graph

    monkeypatch.setattr(quantised, "_is_before_ada", lambda device: True)
    monkeypatch.setattr(quantised, "_compiled", partial(torch.compile, backend=backend, fullgraph=True, dynamic=False))
    assert_every_fp8_code_decodes_alike("cpu", dtype)
    (graph,) = graphs
    assert "e4m3" not in graph


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("deviation", [20, 0.02, 0.005, 0.002])
@pytest.mark.parametrize(("codec", "expected"), [("fp8", 0.026), ("int8", 0.007), ("nf4", 0.092)])
def test_the_error_does_not_depend_on_the_size_of_the_weights(codec, expected, deviation, dtype):
    weights = (deviation * normal()).to(dtype)
    weights[:256] = 0
    error = (round_trip(weights, codec).float() - weights).norm() / weights.float().norm()
    assert error == pytest.approx(expected, abs=0.002)


def test_fp8_keeps_a_plain_fp8_files_weights_and_rounds_a_scaled_ones_again():
    weights = 0.02 * normal()
    plain = weights.to(quantised.FP8).bfloat16()
    assert torch.equal(round_trip(plain, "fp8"), plain)
    scale = weights.abs().max() / 448
    scaled = ((weights / scale).to(quantised.FP8).float() * scale).bfloat16()
    stored = (scaled, round_trip(scaled, "fp8"), round_trip(scaled, "int8"))
    errors = [(each - weights).norm() / weights.norm() for each in stored]
    assert errors[0] < errors[2] < 1.1 * errors[0] < errors[1]


@pytest.mark.parametrize("codec", CODECS)
def test_a_stopped_and_resumed_run_equals_one_on_a_base_that_numpy_rounded(settings, miniature, tmp_path, codec):
    """Only the blocks' matrices are rounded there, so norms, biases and the ends are exact here."""
    folder = shutil.copytree(miniature("flux"), tmp_path / "model")
    (file,) = (folder / "transformer").glob("*.safetensors")
    tensors = {name: tensor.clone() for name, tensor in load_file(file).items()}
    for name, tensor in tensors.items():
        if re.match(r"(single_)?transformer_blocks", name) and tensor.ndim > 1:
            tensors[name] = rounded_in_numpy(tensor, codec)
    save_file(tensors, file)
    expected = train(**settings(name="numpy", pretrained_model_name_or_path=str(folder), **LORA))

    job = settings(base_precision=codec, **LORA)
    assert len(metrics(train(**job, stop_at=1))) < 3
    assert_same_weights(train(**job), expected)


def test_a_table_of_biases_such_as_krea_2s_stays_exact():
    block = torch.nn.Linear(4, 4)
    block.scale_shift_table = torch.nn.Parameter(torch.ones(6, 4))
    storage = Storage(torch.device("cpu"), torch.float32, CODECS["nf4"], 1, {})
    (unit,) = Assembly({"model": torch.nn.Sequential(block).requires_grad_(False)}, str, None, storage).blocks
    assert unit.packs["quantised"].names == ("model.0.weight",)


def test_a_checkpoint_resumes_under_every_other_codec(settings):
    """Each attempt takes a step at no rate, so it must end with the very weights that the one before left."""
    output = train(**settings(**LORA, base_precision="nf4", max_train_steps=2))
    begun = master_weights(output)
    for steps, codec in enumerate(["int8", "fp8", "auto"], 3):
        train(**settings(rank=4, learning_rate=1e-30, base_precision=codec, max_train_steps=steps))
        torch.testing.assert_close(master_weights(output), begun, rtol=0, atol=1e-20)
    assert [row["step"] for row in metrics(output)] == [1, 2, 3, 4, 5]


def test_a_worker_does_not_reuse_a_base_in_another_codec(settings):
    jobs = [job_for(**settings(name=codec, base_precision=codec, **LORA)) for codec in ("int8", "nf4")]
    on_ranks(1, one_after_another, jobs)
    assert_same_weights(jobs[1].settings.output_dir, train(**settings(base_precision="nf4", **LORA)))


def test_a_loras_gradient_survives_small_value_weights(settings, miniature, tmp_path):
    """Values shrink and their output layers grow, which leaves the model's function as it was."""
    folder = shutil.copytree(miniature("flux"), tmp_path / "model")
    (file,) = (folder / "transformer").glob("*.safetensors")
    factors = {"to_v.": 1 / 256, "add_v_proj.": 1 / 256, "to_out.0.weight": 256, "to_add_out.weight": 256}
    tensors = {name: tensor.clone() for name, tensor in load_file(file).items()}
    for name, tensor in tensors.items():
        for part, factor in factors.items():
            tensor *= factor if name.startswith("transformer_blocks") and part in name else 1
    save_file(tensors, file)

    def gradient(name, **options):
        job = settings(name=name, pretrained_model_name_or_path=str(folder), rank=4, max_train_steps=1, **options)
        moments = master_weights(train(**job, max_grad_norm=0), "exp_avg")
        return torch.cat([moments[name].flatten() for name in sorted(moments)])

    exact = gradient("exact")
    assert 0 < (gradient("fp8", fp8_base=True) - exact).norm() < 0.25 * exact.norm()
