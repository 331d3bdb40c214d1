import argparse

import diffusers
import numpy as np
import pytest
import torch
from diffusers.loaders import single_file_utils as stock
from safetensors.torch import load_file, save_file

from benchmarks import architectures
from tests.families.kinds import TRANSFORMERS
from tests.models.stock import assert_same, edit_json, exported, opened, pipeline, state, stored
from trainer.base.errors import BadInput
from trainer.families import SPECS
from trainer.models import TensorInfo, single_file
from trainer.models.loading import load_component, load_pipeline


@pytest.fixture
def one_file(miniature, tmp_path):
    """A fine-tune of a miniature that differs from it in every tensor of every network, as one file."""

    def one_file(kind):
        pipe = pipeline(miniature(kind))
        generator = torch.Generator().manual_seed(0)
        trained = {
            name: tensor.add_(torch.randn(tensor.shape, generator=generator))
            for name, tensor in state(pipe).items()
            if tensor.is_floating_point() and not name.endswith(("lm_head.weight", "encoder.embed_tokens.weight"))
        }
        exported(miniature(kind), trained, tmp_path / "out", export_single_file=True)
        return tmp_path / "out/model.safetensors", pipe

    return one_file


@pytest.mark.parametrize("kind", ["sd", "sd2-v", "sdxl"])
def test_stock_diffusers_loads_the_whole_pipeline(kind, one_file, miniature):
    file, pipe = one_file(kind)
    loaded = type(pipe).from_single_file(file, config=str(miniature(kind)), local_files_only=True)
    assert_same(state(loaded), state(pipe))


