import json
from functools import partial
from types import SimpleNamespace

import diffusers
import peft
import pytest
import torch
from diffusers.utils import convert_unet_state_dict_to_peft
from peft.utils import get_peft_model_state_dict
from safetensors import safe_open
from safetensors.torch import load_file, save_file

from benchmarks import architectures
from tests.families.kinds import FIRST_KINDS, spec_of
from tests.harness import train
from tests.models.stock import (
    add_lora,
    deltas,
    edit_json,
    exported,
    opened,
    picture,
    pipeline,
    settings_for,
    usual_layers,
)
from trainer.base.errors import BadInput
from trainer.models.weights import BaseWeights

NATIVE, KOHYA = "pytorch_lora_weights.safetensors", "pytorch_lora_weights_kohya.safetensors"


@pytest.fixture
def lora(miniature, tmp_path):
    """Export a random LoRA of rank 4 and alpha 16 to `out`. Returns its weights, and the pipeline that has them."""

    def lora(kind, layers=None):
        pipe = pipeline(miniature(kind))
        weights = add_lora(pipe, layers or usual_layers(opened(miniature(kind), tmp_path)))
        exported(miniature(kind), weights, tmp_path / "out", rank=4, lora_alpha=16)
        return weights, pipe

    return lora


@pytest.fixture
def continued(miniature, tmp_path):
    """The resolved settings of a run that starts from a LoRA, and what its first weights add to the base model."""

    def continued(kind, location, **changes):
        changes["pretrained_lora_name_or_path"] = location
        model = opened(miniature(kind), tmp_path, **changes)
        settings = settings_for(miniature(kind), **changes).with_defaults(**model.defaults("lora"))
        base = BaseWeights(model)
        weights = {name: base.tensor(name) for name in load_file(model.lora.file)}
        assert {len(value) for name, value in weights.items() if "lora_A" in name} == {settings.rank}
        return settings, deltas(weights, settings.lora_alpha / settings.rank)

    return continued


def kohya_deltas(file):
    """What ComfyUI and A1111 add to each layer of the original model."""
    tensors = load_file(file)
    return {
        name: tensors[f"{name}.alpha"] / len(down) * tensors[f"{name}.lora_up.weight"].flatten(1) @ down.flatten(1)
        for key, down in tensors.items()
        if (name := key.removesuffix(".lora_down.weight")) != key
    }


