import json
import shutil
import tracemalloc

import pytest
import torch
from safetensors.torch import load_file, save_file

from tests.families.kinds import FIRST_KINDS
from tests.harness import master_weights, train
from tests.models.stock import (
    UNET,
    add_lora,
    assert_same,
    edit_json,
    exported,
    opened,
    picture,
    pipeline,
    settings_for,
    state,
    usual_layers,
)
from trainer.base.errors import Failure
from trainer.cli import main
from trainer.models import headers
from trainer.train import export
from trainer.train.export import pipeline as pipeline_export

LORA = "pytorch_lora_weights.safetensors"


def fine_tune(pipe, *components, by=0.5):
    return {
        f"{component}.{name}": parameter.detach().add_(by)
        for component in components
        for name, parameter in getattr(pipe, component).named_parameters()
    }


def files(folder):
    return {file.relative_to(folder).as_posix(): file.read_bytes() for file in folder.rglob("*") if file.is_file()}


@pytest.mark.parametrize("kind", FIRST_KINDS)
def test_stock_diffusers_loads_what_was_trained(kind, copy_of, tmp_path, monkeypatch):
    monkeypatch.setattr(pipeline_export, "SHARD_BYTES", 20_000)
    base = copy_of(kind)
    model, pipe = opened(base, tmp_path), pipeline(base)
    trained = fine_tune(pipe, *reversed(model.trainable_text_encoders), model.denoiser)
    order = []

    def read(name):
        order.append(name)
        return trained[name]

    shapes = {name: tuple(tensor.shape) for name, tensor in trained.items()}
    written = export.write(settings_for(base), model, shapes, read, tmp_path / "out")
    assert order == list(shapes)
    assert written[-1] == "model_index.json"
    assert sorted(written) == sorted(files(tmp_path / "out"))
    assert f"{model.denoiser}/diffusion_pytorch_model.safetensors.index.json" in written

    expected = {name: tensor.clone() for name, tensor in state(pipe).items()}
    shutil.rmtree(base)
    assert_same(state(pipeline(tmp_path / "out")), expected)


@pytest.mark.parametrize("kind", FIRST_KINDS)
def test_a_lora_of_rank_4_and_alpha_16_predicts_as_in_training(kind, miniature, tmp_path):
    in_training, loaded = pipeline(miniature(kind)), pipeline(miniature(kind))
    trained = add_lora(in_training, usual_layers(opened(miniature(kind), tmp_path)))
    (tmp_path / "out/checkpoint-1").mkdir(parents=True)
    save_file({"other": torch.ones(1)}, tmp_path / "out/checkpoint-1/shard.safetensors")
    assert exported(miniature(kind), trained, tmp_path / "out", rank=4, lora_alpha=16)[-1] == LORA

    before = picture(loaded)
    assert loaded.lora_state_dict(tmp_path / "out", return_lora_metadata=True)[-1], "the native file must be chosen"
    loaded.load_lora_weights(tmp_path / "out")
    torch.testing.assert_close(picture(loaded), picture(in_training))
    assert not torch.allclose(picture(loaded), before, atol=1e-2)


def test_precision_is_the_bases_unless_chosen(miniature, tmp_path):
    pipe = pipeline(miniature("sd"))
    pipe.to(torch.float16).save_pretrained(tmp_path / "base", variant="fp16")
    trained = fine_tune(pipe.to(torch.float32), "unet", by=1e-5)
    for chosen, dtype in {None: torch.float16, "fp32": torch.float32, "bf16": torch.bfloat16}.items():
        out = tmp_path / str(chosen)
        exported(tmp_path / "base", trained, out, variant="fp16", export_dtype=chosen)
        assert {value.dtype for file in out.glob("*/*.safetensors") for value in load_file(file).values()} == {dtype}
        assert_same(load_file(out / UNET)["conv_in.weight"], trained["unet.conv_in.weight"].to(dtype))
        assert json.loads((out / "text_encoder/config.json").read_text())["dtype"] == str(dtype).removeprefix("torch.")


