"""Each path that only a GPU takes, against the plain one."""

from pathlib import Path

import diffusers
import numpy as np
import pytest
import torch
import torch.nn.functional as F
from PIL import Image
from torch.nn.attention import SDPBackend, sdpa_kernel

from tests.engine.test_fused_unet import TOLERANCES, assert_kernels_are_right
from tests.families.test_fused import FUSED
from tests.gpu.nodes import without_tf32
from tests.harness import job_for, master_weights, metrics, on_ranks, train
from tests.train.oracle import draw, stock_pipeline
from tests.train.test_runtime import engines_built
from trainer.base.seeds import derive_seed
from trainer.engine import kernels
from trainer.engine.base import Engine
from trainer.models.layout import LORA_FILE
from trainer.report.journal import read_rows
from trainer.state.output import PREVIEWS
from trainer.train import stock

EXACT = {"mixed_precision": "no", "adam_epsilon": 1e-4, "max_train_steps": 5, "gradient_accumulation_steps": 2}
TEXT_TO_IMAGE = ("sd", "sdxl", "sd3", "flux", "flux2", "flux2-dev", "chroma", "krea2", "qwen-image", "z-image")


def losses(output):
    return [row["loss"] for row in metrics(output)]


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("sd", {"compile": "auto", "layout": {"cuda_graph": True}}),
        ("sd", {"compile": "auto", "layout": {"cuda_graph": True, "recompute": 0.5}, "train_text_encoder": True}),
        ("sdxl", {"compile": "auto", "layout": {"cuda_graph": True}, "train_text_encoder": True, "rank": 4}),
        ("sdxl", {"compile": "auto", "layout": {"cuda_graph": True, "recompute": 0.5}, "train_batch_size": 2}),
        ("sdxl", {"compile": "on", "layout": {"cuda_graph": True, "recompute": 0.5}, "rank": 4}),
        ("sdxl", {"compile": "auto", "zero_stage": 3, "layout": {"keep_gathered": False}}),
        ("sd3", {"compile": "auto", "layout": {"cuda_graph": True}, "rank": 4}),
        ("flux2", {"compile": "auto", "layout": {"cuda_graph": True}}),
        ("flux", {"compile": "on", "layout": {"cuda_graph": True, "recompute": 0.5}, "rank": 4}),
        ("flux", {"compile": "auto", "layout": {"cuda_graph": True}, "rank": 4, "use_aspect_ratio_buckets": True}),
        ("flux", {"compile": "auto", "layout": {"cuda_graph": True}, "train_batch_size": 2}),
        ("sd3", {"compile": "on", "layout": {"cuda_graph": True}, "rank": 4}),
        ("flux", {"compile": "on", "zero_stage": 3, "layout": {"keep_gathered": False, "recompute": 0.5}}),
        *((kind, {"compile": "auto", "rank": 4}) for kind in FUSED),
        ("sd", {"zero_stage": 1}),
        ("sd", {"zero_stage": 2, "offload_optimizer_device": "cpu", "train_text_encoder": True}),
        ("flux", {"zero_stage": 3, "offload_param_device": "cpu", "rank": 4}),
    ],
    ids=str,
)
def test_a_fast_path_trains_the_plain_weights(settings, kind, options):
    deciding = ("rank", "train_text_encoder", "use_aspect_ratio_buckets", "train_batch_size")
    shared = EXACT | {name: options[name] for name in deciding if name in options}
    plain = train(**settings(kind, "plain", **shared, compile="off"), before=without_tf32)
    fast = train(**settings(kind, "fast", **shared | {"compile": "off"} | options), before=without_tf32)
    assert losses(fast) == pytest.approx(losses(plain), rel=1e-3)
    torch.testing.assert_close(master_weights(fast), master_weights(plain), rtol=0, atol=5e-5)


