"""What the planner makes of the published architectures."""

import json
import logging
import re
import shlex
import shutil
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from packaging.version import Version
from safetensors.torch import save_file

from benchmarks import architectures
from benchmarks.cases import CASES
from trainer import cli
from trainer.base.errors import BadInput
from trainer.cluster.placement import Placement
from trainer.config import Settings
from trainer.engine.units import _divide
from trainer.families import SPECS
from trainer.families.model import family_for
from trainer.job import Job, Layout
from trainer.plan import summary
from trainer.plan.hardware import Hardware
from trainer.plan.memory import GIB
from trainer.plan.prepare import prepare
from trainer.plan.workload import Workload
from trainer.train import stock
from trainer.train.encoders import _layers

MEASURED = json.loads((Path(__file__).parents[2] / "benchmarks" / "results.json").read_text())
FLUX_WEIGHTS = 2 * 11_901_408_320


@pytest.fixture
def plan(full_size, photos, tmp_path):
    def plan(kind, gpu_memory, slots=(1,), instance_data_dir=photos, **changes):
        if SPECS[architectures.FAMILY[kind]].needs_references:
            changes["reference_data_dir"] = [str(shutil.copytree(photos, tmp_path / "before", dirs_exist_ok=True))]
        settings = Settings(
            pretrained_model_name_or_path=changes.pop("pretrained_model_name_or_path", None) or full_size(kind),
            instance_data_dir=str(instance_data_dir),
            instance_prompt="a photo of sks toy",
            output_dir=str(tmp_path / "output"),
            work_dir=str(tmp_path),
            gpu_memory=gpu_memory,
            **changes,
        )
        return prepare(settings, Placement("test", ("host",) * len(slots), slots, 0, "127.0.0.1", 0), weights=False)

    return plan


@pytest.mark.parametrize("name", [name for name in MEASURED if name in CASES])
def test_predicted_memory_is_a_little_above_what_was_measured(plan, tmp_path, monkeypatch, name):
    case, result = CASES[name], MEASURED[name]
    prior = {"with_prior_preservation": True, "class_prompt": "a toy", "class_data_dir": str(tmp_path / "class")}
    prior["num_class_images"] = 1  # so that it draws one at a time, as the benchmarks did
    settings = {"gpu_memory": 139, "dino_model": "none", "clip_model": "none"} | case.settings
    job = plan(case.model, slots=(case.ranks,), **settings | (prior if case.prior else {}))
    layout = Layout(**result["layout"])
    monkeypatch.setattr("trainer.plan.memory.PINS_EXACTLY", Version(result["versions"]["torch"]) >= Version("2.14"))
    predicted = summary.memory(job.model_copy(update={"layout": layout}))
    # Under DeepSpeed the driver also counts freed blocks, which torch's allocator keeps while there is room.
    outside = 0.75 + 0.625 * (case.ranks == 1)  # GiB for the CUDA context, and NCCL, which pretended ranks lack
    needed = result["allocated_gpu_gib"] + outside if layout.zero_stage else result["peak_gpu_gib"]
    assert needed <= predicted["gpu_gib"] <= 1.1 * needed
    assert result["peak_gpu_gib"] <= predicted["gpu_peak_gib"] <= 1.1 * result["peak_gpu_gib"]
    assert result["peak_host_gib"] <= predicted["host_peak_gib" if case.whole else "host_gib"]
    if case.whole and predicted["offloaded_gib"]:
        assert predicted["host_peak_gib"] <= 1.1 * result["peak_host_gib"]


def test_a_smaller_gpu_gives_up_speed_first_and_precision_only_with_a_warning(plan, caplog):
    with caplog.at_level(logging.WARNING):
        roomy, tight = (plan("flux", memory, rank=16).layout for memory in (79, 40))
        streamed = plan("flux", 22, rank=16).layout
        assert "changes the result" not in caplog.text
        small = plan("flux", 22, rank=16, host_memory=8).layout
    assert roomy.recompute == 0 < tight.recompute < 1
    assert (tight.streamed_blocks, small.streamed_blocks) == (0, 0) != (streamed.streamed_blocks, 0)
    assert (tight.frozen_codec, streamed.frozen_codec, small.frozen_codec) == (None, None, "int8")
    assert "stored in int8. This changes the result slightly; --no_fp8_base forbids it" in caplog.text


