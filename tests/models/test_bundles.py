"""Single files as ComfyUI's users have them: in fp8, and with their text encoders inside."""

import json
import re

import pytest
import torch
from safetensors.torch import load_file, save_file

from tests.harness import metrics, train
from tests.models.stock import assert_same, exported, opened, stored
from trainer import cli
from trainer.base.errors import BadInput
from trainer.models.floats import decode
from trainer.state.manifest import MANIFEST, Manifest
from trainer.state.record import RECORD

E4M3, E5M2 = torch.float8_e4m3fn, torch.float8_e5m2
T5 = "text_encoders.t5xxl.transformer."


def within(tensors, prefix):
    return {name.removeprefix(prefix): value for name, value in tensors.items() if name.startswith(prefix)}


@pytest.fixture
def bundle(miniature, tmp_path):
    """A miniature's denoiser as a bundle names it."""

    def bundle(kind):
        exported(miniature(kind), {}, tmp_path / "out", export_single_file=True)
        return {f"model.diffusion_model.{k}": v for k, v in load_file(tmp_path / "out/model.safetensors").items()}

    return bundle


@pytest.fixture
def flux(bundle, miniature, tmp_path):
    t5 = within(stored(opened(miniature("flux"), tmp_path)), "text_encoder_2.")
    return bundle("flux") | {T5 + name: value for name, value in t5.items()}


@pytest.fixture
def read(miniature, tmp_path):
    def read(tensors, kind="flux", name="bundle.safetensors", **changes):
        save_file(tensors, tmp_path / name)
        return stored(opened(tmp_path / name, tmp_path, base_pipeline=miniature(kind), **changes))

    return read


@pytest.mark.parametrize(("dtype", "name"), [(E4M3, "F8_E4M3"), (E5M2, "F8_E5M2")])
def test_every_fp8_code_means_what_it_does_to_torch(dtype, name):
    expected = torch.arange(256, dtype=torch.uint8).view(dtype).float()
    torch.testing.assert_close(torch.tensor(decode(bytes(range(256)), name)), expected, rtol=0, atol=0, equal_nan=True)


def test_plain_fp8_is_read_unless_the_pipelines_part_is_asked_for(flux, read):
    narrow = {name: value.to(E5M2 if name.startswith(T5) else E4M3) for name, value in flux.items()}
    assert_same(read(narrow), read({name: value.bfloat16() for name, value in narrow.items()}))
    fallen = read(narrow, fall_back_to_pipeline=True)
    assert_same(within(fallen, "text_encoder_2."), within(flux, T5))
    assert_same(within(fallen, "transformer."), within(read(narrow), "transformer."))


@pytest.mark.parametrize(
    ("scale_name", "other"),
    [("scale_weight", "scale_input"), pytest.param("weight_scale", "input_scale", marks=pytest.mark.families)],
)
def test_scaled_fp8_is_its_dequantised_twin(flux, read, settings, miniature, tmp_path, scale_name, other):
    scaled, twin = flux | {"model.diffusion_model.scaled_fp8": torch.empty(0, dtype=E4M3)}, dict(flux)
    for name, weight in flux.items():
        if weight.ndim == 2:
            layer, scale = name.removesuffix("weight"), weight.abs().max() / 448
            scaled[name] = (weight / scale).to(torch.float16 if "txt_in" in name else E4M3)
            scaled |= {layer + scale_name: scale, layer + other: torch.tensor(3.0)}
            twin[name] = (scaled[name].float() * scale).bfloat16()
    assert_same(read(scaled, name="scaled"), read(twin, name="twin"))
    if scale_name == "weight_scale":
        job = {"base_pipeline": str(miniature("flux")), "rank": 2, "max_train_steps": 1}
        jobs = [
            settings(name=f"{n}-run", pretrained_model_name_or_path=str(tmp_path / n), **job)
            for n in ("scaled", "twin")
        ]
        first, second = (metrics(train(**each))[0]["loss"] for each in jobs)
        assert first == second


@pytest.mark.parametrize("layer", ["model.diffusion_model.txt_in", f"{T5}shared"])
@pytest.mark.parametrize(("scale", "count"), [("weight_scale", 2), ("weight_scale_inv", 1), ("weight.scale", 1)])
def test_fp8_with_a_scale_that_is_not_understood_is_refused(flux, read, layer, scale, count):
    odd = {f"{layer}.weight": flux[f"{layer}.weight"].to(E4M3), f"{layer}.{scale}": torch.ones(count)}
    with pytest.raises(BadInput, match="is quantised" if T5 in layer else r"txt_in\.weight is in fp8.* one scale"):
        read(flux | odd)


@pytest.mark.parametrize("kind", ["flux2", "z-image", "qwen-image", "flux2-dev", "krea2"])
def test_a_bundled_language_model_is_read(kind, bundle, read, miniature, tmp_path):
    stock = within(stored(opened(miniature(kind), tmp_path)), "text_encoder.")
    tuned, tensors = dict(stock), bundle(kind)
    for name, value in stock.items():
        if not re.search("visual|vision|projector|lm_head", name):
            key = re.search(r"(layers|embed_tokens|norm)\..*", name)[0]
            tuned[name] = tensors[f"text_encoders.some_4b.transformer.model.{key}"] = value + 1
    assert_same(within(read(tensors, kind), "text_encoder."), tuned)
    assert_same(within(read(tensors, kind, fall_back_to_pipeline=True), "text_encoder."), stock)
    del tensors["text_encoders.some_4b.transformer.model.norm.weight"]
    with pytest.raises(BadInput, match=r"lacks .*norm\.weight.*--fall_back_to_pipeline"):
        read(tensors, kind)


@pytest.mark.families
def test_a_run_that_was_stored_on_the_pipelines_t5_goes_on_with_it(flux, read, settings, miniature, tmp_path):
    read({name: value.to(E4M3) if name.startswith(T5) else value for name, value in flux.items()})
    base = {"pretrained_model_name_or_path": str(tmp_path / "bundle.safetensors")}
    job = settings(**base, base_pipeline=str(miniature("flux")), max_train_steps=1)
    output = train(**job, fall_back_to_pipeline=True)
    file, record = output / "checkpoint-1" / MANIFEST, json.loads((output / RECORD).read_text())
    manifest = Manifest.decode(file.read_bytes(), "")
    del manifest.settings["fall_back_to_pipeline"], record["settings"]["fall_back_to_pipeline"]
    file.write_bytes(manifest.encode())
    (output / RECORD).write_text(json.dumps(record))
    assert cli.main(["export", str(output), str(tmp_path / "export"), f"--work_dir={tmp_path}"]) == 0
    assert [row["step"] for row in metrics(train(**job | {"max_train_steps": 2}))] == [1, 2]