@pytest.mark.parametrize(
    "options",
    [
        {"mixed_precision": "fp16"},
        {"mixed_precision": "fp16", "zero_stage": 2, "offload_optimizer_device": "cpu"},
        {"use_8bit_adam": True, "stochastic_rounding": True},
        {"validation_prompt": ("sks",), "validation_steps": 4, "dino_model": "none", "clip_model": "none"},
    ],
    ids=str,
)
def test_lower_precision_follows_the_fp32_loss_through_a_restart(settings, options):
    job = {"max_train_steps": 12, "learning_rate": 1e-4}
    exact = train(**settings("sd", "exact", **job, mixed_precision="no", compile="off"))
    train(**settings("sd", **job, **options), stop_at=6)
    assert losses(train(**settings("sd", **job, **options))) == pytest.approx(losses(exact), rel=0.1)


@pytest.mark.parametrize(
    "trade", [{"fp8_base": True}, {"fp8_matmul": True}, {"base_precision": "int8", "compile": "on"}], ids=str
)
def test_eight_bits_follow_the_bf16_loss(settings, trade):
    job = {"rank": 4, "max_train_steps": 8, "learning_rate": 1e-2}
    exact = losses(train(**settings(name="exact", **job, compile="off")))
    assert exact != losses(train(**settings(**job, **trade))) == pytest.approx(exact, rel=0.1)


@pytest.mark.parametrize(("kind", "compiles"), [*((kind, "auto") for kind in TEXT_TO_IMAGE), ("flux", "on")])
def test_previews_are_the_pictures_of_the_stock_pipeline(settings, kind, compiles):
    """Through graphs and fused or compiled blocks, whose weights have changed since they were recorded."""
    previews = {"validation_prompt": ("sks",), "num_validation_images": 2, "dino_model": "none", "clip_model": "none"}
    job = settings(kind, **EXACT, **previews, rank=4, learning_rate=1e-2, compile=compiles)
    output = train(**job, before=without_tf32)
    first, last = (np.array(Image.open(output / f"samples/step-{step:06}/0-1.png"), int) for step in (0, 5))

    resolved, pipeline = job_for(**job), stock_pipeline(job["pretrained_model_name_or_path"])
    pipeline.load_lora_weights(output)
    guidance = resolved.model.spec.guidance_arguments(resolved.settings.validation_guidance_scale)
    expected = np.array(draw(pipeline, "sks", derive_seed(0, "preview", 1), output_type="pil", **guidance), int)
    assert abs(last - expected).max() <= 1 < abs(last - first).max()


def test_a_unets_recorded_loss_at_fixed_noise_is_the_plain_one(settings):
    """The graph is replayed on other photos and noise, and after the weights have changed."""
    previews = {"validation_prompt": ("sks",), "num_validation_images": 1, "dino_model": "none", "clip_model": "none"}
    job = EXACT | previews | {"rank": 4, "learning_rate": 1e-2}
    outputs = (
        train(**settings("sdxl", name, **job, layout={"cuda_graph": name == "recorded"}), before=without_tf32)
        for name in ("plain", "recorded")
    )
    plain, recorded = ([row["scores"]["fixed_noise_loss"] for row in read_rows(each / PREVIEWS)] for each in outputs)
    assert plain[0] != pytest.approx(plain[1], rel=1e-3)
    assert recorded == pytest.approx(plain, rel=1e-4)


def in_a_batch(jobs):
    without_tf32()
    return engines_built(jobs)


def test_a_batchs_second_run_replays_the_graphs_of_its_first_and_equals_its_own_run(settings):
    previews = {"validation_prompt": ("sks",), "num_validation_images": 1, "dino_model": "none", "clip_model": "none"}
    first = EXACT | previews | {"rank": 4}
    second = first | {"instance_prompt": "a cat", "seed": 7}
    jobs = [job_for(**settings(name=name, **each)) for name, each in {"first": first, "second": second}.items()]
    assert on_ranks(1, in_a_batch, jobs) == [[jobs[0].settings.output_dir]]

    outputs = Path(jobs[1].settings.output_dir), train(**settings(name="alone", **second), before=without_tf32)
    torch.testing.assert_close(*map(master_weights, outputs), rtol=0, atol=5e-5)
    ours, expected = (np.array(Image.open(each / "samples/step-000005/0-0.png"), int) for each in outputs)
    assert abs(ours - expected).max() <= 1