@pytest.mark.parametrize(("codec", "bits"), [("fp8", 8.0625), ("int8", 8.0625), ("nf4", 4.25)])
def test_a_codec_that_is_asked_for_is_counted_and_logged(plan, caplog, codec, bits):
    with caplog.at_level(logging.INFO):
        job = plan("flux", 79, rank=16, base_precision=codec)
    weights = summary.memory(job)["weights_gib"]
    assert weights * GIB == pytest.approx(FLUX_WEIGHTS * bits / 16, rel=0.03)
    exact = (FLUX_WEIGHTS + 2 * summary.memory(job)["trained_parameters"]) / GIB
    assert f"base in {codec} the weights take {weights:.1f} GiB instead of {exact:.1f}" in caplog.text
    assert "To fit the GPU" not in caplog.text
    assert f"{codec} base" in summary.headline(job)
    assert job.layout.model_dump()["fp8_frozen"] == job.settings.fp8_base == (codec == "fp8")
    assert Job.model_validate_json(job.model_dump_json()).layout == job.layout


def test_a_layout_that_was_stored_with_fp8_frozen_still_means_it():
    assert Layout.model_validate_json('{"fp8_frozen": true}').frozen_codec == "fp8"
    assert Layout.model_validate_json('{"fp8_frozen": false}').frozen_codec is None


@pytest.mark.parametrize("demands", [[], ["--fp8_base"], ["--base_precision", "int8"]])
def test_four_bits_are_never_chosen_but_a_refusal_offers_them(
    full_size, photos, tmp_path, monkeypatch, capsys, demands
):
    monkeypatch.setattr(Hardware, "find", lambda *_, **__: Hardware(1, gpu_memory=12 * GIB, host_memory=6 * GIB))
    flags = ["plan", "--pretrained_model_name_or_path", full_size("flux"), "--instance_data_dir", str(photos)]
    flags += ["--instance_prompt", "sks", "--output_dir", str(tmp_path / "output"), "--work_dir", str(tmp_path)]
    flags += ["--rank", "16", "--json", *demands]
    assert cli.main(flags) == 2
    advice = re.search(r"4 bits would fit: (.*?)\.", capsys.readouterr().err)[1]
    assert cli.main([*flags, *shlex.split(advice)]) == 0
    assert json.loads(capsys.readouterr().out)["layout"]["frozen_codec"] == "nf4"


@pytest.mark.parametrize(
    ("host", "changes", "advice"),
    [
        (24, {}, {"optimizer": "adafactor"}),
        (64, {"gradient_accumulation_steps": 2}, {"gradient_accumulation_steps": 1}),
        (64, {"global_batch_size": 4}, {"gradient_accumulation_steps": 1, "global_batch_size": 1}),
    ],
    ids=str,
)
def test_all_of_flux_on_a_small_host_is_told_what_would_fit(plan, host, changes, advice):
    flags = " ".join(f"--{name} {value}" for name, value in advice.items())
    with pytest.raises(BadInput, match=f"It would fit with {flags}[.]"):
        plan("flux", 22, host_memory=host, **changes)
    assert plan("flux", 22, host_memory=host, **changes | advice).layout.streams


@pytest.mark.parametrize(
    ("host", "side", "obstacle"), [(20, 1024, "not fit the host"), (64, 512, "wait for those copies")]
)
def test_the_planner_says_why_it_gave_up_an_exact_base(plan, caplog, host, side, obstacle):
    with caplog.at_level(logging.INFO):
        plan("flux", 7.3, rank=16, host_memory=host, resolution=side)
    assert f"over PCIe in a step, and {obstacle}." in caplog.text


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"method": "full"}, "--base_precision nf4 needs a LoRA"),
        ({"rank": 4, "zero_stage": 2}, "--base_precision nf4 needs .* ZeRO stage 0"),
        ({"rank": 4, "fp8_matmul": True}, "--fp8_matmul needs .* no --base_precision nf4"),
    ],
)
def test_what_a_codec_cannot_go_with_is_named(plan, changes, cause):
    with pytest.raises(BadInput, match=cause):
        plan("sd15", 79, base_precision="nf4", **changes)


