import os
import shutil
import subprocess
import sys

import diffusers
import pytest
import torch
from safetensors.torch import load_file, save_file

from tests.families.kinds import FIRST_KINDS
from tests.models.stock import TRANSFORMER, UNET, assert_same, edit_json, opened, pipeline, settings_for, state, stored
from trainer.base.errors import BadInput
from trainer.models import Model
from trainer.models.loading import build_empty, load_component, load_pipeline
from trainer.models.weights import BaseWeights


@pytest.mark.parametrize("kind", FIRST_KINDS)
def test_streamed_networks_equal_the_stock_ones(kind, miniature, tmp_path):
    model, stock = opened(miniature(kind), tmp_path), pipeline(miniature(kind))
    assert Model.model_validate_json(model.model_dump_json()) == model
    assert type(stock).__name__ == model.pipeline_class
    for method in ("full", "lora"):
        assert settings_for(model.source).with_defaults(**model.defaults(method)).resolution == 32

    weights = BaseWeights(model)
    for component in (model.denoiser, *model.text_encoders):
        empty, expected = build_empty(model, component), getattr(stock, component)
        assert_same(dict(empty.named_buffers()), dict(expected.named_buffers()))
        assert {name for name, value in empty.named_parameters() if value.is_meta} == dict(
            expected.named_parameters()
        ).keys()
        for name, parameter in expected.named_parameters():
            start, stop = parameter.numel() // 3, parameter.numel()
            assert torch.equal(weights.read(f"{component}.{name}", start, stop), parameter.flatten()[start:stop])


def test_defaults_follow_the_model(miniature, copy_of, tmp_path):
    dev, schnell = (opened(miniature(kind), tmp_path).defaults("lora") for kind in ("flux", "flux-schnell"))
    assert (dev["validation_guidance_scale"], schnell["validation_guidance_scale"]) == (3.5, 0)
    assert schnell["num_inference_steps"] == 4

    folder = copy_of("sd")
    edit_json(folder / "unet/config.json", sample_size=96)
    assert opened(folder, tmp_path).defaults("full")["resolution"] == 96 * 4
    edit_json(folder / "unet/config.json", sample_size=32, _diffusers_version="0.6.0")
    assert opened(folder, tmp_path).defaults("full")["resolution"] == pipeline(folder).unet.config.sample_size * 4


def test_sharded_variants_are_the_same_model(miniature, tmp_path):
    stock = pipeline(miniature("flux")).to(torch.bfloat16)
    stock.save_pretrained(tmp_path / "plain")
    stock.save_pretrained(tmp_path / "sharded", variant="bf16", max_shard_size="10kB")
    plain, sharded = opened(tmp_path / "plain", tmp_path), opened(tmp_path / "sharded", tmp_path)
    assert len(sharded.weight_files("transformer")) > 1 < len(sharded.weight_files("text_encoder"))
    assert sharded.fingerprint() == plain.fingerprint() != opened(miniature("flux"), tmp_path).fingerprint()
    assert_same(state(load_pipeline(sharded, torch.bfloat16)), state(stock))

    shutil.copytree(miniature("flux"), tmp_path / "sharded", dirs_exist_ok=True)
    assert opened(tmp_path / "sharded", tmp_path).dtype("transformer") == "F32"
    assert opened(tmp_path / "sharded", tmp_path, variant="bf16").dtype("transformer") == "BF16"
    with pytest.raises(BadInput, match=r"no fp16 variant \(it has: bf16\)"):
        opened(tmp_path / "sharded", tmp_path, variant="fp16")
    next(sharded.path.glob("transformer/*index*")).unlink()
    with pytest.raises(BadInput, match=r"no index\.json"):
        opened(tmp_path / "sharded", tmp_path, variant="bf16")
    sharded.model_copy(update={"variant": "bf16"}).weight_files("transformer")[1].unlink()
    with pytest.raises(BadInput, match=r"only \d+ of the \d+ files of transformer"):
        opened(tmp_path / "sharded", tmp_path, variant="bf16")