def sampled_and_stock(job, room):
    stock.ROOM_FOR_WEIGHTS = room / torch.cuda.mem_get_info()[0]
    lora, guidance = Path(job.settings.output_dir, LORA_FILE), job.settings.validation_guidance_scale
    sampler = stock.StockSampler(job.model, lora, job.settings)
    pipeline = diffusers.DiffusionPipeline.from_pretrained(job.model.path, torch_dtype=torch.bfloat16).to("cuda")
    pipeline.load_lora_weights(lora)
    options = job.model.spec.guidance_arguments(guidance) | {"output_type": "pil"}
    ours = [np.array(sampler.draw("sks", seed, (32, 32), 2, guidance), int) for seed in (0, 1)]
    return ours, [np.array(draw(pipeline, "sks", seed, **options), int) for seed in (0, 1)]


@pytest.mark.parametrize(("kind", "room"), [*((kind, 2**33) for kind in TEXT_TO_IMAGE), ("flux", 1)])
def test_sample_draws_what_the_stock_pipeline_does(settings, kind, room):
    job = settings(kind, rank=4, learning_rate=1e-2)
    train(**job)
    ((ours, expected),) = on_ranks(1, sampled_and_stock, job_for(**job), room)
    assert abs(ours[1] - expected[1]).mean() < 0.1 * abs(expected[0] - expected[1]).mean()


def refused_beyond_the_cap(job):
    stock.StockSampler(job.model, None, job.settings).draw("sks", 0, (32, 32), 2, 1)
    with pytest.raises(torch.OutOfMemoryError):
        torch.empty(2**29, dtype=torch.uint8, device="cuda")


def test_sample_keeps_within_gpu_memory(settings):
    on_ranks(1, refused_beyond_the_cap, job_for(**settings(rank=4, gpu_memory=1.2)))


def forbid_waiting_for_the_gpu():
    take_step = Engine.step

    def strict_step(engine, step, *arguments):
        torch.cuda.set_sync_debug_mode("error" if step > 2 else "default")
        try:
            return take_step(engine, step, *arguments)
        finally:
            torch.cuda.set_sync_debug_mode("default")

    Engine.step = strict_step


@pytest.mark.parametrize(("kind", "options"), [("flux", {"rank": 4}), ("sd", {"mixed_precision": "fp16"})], ids=str)
def test_a_step_never_waits_for_the_gpu(settings, kind, options):
    output = train(**settings(kind, **options, max_train_steps=5, compile="off"), before=forbid_waiting_for_the_gpu)
    assert len(metrics(output)) == 5


@pytest.mark.parametrize("dtype", TOLERANCES, ids=str)
def test_the_unets_kernels_have_torchs_outputs_and_gradients(dtype):
    assert_kernels_are_right("cuda", dtype)


def attention_gradients(cache):
    kernels.choose_kernels(cache, allow_tf32=False)

    def loss(query, followers):
        heads = query.transpose(1, 2)
        output = F.scaled_dot_product_attention(heads, heads, heads).transpose(1, 2).flatten(2)
        return torch.cat([output, *followers], dim=2).float().sin().sum()

    query = torch.randn(1, 1024, 8, 128, device="cuda", dtype=torch.bfloat16, requires_grad=True)
    cases = ([], [query.new_zeros(1, 1024, 4096)])  # as in Flux's double blocks, and in its single ones
    found = []
    for backend, function in [
        (SDPBackend.FLASH_ATTENTION, loss),
        (SDPBackend.CUDNN_ATTENTION, loss),
        (SDPBackend.CUDNN_ATTENTION, torch.compile(loss, dynamic=False)),
    ]:
        with sdpa_kernel(backend):
            found.append(torch.stack([torch.autograd.grad(function(query, each), query)[0] for each in cases]).cpu())
    return found


def test_cudnn_attention_has_the_gradients_of_flash_attention(tmp_path):
    ((flash, *cudnn),) = on_ranks(1, attention_gradients, tmp_path)
    for gradients in cudnn:
        assert (gradients.float() - flash.float()).norm() < 0.02 * flash.float().norm()