@pytest.mark.parametrize(("codec", "switch"), [("int8", "--fp8_base"), ("fp8", "--no_fp8_base")])
def test_two_answers_on_the_bases_precision_are_refused(settings, capsys, codec, switch):
    flags = [f"--{name}={value}" for name, value in settings(rank=4, base_precision=codec).items()]
    assert cli.main(["plan", *flags, switch]) == 2
    assert f"--base_precision {codec} contradicts {switch}." in capsys.readouterr().err


def test_a_job_that_forbids_eight_bits_and_needs_them_is_offered_int8(plan):
    job = {"rank": 16, "fp8_base": False, "offload_param_device": "none"}
    with pytest.raises(BadInput, match=r"It would fit with --base_precision int8\."):
        plan("flux", 22, **job, host_memory=8)
    assert plan("flux", 22, **job, host_memory=8, base_precision="int8").layout.frozen_codec == "int8"


def test_a_small_host_is_offered_eight_bits_before_four(plan):
    with pytest.raises(BadInput, match=r"Raise that limit\. It would fit with --base_precision int8\.$"):
        plan("flux", 22, rank=16, fp8_base=False, host_memory=7)


@pytest.mark.parametrize("codec", [{"fp8_base": True}, {"base_precision": "fp8"}, {"fp8_base": False}], ids=str)
def test_advice_leaves_the_chosen_codec_alone_if_that_can_fit(plan, codec):
    host = 40 if codec.get("fp8_base") is False else 20
    with pytest.raises(BadInput, match=r"It would fit with --offload_param_device cpu\."):
        plan("flux", 7.3, rank=16, host_memory=host, resolution=512, offload_param_device="none", **codec)


def test_explicit_settings_win(plan):
    assert plan("flux", 22, rank=16, fp8_base=True).layout.frozen_codec == "fp8"
    assert plan("flux", 22, rank=16, fp8_base=False).layout.offload_parameters
    assert plan("sd15", 79, zero_stage=2, gradient_checkpointing=True).layout == Layout(zero_stage=2, recompute=1)


@pytest.mark.parametrize(
    ("kind", "gpu", "host", "codec"),
    [("flux", 7.3, 20, "int8"), ("qwen-image", 22, 28, None), ("flux2-dev", 22, 48, "int8")],
)
def test_a_base_that_does_not_fit_streams_as_few_blocks_as_it_can(plan, caplog, kind, gpu, host, codec):
    with caplog.at_level(logging.INFO):
        job = plan(kind, gpu, rank=16, host_memory=host, resolution=1024)
    layout, memory = job.layout, summary.memory(job)
    assert (layout.zero_stage, layout.frozen_codec, layout.cuda_graph) == (0, codec, False)
    assert memory["gpu_gib"] <= gpu
    assert memory["host_gib"] <= host
    fewer = layout.model_copy(update={"streamed_blocks": layout.streamed_blocks - 1})
    assert summary.memory(job.model_copy(update={"layout": fewer}))["gpu_gib"] > gpu
    assert f"with {2 * memory['offloaded_gib']:.1f} GiB over PCIe" in caplog.text
    assert ("An exact base would keep" in caplog.text) == bool(codec)


def test_the_host_is_charged_for_the_compiler_and_the_scorers_only_if_they_run(plan):
    def host(**changes):
        return summary.memory(plan("flux", 79, rank=16, **{"compile": "off"} | changes))["host_gib"]

    drawing = {"validation_prompt": ("sks",)}
    assert host() == host(**drawing, dino_model="none", clip_model="none") < host(**drawing)
    assert host() < host(compile="auto", max_train_steps=9, optimizer="adafactor") < host(compile="on")


def test_only_a_job_that_draws_keeps_room_to_decode(plan):
    quiet, drawing = (plan("qwen-image", 22, rank=16, validation_prompt=prompts) for prompts in ((), ("sks",)))
    assert quiet.layout.streamed_blocks < drawing.layout.streamed_blocks