@pytest.mark.parametrize("kind", TRANSFORMERS)
def test_stock_diffusers_loads_the_transformer(kind, one_file, miniature, monkeypatch):
    file, pipe = one_file(kind)
    if kind in ("flux", "flux_kontext", "chroma"):  # its converter takes every Flux to be 3,072 wide
        split = torch.split
        monkeypatch.setattr(torch, "split", lambda fused, sizes, dim: split(fused, [n // 96 for n in sizes], dim))
    cls = type(pipe.transformer)
    loaded = cls.from_single_file(file, config=str(miniature(kind)), subfolder="transformer", local_files_only=True)
    assert_same(loaded.state_dict(), pipe.transformer.state_dict())


@pytest.mark.parametrize("kind", ["sd2-v", "sdxl", *TRANSFORMERS])
def test_a_single_file_serves_as_the_base(kind, one_file, miniature, tmp_path):
    file, pipe = one_file(kind)
    model = opened(file, tmp_path, base_pipeline=miniature(kind))
    inside = model.spec.networks[:4] if kind.startswith("sd") else ("transformer",)
    tuned = {name: tensor for name, tensor in state(pipe).items() if name.partition(".")[0] in inside}
    assert_same(state(load_pipeline(model)), state(pipeline(miniature(kind))) | tuned)

    planned = opened(file, tmp_path, weights=False, base_pipeline=miniature(kind))
    assert {name: info.shape for name, info in planned.tensors(model.denoiser).items()} == {
        name: info.shape for name, info in model.tensors(model.denoiser).items()
    }
    assert planned.weight_files(model.denoiser)[0].stat().st_size < model.weight_files(model.denoiser)[0].stat().st_size


def test_files_as_other_tools_save_them(one_file, miniature, tmp_path):
    file, _ = one_file("sd")
    expected, tensors = stored(opened(file, tmp_path, base_pipeline=miniature("sd"))), load_file(file)
    early = {key.replace(".text_model.", "."): value.clone() for key, value in tensors.items()}
    lightning = {
        "state_dict": early | {"model_ema.decay": torch.tensor(0.9), "betas": torch.ones(1000)},
        "callbacks": {argparse.Namespace: argparse.Namespace(best=np.float64(0.1))},
        "global_step": 470000,
    }
    (tmp_path / "download").mkdir()
    torch.save(lightning, tmp_path / "download/v1.ckpt")
    assert_same(stored(opened(tmp_path / "download", tmp_path, base_pipeline=miniature("sd"))), expected)

    vae = {key.removeprefix("first_stage_model."): tensors[key] for key in tensors if key.startswith("first_stage")}
    save_file(vae, tmp_path / "vae.safetensors")
    model = opened(miniature("sd"), tmp_path, pretrained_vae_model_name_or_path=tmp_path / "vae.safetensors")
    assert_same(load_component(model, "vae").state_dict(), pipeline(tmp_path / "out").vae.state_dict())

    # Merging tools leave a LoRA's keys behind, and download tools lose the name.
    save_file(tensors | {"v_pred": torch.empty(0), "lora_te_fc1.alpha": torch.ones(())}, tmp_path / "128713")
    model = opened(tmp_path / "128713", tmp_path, base_pipeline=miniature("sd"))
    assert load_component(model, "scheduler").config.prediction_type == "v_prediction"


def test_sd_1_as_it_was_published_in_2022(miniature, copy_of, tmp_path):
    """The VAE's attention had other names, and CLIP stored its positions."""
    folder, expected = copy_of("sd"), state(pipeline(miniature("sd")))
    vae, clip = folder / "vae/diffusion_pytorch_model.safetensors", folder / "text_encoder/model.safetensors"
    tensors = {name: value.clone() for name, value in load_file(vae).items()}
    for new, old in {"to_q": "query", "to_k": "key", "to_v": "value", "to_out.0": "proj_attn"}.items():
        tensors = {name.replace(new, old): value for name, value in tensors.items()}
    assert "decoder.mid_block.attentions.0.proj_attn.weight" in tensors
    save_file(tensors, vae)
    tensors = {f"text_model.{k.removeprefix('text_model.')}": v.clone() for k, v in load_file(clip).items()}
    positions = len(tensors["text_model.embeddings.position_embedding.weight"])
    save_file(tensors | {"text_model.embeddings.position_ids": torch.arange(positions)[None]}, clip)
    assert_same(state(load_pipeline(opened(folder, tmp_path))), expected)

    trained = {name: value for name, value in expected.items() if not name.startswith("vae.")}
    exported(folder, trained, tmp_path / "out", export_single_file=True)
    file = tmp_path / "out/model.safetensors"
    single = diffusers.StableDiffusionPipeline.from_single_file(file, config=str(folder), local_files_only=True)
    for pipe in (pipeline(tmp_path / "out"), single, load_pipeline(opened(file, tmp_path, base_pipeline=folder))):
        assert_same(state(pipe), expected)


def test_files_that_cannot_be_trained_are_refused(one_file, miniature, copy_of, tmp_path):
    file, _ = one_file("flux")
    tensors, entry = load_file(file), "model.diffusion_model.input_blocks.0.0.weight"
    for content, base, cause in [
        (tensors, "flux-schnell", r"guidance_in.*no place.*not like"),
        (tensors, "sd", "--base_pipeline"),
        (tensors | {"txt_in.weight": torch.ones(32, 25)}, "flux", r"txt_in\.weight has the shape \(32, 25\)"),
        ({key: value for key, value in tensors.items() if key != "txt_in.bias"}, "flux", r"lacks txt_in\.bias"),
        (tensors | {"img_in.weight": torch.ones(32, 384)}, "flux", "Fill"),
        ({key: value.to(torch.int8) for key, value in tensors.items()}, "flux", "quantised"),
        ({entry: torch.ones(16, 9, 3, 3)}, "sd", "inpainting"),
        ({"control_model.input_hint_block.0.weight": torch.ones(1)}, "sd", "ControlNet"),
        ({"lora_unet_x.lora_up.weight": torch.ones(1)}, "sd", "is a LoRA"),
    ]:
        save_file(content, tmp_path / "bad.safetensors")
        with pytest.raises(BadInput, match=cause):
            opened(tmp_path / "bad.safetensors", tmp_path, base_pipeline=miniature(base))
    (tmp_path / "flux.gguf").write_bytes(b"GGUF\x03\0\0\0" + bytes(64))
    with pytest.raises(BadInput, match="GGUF"):
        opened(tmp_path / "flux.gguf", tmp_path)


def test_a_v_prediction_export_says_so(copy_of, tmp_path):
    base = copy_of("sdxl")
    edit_json(base / "scheduler/scheduler_config.json", prediction_type="v_prediction")
    exported(base, {}, tmp_path / "out", export_single_file=True)
    assert "v_pred" in load_file(tmp_path / "out/model.safetensors")


REAL = {
    "sd15": ("sd", "v1"),
    "sdxl": ("sdxl", "xl_base"),
    "sd35": ("sd3", "sd35"),
    "flux": ("flux", "flux-dev"),
    "flux2-klein": ("flux2", "flux-2"),
}


@pytest.mark.parametrize("kind", REAL)
def test_names_fit_the_real_architectures(kind, tmp_path):
    """diffusers' own converters must turn our names and shapes back into those of the full-size networks."""
    family, recognised_as = REAL[kind]
    denoiser = architectures.empty(kind, "unet" if family in ("sd", "sdxl") else "transformer")
    networks, checkpoint, infos = {}, {}, {}
    for component, section in SPECS[family].sections(denoiser.config).items():
        if section.exported:
            network = networks[component] = architectures.empty(kind, component) if networks else denoiser
            wanted = {name: TensorInfo(tuple(v.shape), "F32", tmp_path, 0) for name, v in network.state_dict().items()}
            config = network.config if isinstance(network, diffusers.ModelMixin) else {}
            for key, made in single_file.pack(wanted, section, config).items():
                checkpoint[key] = torch.empty(made.shape, device="meta")
                infos[key] = TensorInfo(made.shape, "F32", tmp_path, 0)

    found = stock.infer_diffusers_model_type(checkpoint)
    assert found.startswith(recognised_as)
    if family in ("sd", "sdxl", "flux"):
        usual = stock.DIFFUSERS_DEFAULT_PIPELINE_PATHS[found]["pretrained_model_name_or_path"]
        assert single_file.usual_pipeline(infos, kind) == usual

    def part(prefix):
        return {key.removeprefix(prefix): value for key, value in checkpoint.items() if key.startswith(prefix)}

    converters = {
        "unet": lambda network: stock.convert_ldm_unet_checkpoint(dict(checkpoint), network.config),
        "vae": lambda network: stock.convert_ldm_vae_checkpoint(dict(checkpoint), network.config),
        "transformer": lambda _: getattr(stock, f"convert_{family}_transformer_checkpoint_to_diffusers")(
            dict(checkpoint)
        ),
        "text_encoder": lambda _: stock.convert_ldm_clip_checkpoint(checkpoint, "text_encoders.clip_l.transformer."),
        "text_encoder_2": lambda network: (
            part("text_encoders.clip_g.transformer.")
            or stock.convert_open_clip_checkpoint(network, checkpoint, "conditioner.embedders.1.model.")
        ),
    }
    for component, network in networks.items():
        converted, expected = (
            {name.removeprefix("text_model."): value.shape for name, value in tensors.items()}
            for tensors in (converters[component](network), network.state_dict())
        )
        assert converted == expected


def renamed(tensors, within, names):
    for old, new in names.items():
        tensors = {key.replace(old, new) if within in key else key: value for key, value in tensors.items()}
    return tensors


def test_parts_that_converters_named_otherwise_are_read(one_file, miniature, tmp_path):
    file, pipe = one_file("sdxl")
    expected, tensors = stored(opened(file, tmp_path, base_pipeline=miniature("sdxl"))), load_file(file)
    attention = {".q.": ".to_q.", ".k.": ".to_k.", ".v.": ".to_v.", ".proj_out.": ".to_out.0."}
    mixed = {
        key: value.squeeze() if "attn_1.to_" in key else value
        for key, value in renamed(tensors, "mid.attn_1", attention).items()
        if not key.endswith("text_projection")
    }
    mixed["conditioner.embedders.1.model.text_projection.weight"] = pipe.text_encoder_2.text_projection.weight.data
    unconverted = {key: value for key, value in tensors.items() if not key.startswith("first_stage_model.")}
    unconverted |= {f"vae.{name}": value for name, value in pipe.vae.state_dict().items()}
    for name, content in {"mixed": mixed, "unconverted": unconverted}.items():
        assert content.keys() != tensors.keys()
        save_file(content, tmp_path / name)
        assert_same(stored(opened(tmp_path / name, tmp_path, base_pipeline=miniature("sdxl"))), expected)


def test_a_part_that_is_there_and_cannot_be_read_is_refused(one_file, miniature, tmp_path):
    file, _ = one_file("sd")
    tensors, bad = load_file(file), tmp_path / "bad.safetensors"
    int8 = {key: value.to(torch.int8) for key, value in tensors.items() if key.startswith("cond_stage")}
    for content, cause in [
        (renamed(tensors, "cond_stage", {"fc1": "dense"}), r"lacks cond_stage.*fc1.*text_encoder cannot be read"),
        (renamed(tensors, "cond_stage", {".transformer.": ".clip."}), "no place. Its text_encoder cannot be read"),
        (tensors | int8, "quantised.*text_encoder cannot be read"),
        (renamed(tensors, "first_stage", {"stage_model.": "stage_model.inner."}), "VAE cannot be read"),
    ]:
        save_file(content, bad)
        with pytest.raises(BadInput, match=cause):
            opened(bad, tmp_path, base_pipeline=miniature("sd"))
        model = opened(bad, tmp_path, base_pipeline=miniature("sd"), fall_back_to_pipeline=True)
        part = "vae" if "VAE" in cause else "text_encoder"
        assert model.fingerprint(part) == opened(miniature("sd"), tmp_path).fingerprint(part)
    model = opened(bad, tmp_path, base_pipeline=miniature("sd"), pretrained_vae_model_name_or_path=miniature("sd"))
    assert model.fingerprint("vae") == opened(miniature("sd"), tmp_path).fingerprint("vae")