@pytest.mark.parametrize(("value", "cause"), [(float("nan"), "not finite"), (1e6, "too large for fp16")])
def test_a_failed_export_leaves_the_earlier_one(value, cause, miniature, tmp_path):
    trained = fine_tune(pipeline(miniature("sd")), "unet")
    exported(miniature("sd"), trained, tmp_path / "out")
    before = files(tmp_path / "out")
    trained["unet.conv_out.bias"][0] = value
    with pytest.raises(Failure, match=cause):
        exported(miniature("sd"), trained, tmp_path / "out", export_dtype="fp16")
    assert files(tmp_path / "out") == before


def test_a_second_export_replaces_the_first_and_nothing_else(miniature, tmp_path, monkeypatch):
    pipe, out = pipeline(miniature("sd")), tmp_path / "out"
    with monkeypatch.context() as patch:
        patch.setattr(pipeline_export, "SHARD_BYTES", 20_000)
        exported(miniature("sd"), fine_tune(pipe, "unet"), out)
    for name in ("metrics.jsonl", "unet/notes.txt"):
        (out / name).write_text("the user's")

    replace, loadable = type(out).replace, []
    monkeypatch.setattr(
        type(out), "replace", lambda *paths: (loadable.append(any(out.glob("*.json"))), replace(*paths))
    )
    written = exported(miniature("sd"), fine_tune(pipe, "unet"), out)
    assert loadable == [False] * len(written), "a mixture of two exports must never look like a model"
    assert sorted(files(out)) == sorted([*written, "metrics.jsonl", "unet/notes.txt"])
    assert_same(state(pipeline(out)), state(pipe))


def test_a_safety_checker_is_kept_if_it_is_there(copy_of, tmp_path):
    base = copy_of("sd")
    edit_json(base / "model_index.json", safety_checker=["stable_diffusion", "StableDiffusionSafetyChecker"])
    shutil.copytree(base / "text_encoder", base / "safety_checker")
    assert "safety_checker/model.safetensors" in exported(base, {}, tmp_path / "with")
    (base / "safety_checker/model.safetensors").unlink()
    exported(base, {}, tmp_path / "without")
    assert pipeline(tmp_path / "without").safety_checker is None


def test_frozen_weights_pass_through_a_small_buffer(copy_of, tmp_path, monkeypatch):
    monkeypatch.setattr(headers, "CHUNK", 1 << 16)
    base = copy_of("sd")
    save_file({"large": torch.arange(2.0**22)}, base / UNET)
    tracemalloc.start()
    exported(base, {}, tmp_path / "out")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 2**22
    assert_same(load_file(tmp_path / "out" / UNET), load_file(base / UNET))


@pytest.mark.families
def test_the_command_exports_any_checkpoint(settings, copy_of, tmp_path, capsys):
    base = copy_of("sd")
    job = settings("sd", pretrained_model_name_or_path=str(base), checkpointing_steps=2, use_ema=True, ema_decay=0.5)
    output = train(**job)

    def run(checkpoint, destination, *flags):
        return main(["export", str(checkpoint), str(tmp_path / destination), "--work_dir", job["work_dir"], *flags])

    assert run(output, "newest") == 0
    assert files(tmp_path / "newest").items() <= files(output).items()
    assert run(output, "newest") == 2
    assert "exists already" in capsys.readouterr().err

    base.rename(tmp_path / "moved")
    assert run(output, "lost") == 2
    assert "--pretrained_model_name_or_path" in capsys.readouterr().err
    shutil.copytree(tmp_path / "newest", base)
    assert run(output, "lost") == 2
    assert "has changed since it was trained" in capsys.readouterr().err
    moved = ("--pretrained_model_name_or_path", str(tmp_path / "moved"))
    assert run(output, "trained", "--weights", "trained", *moved) == 0
    assert run(output / "checkpoint-2", "early", "--export_single_file", *moved) == 0
    assert (tmp_path / "early/model.safetensors").is_file()

    biases = [load_file(tmp_path / name / UNET)["conv_in.bias"] for name in ("trained", "newest", "early")]
    assert_same(biases[:2], [master_weights(output, slot)["unet.conv_in.bias"] for slot in ("weight", "ema")])
    assert len({tuple(bias.tolist()) for bias in biases}) == 3
