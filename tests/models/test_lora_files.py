from functools import partial
from types import SimpleNamespace

import diffusers
import pytest
import torch
from diffusers.utils import convert_unet_state_dict_to_peft
from peft.utils import get_peft_model_state_dict
from safetensors.torch import load_file, save_file

from benchmarks import architectures
from tests.families.kinds import FIRST_KINDS, spec_of
from tests.harness import train
from tests.models.stock import add_lora, deltas, exported, opened, picture, pipeline, settings_for, usual_layers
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
    "kind", [kind for kind in FIRST_KINDS if kind not in ("sd3", "krea2")]
)  # it reads none for these
def test_stock_diffusers_predicts_the_same_from_the_kohya_copy(kind, lora, miniature, tmp_path):
    layers = usual_layers(opened(miniature(kind), tmp_path))
    if kind in ("flux", "chroma"):  # the stock converter takes single blocks to be 3,072 wide: the next tests have them
        layers["transformer"] = rf"transformer_blocks\.\d\.({'|'.join(layers['transformer'])})"
    _, in_training = lora(kind, layers)
    loaded = pipeline(miniature(kind))
    loaded.load_lora_weights(tmp_path / "out", weight_name=KOHYA)
    torch.testing.assert_close(picture(loaded), picture(in_training), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(
    "kind", [kind for kind in architectures.ARCHITECTURES if kind not in ("sd15", "sd35", "krea2")]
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


@pytest.mark.parametrize("kind", ["sdxl", "sd3", "flux", "flux2", "qwen-image", "chroma", "krea2"])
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