@pytest.mark.parametrize(
    "kind", [kind for kind in FIRST_KINDS if kind not in ("sd3", "krea2", "flux3")]
)  # it reads none for these
def test_stock_diffusers_predicts_the_same_from_the_kohya_copy(kind, lora, miniature, tmp_path):
    layers = usual_layers(opened(miniature(kind), tmp_path))
    if kind in (
        "flux",
        "flux_kontext",
        "chroma",
    ):  # the stock converter takes single blocks to be 3,072 wide: the next tests have them
        layers["transformer"] = rf"transformer_blocks\.\d\.({'|'.join(layers['transformer'])})"
    _, in_training = lora(kind, layers)
    loaded = pipeline(miniature(kind))
    loaded.load_lora_weights(tmp_path / "out", weight_name=KOHYA)
    torch.testing.assert_close(picture(loaded), picture(in_training), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(
    "kind", [kind for kind in architectures.ARCHITECTURES if kind not in ("sd15", "sd35", "krea2", "flux3-klein")]
)
def test_stock_diffusers_reads_the_kohya_copy_of_a_full_size_lora(kind, tmp_path):
    model = opened(architectures.write(kind, tmp_path / "model", "meta"), tmp_path)
    endings = tuple(f".{layer}.weight" for layer in usual_layers(model)[model.denoiser])
    generator, weights = torch.Generator().manual_seed(0), {}
    for name, info in model.tensors(model.denoiser).items():
        if name.endswith(endings):
            module = f"{model.denoiser}.{name.removesuffix('.weight')}"
            weights[f"{module}.lora_A.weight"] = torch.randn(1, info.shape[1], generator=generator)
            weights[f"{module}.lora_B.weight"] = torch.randn(info.shape[0], 1, generator=generator)
    exported(model.path, weights, tmp_path / "out", rank=1, lora_alpha=2, export_dtype="fp32")

    read = partial(getattr(diffusers, model.pipeline_class).lora_state_dict, load_file(tmp_path / "out" / KOHYA))
    if kind == "sdxl":  # its loader hands alpha on, where the others fold it into the weights
        loaded, alphas = read(unet_config=SimpleNamespace(**model.config("unet")))
        assert set(alphas.values()) == {2}
        loaded, scale = convert_unet_state_dict_to_peft(loaded), 2
    else:
        loaded, scale = read(), 1

    def corners(lora):
        """Whole deltas would take gigabytes."""
        return {name: value[:, -8:] if "lora_A" in name else value[-8:] for name, value in lora.items()}

    torch.testing.assert_close(deltas(corners(loaded), scale), deltas(corners(weights), 2))


@pytest.mark.parametrize("kind", ["sdxl", "sd3", "flux", "flux2", "qwen-image", "chroma", "krea2", "flux3-distilled"])
def test_the_kohya_copy_changes_the_single_file_as_merging_would(kind, lora, miniature, tmp_path):
    """For every kind of layer, with a gap in the fused ones. Single files have their own stock oracle."""
    model, base = opened(miniature(kind), tmp_path), pipeline(miniature(kind))
    adaptable = (torch.nn.Linear, torch.nn.Conv2d)
    modules = dict(getattr(base, model.denoiser).named_modules())
    layers = [name for name, module in modules.items() if isinstance(module, adaptable) and "to_k" not in name]
    weights, _ = lora(kind, {model.denoiser: layers})
    merged = {}
    for name, delta in deltas(weights, 4).items():
        weight = modules[name.partition(".")[2]].weight.detach()
        merged[f"{name}.weight"] = weight + delta.view_as(weight)
    exported(miniature(kind), merged, tmp_path / "merged", export_single_file=True)
    exported(miniature(kind), {}, tmp_path / "base", export_single_file=True)

    before, after = (load_file(tmp_path / name / "model.safetensors") for name in ("base", "merged"))
    expected = {
        "lora_unet_" + key.removeprefix("model.diffusion_model.").removesuffix(".weight").replace(".", "_"): change
        for key in before
        if before[key].dim() > 1 and (change := (after[key] - before[key]).flatten(1)).any()
    }
    torch.testing.assert_close(kohya_deltas(tmp_path / "out" / KOHYA), expected)


@pytest.mark.parametrize("kind", FIRST_KINDS)
def test_a_run_starts_from_an_existing_lora(kind, lora, continued, miniature, tmp_path):
    weights, _ = lora(kind)
    for location in (tmp_path / "out", tmp_path / "out" / KOHYA):
        settings, start = continued(kind, location)
        assert (settings.method, settings.rank, settings.lora_alpha) == ("lora", 4, 16)
        assert settings.train_text_encoder == bool(spec_of(kind).trainable_text_encoders)
        torch.testing.assert_close(start, deltas(weights, 4))

    denoiser = opened(miniature(kind), tmp_path).denoiser
    selected = add_lora(pipeline(miniature(kind)), {denoiser: settings.lora_layers.split(",")})
    assert selected.keys() == {name for name in weights if name.startswith(denoiser)}


def test_loras_as_other_trainers_write_them(continued, miniature, tmp_path):
    generator = torch.Generator().manual_seed(0)
    file = {}
    for name, rank, rows, alpha in [("img_attn_qkv", 6, 96, 1), ("img_attn_proj", 2, 32, 8), ("txt_mlp_0", 2, 128, 8)]:
        prefix = f"lora_unet_double_blocks_1_{name}"
        file[f"{prefix}.lora_down.weight"] = torch.randn(rank, 32, generator=generator).bfloat16()
        file[f"{prefix}.lora_up.weight"] = torch.randn(rows, rank, generator=generator).half()
        file[f"{prefix}.alpha"] = torch.tensor(alpha)
    save_file(file, tmp_path / "kohya.safetensors")
    expected = deltas(diffusers.FluxPipeline.lora_state_dict({key: value.float() for key, value in file.items()}), 1)
    for changes in ({}, {"rank": 8}, {"lora_alpha": 3}):
        settings, start = continued("flux", tmp_path / "kohya.safetensors", **changes)
        assert settings.rank == changes.get("rank", 6)
        torch.testing.assert_close(start, expected)

    pipe = pipeline(miniature("sd"))
    weights = add_lora(pipe, {"unet": ["to_q", "to_out.0", "conv1"], "text_encoder": ["q_proj", "fc1"]}, alpha=4)
    as_the_scripts_do = {
        f"{name}_lora_layers": diffusers.utils.convert_state_dict_to_diffusers(get_peft_model_state_dict(module))
        for name, module in {"unet": pipe.unet, "text_encoder": pipe.text_encoder}.items()
    }
    for safe in (True, False):
        pipe.save_lora_weights(tmp_path / str(safe), safe_serialization=safe, **as_the_scripts_do)
        torch.testing.assert_close(continued("sd", tmp_path / str(safe))[1], deltas(weights, 1))


def test_a_lora_that_would_not_be_kept_whole_is_refused(lora, continued, tmp_path):
    lora("sd")
    tensors = load_file(tmp_path / "out" / KOHYA)
    save_file(tensors | {"lora_unet_conv_in.dora_scale": torch.ones(1)}, tmp_path / "dora.safetensors")
    save_file({key: value / 0 for key, value in tensors.items()}, tmp_path / "diverged.safetensors")
    for kind, location, changes, cause in [
        ("sd", "diverged.safetensors", {}, "not finite"),
        ("sd", "out", {"rank": 2}, "has rank 4"),
        ("sd", "out", {"lora_layers": "to_q"}, "--lora_layers leaves out"),
        ("sd", "out", {"train_text_encoder": False}, "needs --train_text_encoder"),
        ("sd", "dora.safetensors", {}, "not a plain LoRA"),
        ("sdxl", "out", {}, "for another model"),
        ("flux", "out", {}, "not a layer"),
    ]:
        with pytest.raises(BadInput, match=cause):
            continued(kind, tmp_path / location, **changes)


def test_training_at_a_rate_of_zero_exports_the_lora_it_started_from(lora, settings, tmp_path):
    weights, _ = lora("sd", {"unet": ["attn1.to_q", "ff.net.2"], "text_encoder": ["q_proj", "fc1"]})
    start = str(tmp_path / "out" / KOHYA)
    output = train(**settings("sd", pretrained_lora_name_or_path=start, learning_rate=0, max_train_steps=1))
    result = {name: delta for name, delta in deltas(load_file(output / NATIVE), 4).items() if delta.any()}
    torch.testing.assert_close(result, deltas(weights, 4))


@pytest.mark.parametrize("options", [{}, {"use_rslora": True, "rank_pattern": {"to_v": 2}}])
def test_a_peft_folder_changes_the_model_as_under_peft(options, continued, miniature, tmp_path):
    torch.manual_seed(0)
    patterns = {r"^mid_block\..*to_q": 3, "attn1.to_[qv]": 8}
    config = peft.LoraConfig(
        r=4, lora_alpha=32, target_modules=["to_q", "to_v"], alpha_pattern=patterns, init_lora_weights=False, **options
    )
    adapted = peft.get_peft_model(pipeline(miniature("sd")).unet, config)
    adapted.save_pretrained(folder := tmp_path / "peft")
    # The first pattern that fits wins, and saving has sorted them.
    adapted = peft.PeftModel.from_pretrained(pipeline(miniature("sd")).unet, folder).base_model.model
    expected = {
        f"unet.{name}": module.get_delta_weight("default").detach()
        for name, module in adapted.named_modules()
        if isinstance(module, peft.tuners.lora.LoraLayer)
    }
    for location in (folder, folder / "adapter_model.safetensors"):
        torch.testing.assert_close(continued("sd", location)[1], expected)
    adapted.save_lora_adapter(tmp_path / "one-network")
    torch.testing.assert_close(continued("sd", tmp_path / "one-network")[1], expected)

    edit_json(
        folder / "adapter_config.json",
        lora_alpha=64,
        alpha_pattern={key: 2 * patterns[key] for key in sorted(patterns)},
    )
    torch.testing.assert_close(continued("sd", folder, lora_alpha=4)[1], {k: 2 * v for k, v in expected.items()})
    edit_json(folder / "adapter_config.json", init_lora_weights="pissa")
    with pytest.raises(BadInput, match="pissa has changed"):
        continued("sd", folder)
    (folder / "adapter_config.json").unlink()
    with pytest.raises(BadInput, match="holds its alpha"):
        continued("sd", folder)


def test_an_xlabs_lora_is_read_as_diffusers_reads_it(continued, tmp_path):
    generator, file = torch.Generator().manual_seed(0), {}
    layers = {f"double_blocks.1.processor.qkv_lora{stream}": (96, 32) for stream in "12"}
    layers |= {f"double_blocks.0.processor.proj_lora{stream}": (32, 32) for stream in "12"}
    layers |= {"single_blocks.1.processor.qkv_lora": (96, 32), "single_blocks.1.processor.proj_lora": (32, 160)}
    for name, (rows, columns) in layers.items():
        file[f"{name}.down.weight"] = torch.randn(2, columns, generator=generator)
        file[f"{name}.up.weight"] = torch.randn(rows, 2, generator=generator)
    save_file(file, tmp_path / "xlabs.safetensors")
    expected = deltas(diffusers.FluxPipeline.lora_state_dict(file), 1)
    assert len(expected) == 12
    torch.testing.assert_close(continued("flux", tmp_path / "xlabs.safetensors")[1], expected)


def test_what_is_no_plain_lora_is_refused_for_what_it_is(lora, continued, tmp_path):
    lora("sd")
    for key, cause in {
        "bundle_emb.sks.string_to_param.*": "textual inversion",
        "lora_unet_conv_in.hada_w1_a": "a LoHa",
        "lora_unet_conv_in.diff_b": "whole weight or bias",
    }.items():
        save_file(load_file(tmp_path / "out" / KOHYA) | {key: torch.ones(1)}, tmp_path / "other.safetensors")
        with pytest.raises(BadInput, match=cause) as refusal:
            continued("sd", tmp_path / "other.safetensors")
        assert "DoRA" not in str(refusal.value)


@pytest.mark.parametrize("kind", ["flux2", "flux2-dev"])
def test_flux_2s_lora_has_the_output_layers_of_its_single_blocks(kind, settings):
    singles = {f"transformer.single_transformer_blocks.{block}.attn.to_out" for block in (0, 1)}
    usual, named = (
        {name for name, delta in deltas(load_file(train(**job) / NATIVE), 1).items() if delta.any()}
        for job in (settings(kind, rank=2), settings(kind, "named", rank=2, lora_layers="attn.to_out"))
    )
    assert named == singles < usual


def test_the_kohya_copy_describes_its_run_and_no_location(miniature, continued, caplog, tmp_path):
    weights = add_lora(pipeline(miniature("sd")), {"unet": ["to_q"]})
    job = {"rank": 4, "lora_alpha": 16, "learning_rate": 3e-4, "resolution": 64, "prediction_type": "v_prediction"}
    job |= {"output_dir": f"{tmp_path}/dog/", "instance_data_dir": str(tmp_path), "instance_prompt": "never trained"}
    exported(miniature("sd"), weights, tmp_path / "unknown", **job)
    assert "never trained" not in str(safe_open(tmp_path / "unknown" / KOHYA, "pt").metadata())
    exported(miniature("sd"), weights, tmp_path / "out", ['sks "é", dog'], **job)
    shown = safe_open(tmp_path / "out" / KOHYA, "pt").metadata()
    assert (
        shown.items()
        >= {
            "ss_network_dim": "4",
            "ss_network_alpha": "16.0",
            "ss_learning_rate": "0.0003",
            "ss_resolution": "(64, 64)",
            "ss_output_name": "dog",
            "ss_sd_model_name": miniature("sd").name,
            "ss_base_model_version": "sd_v1_v",
            "modelspec.architecture": "stable-diffusion-v1/lora",
            "modelspec.prediction_type": "v",
            "modelspec.trigger_phrase": 'sks "é", dog',
        }.items()
    )
    assert json.loads(shown["ss_tag_frequency"]) == {"dog": {'sks "é"': 1, "dog": 1}}
    assert [key for key, value in shown.items() if "/" in value] == ["modelspec.architecture"]
    continued("sd", tmp_path / "out")
    assert "was trained for v_prediction" in caplog.text