def test_a_change_to_any_one_tensor_changes_the_fingerprint(copy_of, tmp_path):
    folder = copy_of("sd")
    before = opened(folder, tmp_path)
    whole, vae = before.fingerprint(), before.fingerprint("vae")
    rewrite(folder / UNET, lambda tensors: tensors["mid_block.attentions.0.proj_in.weight"].add_(1e-3))
    assert opened(folder, tmp_path).fingerprint() != whole
    assert opened(folder, tmp_path).fingerprint("vae") == vae


def test_a_changed_config_or_vocabulary_changes_its_components_digest(copy_of, tmp_path):
    model = opened(copy_of("sd"), tmp_path)
    for component in ("text_encoder", "tokenizer"):
        before, vae = model.description_digest(component), model.description_digest("vae")
        with model.config_file(component).open("a") as file:
            file.write(" ")
        assert model.description_digest(component) != before
        assert model.description_digest("vae") == vae


def test_the_fingerprint_that_checkpoints_record_never_changes(tmp_path):
    for component in ("unet", "vae", "text_encoder"):
        (tmp_path / component).mkdir()
        tensors = {"b": torch.ones(2, dtype=torch.float16), "a": torch.arange(1000.0).view(10, 100)}
        save_file(tensors, tmp_path / component / "model.safetensors")
    assert Model(path=tmp_path, source="", family="sd").fingerprint() == "9776db33139c8f621ad097d9f4c64f23"


@pytest.mark.parametrize("level", ["", "text_model."])
def test_clip_loads_with_and_without_its_old_level(level, copy_of, tmp_path):
    folder = copy_of("sd")
    expected, file = pipeline(folder).text_encoder, folder / "text_encoder/model.safetensors"
    save_file({level + name.removeprefix("text_model."): value for name, value in load_file(file).items()}, file)
    weights = BaseWeights(opened(folder, tmp_path))
    for name, parameter in expected.named_parameters():
        assert torch.equal(weights.tensor(f"text_encoder.{name}"), parameter)


def rewrite(file, change):
    tensors = {name: tensor.clone() for name, tensor in load_file(file).items()}
    change(tensors)
    save_file(tensors, file)


def config(file, **changes):
    return lambda folder: edit_json(folder / file, **changes)


def content(file, change):
    return lambda folder: (folder / file).write_bytes(change((folder / file).read_bytes()))


def tensors(file, name, change):
    return lambda folder: rewrite(folder / file, lambda values: values.update({name: change(values[name])}))


POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 3438167534\n"
DAMAGES = [
    ("sd", config("model_index.json", _class_name="StableDiffusionInpaintPipeline"), "an inpainting model"),
    ("sd", config("model_index.json", _class_name="StableDiffusionControlNetPipeline"), "a ControlNet"),
    ("sd", config("model_index.json", _class_name="KandinskyPipeline"), "Supported: Stable Diffusion 1"),
    ("sd", config("model_index.json", _class_name=["pipeline", "Mine"]), "never run"),
    ("sd", config("model_index.json", unet=["my_unet", "MyUNet"]), r"my_unet\.py.*never run"),
    ("sd", config("vae/config.json", _class_name="AutoencoderTiny"), "not the family's autoencoder"),
    ("sd", config("unet/config.json", in_channels=9), "takes 9 channels"),
    ("sd", config("unet/config.json", time_cond_proj_dim=256), "latent consistency"),
    ("sd", config("scheduler/scheduler_config.json", prediction_type="sample"), "Only epsilon and v_prediction"),
    ("sd", content(UNET, lambda _: POINTER), "git lfs pull"),
    ("sd", content(UNET, lambda _: b"<!DOCTYPE html><title>Log in</title>"), "web page"),
    ("sd", content(UNET, lambda _: b""), "is empty"),
    ("sd", content(UNET, lambda whole: whole[:-1]), "cut short: it has"),
    ("sd", content(UNET, lambda whole: whole[:100]), "cut short, within its header"),
    ("sd", content(UNET, lambda whole: whole.replace(b'"shape":[16]', b'"shape":[17]', 1)), "damaged header"),
    ("sd", content("unet/config.json", lambda whole: whole[:50]), "not valid JSON"),
    ("sd", content("tokenizer/tokenizer.json", lambda _: POINTER), "git lfs pull"),
    ("sd", tensors(UNET, "conv_in.weight", lambda _: torch.empty(0)), "saved while sharded"),
    ("sd", lambda folder: (folder / UNET).unlink(), "no weights in unet/"),
    ("sd", lambda folder: shutil.rmtree(folder / "vae"), "no vae/ folder"),
    ("sd", lambda folder: (folder / "model_index.json").unlink(), "holds no model"),
    ("sdxl", config("model_index.json", text_encoder=[None, None]), "refiner"),
    ("sdxl", config("scheduler/scheduler_config.json", _class_name="EDMEulerScheduler"), "EDM model"),
    ("flux", config("model_index.json", _class_name="FluxFillPipeline"), "an inpainting model"),
    ("flux", config("transformer/config.json", in_channels=384), "Fill"),
    ("flux", config("text_encoder_2/config.json", quantization_config={}), "text_encoder_2 .* is quantised"),
    ("flux", tensors(TRANSFORMER, "proj_out.weight", lambda value: value.to(torch.float8_e4m3fn)), "F8_E4M3"),
]


@pytest.mark.parametrize(("kind", "damage", "cause"), DAMAGES, ids=[cause for *_, cause in DAMAGES])
def test_what_cannot_be_trained_is_refused_with_the_cause(kind, damage, cause, copy_of, tmp_path):
    folder = copy_of(kind)
    damage(folder)
    with pytest.raises(BadInput, match=cause):
        opened(folder, tmp_path)


def test_wrong_locations_and_settings_are_refused(miniature, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "models").mkdir()
    for model, changes, cause in [
        (tmp_path / "absent", {}, "There is no"),
        ("models/absent", {}, "There is no"),
        ("absent.safetensors", {}, "There is no"),
        ("gs://bucket/model", {}, "must begin with s3://"),
        (miniature("sd") / "unet", {}, "one component"),
        (miniature("sd"), {"base_pipeline": miniature("sd")}, "for single files"),
        (miniature("sd"), {"rank": 4, "export_single_file": True}, "for full fine-tunes"),
        (miniature("sd"), {"method": "full", "pretrained_lora_name_or_path": "x"}, "--method full"),
    ]:
        with pytest.raises(BadInput, match=cause):
            opened(model, tmp_path, **changes)


def test_weights_that_do_not_match_their_config_are_refused(copy_of, tmp_path):
    folder = copy_of("sd")
    edit_json(folder / "unet/config.json", cross_attention_dim=32)
    rewrite(folder / "vae/diffusion_pytorch_model.safetensors", lambda values: values.pop("encoder.conv_in.bias"))
    model = opened(folder, tmp_path)
    with pytest.raises(BadInput, match="from different models"):
        build_empty(model, "unet")
    with pytest.raises(BadInput, match=r"lack vae\.encoder\.conv_in\.bias"):
        load_component(model, "vae")


def test_code_in_a_model_folder_never_runs(copy_of, tmp_path):
    folder = copy_of("flux2")
    (folder / "text_encoder/custom_generate").mkdir()
    for name in ("mine.py", "custom_generate/generate.py"):
        (folder / "text_encoder" / name).write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    auto_map = {"AutoConfig": "mine.Config", "AutoModel": "mine.Model"}
    edit_json(folder / "text_encoder/config.json", auto_map=auto_map, attn_implementation="someone/kernel")
    assert type(load_component(opened(folder, tmp_path), "text_encoder")).__name__ == "Qwen3ForCausalLM"

    edit_json(folder / "model_index.json", text_encoder=["transformers", "AutoModel"])
    with pytest.raises(BadInput, match="AutoModel"):
        load_component(opened(folder, tmp_path), "text_encoder")
    assert not (tmp_path / "ran").exists()