@pytest.mark.parametrize("layout", [{}, {"zero_stage": 3, "offload_param_device": "cpu"}], ids=str)
def test_an_assistant_is_counted_whole_on_every_gpu(plan, tmp_path, layout):
    layer = "transformer.transformer_blocks.0.attn.to_q"
    halves = {f"{layer}.lora_A.weight": torch.ones(512, 3072), f"{layer}.lora_B.weight": torch.ones(3072, 512)}
    save_file(halves, file := tmp_path / "assistant.safetensors")
    alone, assisted = (
        summary.memory(plan("flux", 79, (2,), rank=16, assistant_lora_name_or_path=each, **layout))["weights_gib"]
        for each in (None, str(file))
    )
    assert assisted - alone == pytest.approx(2 * 2 * 512 * 3072 / GIB, abs=0.001)


@pytest.mark.parametrize(
    ("kind", "gib", "method"),
    [
        ("flux", 79, None),
        ("flux", 31, "enable_model_cpu_offload"),
        ("flux", 22, "enable_sequential_cpu_offload"),
        ("sdxl", 9, "enable_model_cpu_offload"),  # its weights fit, but not beside a picture that is decoded
    ],
)
def test_sample_offloads_as_little_as_fits(plan, kind, gib, method):
    assert stock._offloading(plan(kind, 79, rank=16).model, torch.bfloat16, 1024**2, gib * GIB) == method


def test_a_small_host_or_a_short_pass_is_worth_a_smaller_base(plan, monkeypatch):
    assert not plan("flux", 12, rank=16, resolution=1024).layout.frozen_codec
    assert plan("flux", 12, rank=16, resolution=512).layout.frozen_codec
    monkeypatch.setattr(Hardware, "find", lambda *_, **__: Hardware(1, gpu_memory=12 * GIB, installed_memory=16 * GIB))
    assert plan("flux", 12, rank=16, resolution=1024).layout.frozen_codec


def test_zero3_still_offloads_when_it_is_asked_to(plan):
    layout = plan("flux", 11, rank=16, zero_stage=3, offload_param_device="cpu").layout
    assert (layout.zero_stage, layout.offload_parameters, layout.streamed_blocks) == (3, True, 0)


@pytest.mark.parametrize("kind", ["flux", "qwen-image", "flux2-klein", "z-image"])
def test_an_encoder_counts_by_the_part_that_the_worker_reads(plan, kind):
    job = plan(kind, 79, rank=16)
    family, work = family_for(job.model, job.settings), Workload.of_job(job)
    used = family.used_part(architectures.empty(kind, job.model.text_encoders[-1]))
    whole, *layers = (sum(each.numel() for each in part.parameters()) for part in (used, *_layers(used)))
    last_norm = used.config.hidden_size * bool(family.text_layers)  # counted, but not read
    counted = work.largest_frozen_encoder - last_norm, work.encoder_layer - last_norm
    assert counted == (whole, whole - sum(layers) + max(layers))


def test_zero3_recomputes_a_little_rather_than_fill_the_card(plan, monkeypatch):
    def recomputed(gib):
        monkeypatch.setattr(Hardware, "find", lambda *_, **__: Hardware(4, gpu_memory=gib * GIB, has_fast_links=True))
        return plan("flux", gib, slots=(4,), compile="on").layout.recompute

    assert (recomputed(79), recomputed(83)) == (1 / 8, 0)


def test_a_frozen_base_that_fits_is_never_sharded(plan):
    assert plan("flux", 79, slots=(8, 8), rank=16).layout.zero_stage < 3


def test_four_pcie_cards_send_two_thirds_of_what_stock_zero3_does(plan):
    stock = 3 * FLUX_WEIGHTS * 3 / 4  # two gathers and one scatter, around a ring of four
    sent = summary.memory(plan("flux", 79, slots=(4,)))["sent_per_step_gib"] * GIB
    assert sent <= 2 / 3 * stock * 1.0001


def test_small_cards_gather_the_second_time_from_within_their_node(plan):
    job = plan("flux", 31, slots=(8,) * 4)
    assert job.layout.node_ranks == 8
    assert summary.memory(job)["between_nodes_gib"] * GIB == pytest.approx(2 * FLUX_WEIGHTS * 31 / 32, rel=1e-3)


def test_a_job_that_cannot_fit_is_refused_with_flags_that_do(plan, full_size, photos, tmp_path, capsys):
    flags = ["plan", "--pretrained_model_name_or_path", full_size("flux"), "--instance_data_dir", str(photos)]
    flags += ["--instance_prompt", "sks", "--output_dir", str(tmp_path / "output"), "--work_dir", str(tmp_path)]
    flags += ["--gpu_memory", "79", "--nproc_per_node", "4", "--zero_stage", "0", "--no_use_8bit_adam", "--json"]
    assert cli.main(flags) == 2
    advice = re.search(r"It would fit with (.*?)\. ", capsys.readouterr().err)[1]
    assert cli.main([*flags, *shlex.split(advice)]) == 0
    memory = json.loads(capsys.readouterr().out)["memory"]
    assert memory["gpu_gib"] <= 79
    assert memory["checkpoint_gib"] * GIB == pytest.approx(6 * FLUX_WEIGHTS, rel=1e-3)


def test_where_nothing_helps_it_says_so(plan):
    with pytest.raises(BadInput, match="lower --train_batch_size"):
        plan("sd15", 8, train_batch_size=256)


def test_a_host_that_is_too_small_for_offloading_is_named(plan, monkeypatch, caplog):
    card = Hardware(1, gpu_memory=23 * GIB, installed_memory=64 * GIB)
    monkeypatch.setattr(Hardware, "find", lambda *_, **__: card)
    assert plan("flux", 23, use_8bit_adam=False).layout.offload_optimizer
    assert "several times slower" in caplog.text
    assert "this node has 64 for it" in caplog.text
    card = replace(card, host_memory=64 * GIB)
    with pytest.raises(BadInput, match=r"host memory .* allows 64.* LoRA"):
        plan("flux", 23, use_8bit_adam=False)


@pytest.mark.parametrize("optimizer", ["adamw", "adafactor"])
def test_all_of_flux_streams_through_one_small_card(plan, caplog, optimizer):
    job = plan("flux", 22, host_memory=40, optimizer=optimizer, resolution=1024)
    assert (job.layout.zero_stage, job.layout.stochastic_rounding) == (0, True)
    assert 0 < job.layout.streamed_blocks < 57
    assert summary.memory(job)["host_gib"] < summary.memory(job)["host_peak_gib"] < 40
    assert "clips each by its own norm" in caplog.text
    assert plan("flux", 22, offload_param_device="cpu").layout.zero_stage == 3


@pytest.mark.parametrize("changes", [{"gradient_accumulation_steps": 2}, {"use_ema": True}, {"slots": (2,)}], ids=str)
def test_what_needs_the_whole_gradient_is_never_updated_by_block(plan, changes):
    with pytest.raises(BadInput, match="needs one GPU, and no accumulation, EMA"):
        plan("sd15", 79, zero_stage=0, offload_param_device="cpu", **changes)


def test_settings_that_contradict_each_other_are_named(plan):
    with pytest.raises(BadInput, match=r"Prodigy .* needs ZeRO stage 0"):
        plan("sd15", 79, optimizer="prodigy", zero_stage=3)
    with pytest.raises(BadInput, match=r"together: --stochastic_rounding needs [^;]*$"):
        plan("sd15", 79, zero_stage=3, use_8bit_adam=True, stochastic_rounding=True)


@pytest.mark.parametrize("kind", architectures.ARCHITECTURES)
def test_every_family_is_planned_with_the_blocks_that_the_engine_will_have(plan, kind):
    job = plan(kind, 79, rank=16)
    denoiser, work = architectures.empty(kind, job.model.denoiser), Workload.of_job(job)
    units = _divide(job.model.denoiser, denoiser, job.model.spec.block_of)
    assert work.blocks == len(units.keys() - {denoiser})
    assert 2 * work.frozen < summary.memory(job)["gpu_gib"] * GIB < 79 * GIB


@pytest.mark.parametrize(
    ("kind", "component", "key"),
    [
        ("sdxl", "unet", "down_block_types"),
        ("flux", "transformer", "num_layers"),
        ("sd15", "vae", "block_out_channels"),
    ],
)
def test_a_config_that_lacks_a_needed_key_is_refused_by_name(plan, tmp_path, kind, component, key):
    folder = architectures.write(kind, tmp_path / "edited", "meta")
    file = folder / component / "config.json"
    file.write_text(json.dumps({name: value for name, value in json.loads(file.read_text()).items() if name != key}))
    with pytest.raises(BadInput, match=f'{component}/config.json has no "{key}"'):
        plan(kind, 79, pretrained_model_name_or_path=str(folder))