def as_pickles(folder):
    for file in folder.glob("*/*.safetensors"):
        name = "pytorch_model.bin" if file.stem == "model" else f"{file.stem}.bin"
        torch.save({key: value.clone() for key, value in load_file(file).items()}, file.with_name(name))
        file.unlink()
    return folder


def test_pickled_weights_are_converted_once(miniature, copy_of, tmp_path):
    folder = as_pickles(copy_of("sd"))
    model = opened(folder, tmp_path)
    assert_same(stored(model), stored(opened(miniature("sd"), tmp_path)))
    written = model.weight_files("unet")[0].stat().st_mtime_ns
    assert opened(folder, tmp_path).weight_files("unet")[0].stat().st_mtime_ns == written

    # Views of one storage, as fused layers leave them.
    file = folder / "unet/diffusion_pytorch_model.bin"
    both = torch.arange(20.0)
    torch.save(torch.load(file) | {"conv_in.bias": both[4:], "conv_out.bias": torch.nn.Parameter(both[:4])}, file)
    changed = stored(opened(folder, tmp_path))
    assert_same([changed["unet.conv_in.bias"], changed["unet.conv_out.bias"]], [both[4:], both[:4]])


class MakesFolder:
    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return os.mkdir, (self.path,)


def test_a_pickle_is_only_ever_plain_weights(copy_of, tmp_path):
    file = as_pickles(copy_of("sd")) / "unet/diffusion_pytorch_model.bin"
    weights, whole = torch.load(file), file.read_bytes()
    for save, cause in [
        (lambda: torch.save(weights | {"extra": MakesFolder(tmp_path / "ran")}, file), "mkdir.*never run"),
        (lambda: torch.save({"weight": torch.ones(2, 3).T}, file), "not stored row by row"),
        (lambda: torch.save(weights, file, _use_new_zipfile_serialization=False), "bare pickle"),
        (lambda: file.write_bytes(whole[:-100]), "cut short"),
    ]:
        save()
        with pytest.raises(BadInput, match=cause):
            opened(file.parents[1], tmp_path)
    assert not (tmp_path / "ran").exists()


def test_a_separate_vae_takes_the_place_of_the_models_own(miniature, tmp_path):
    vae = diffusers.AutoencoderKL.from_config(opened(miniature("sd"), tmp_path).config("vae"))
    vae.save_pretrained(tmp_path / "vae")
    for location in (tmp_path / "vae", tmp_path / "vae/diffusion_pytorch_model.safetensors"):
        model = opened(miniature("sd"), tmp_path, pretrained_vae_model_name_or_path=location)
        assert_same(load_component(model, "vae").state_dict(), vae.state_dict())
        assert model.fingerprint("unet") == opened(miniature("sd"), tmp_path).fingerprint("unet")

    edit_json(tmp_path / "vae/config.json", latent_channels=16)
    with pytest.raises(BadInput, match="the VAE is another family's"):
        opened(miniature("sd"), tmp_path, pretrained_vae_model_name_or_path=tmp_path / "vae")


def test_converting_imports_no_torch(copy_of, tmp_path):
    arguments = ["fetch", str(as_pickles(copy_of("sd"))), str(tmp_path / "copy"), "--work_dir", str(tmp_path / "work")]
    code = f"import sys, trainer.cli; assert trainer.cli.main({arguments}) == 0; assert 'torch' not in sys.modules"
    subprocess.run([sys.executable, "-c", code], check=True)
    assert (tmp_path / "copy" / UNET).is_file()
