"""`sample` on whatever holds weights, against the stock pipeline."""

import json
import queue
from io import BytesIO
from pathlib import Path
from unittest.mock import Mock

import numpy as np
import pytest
import torch
from PIL import Image

from tests.harness import train
from tests.models.stock import add_lora, exported, opened, pipeline, usual_layers
from tests.storage.buckets import bucket, s3_server
from trainer.base import console
from trainer.base.errors import BadInput
from trainer.base.storage import open_store
from trainer.cli import main
from trainer.commands.sample.destination import Destination
from trainer.commands.sample.prompts import read_prompts

__all__ = ["bucket", "s3_server"]

SMALL = ("--num_images", 1, "--seed", 3, "--width", 32, "--height", 32, "--num_inference_steps", 2)


@pytest.fixture
def sample(capsys, tmp_path, monkeypatch):
    """The pictures by prompt, or the message of a refusal."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("trainer.cli.setup_logging", lambda: None)

    def sample(location, *flags, code=0):
        capsys.readouterr()
        assert main(["sample", *map(str, (location, *SMALL, *flags)), "--json", "--work_dir", "scratch"]) == code
        printed = capsys.readouterr()
        assert not list(Path("scratch").rglob("sample-*"))
        return printed.err if code else json.loads(printed.out)["pictures"]

    return sample


@pytest.fixture
def draw(sample):
    return lambda *arguments: pixels(Image.open(sample(*arguments, "--prompt", "sks")["sks"][0]))


def pixels(picture):
    return np.asarray(picture, dtype=int)


def stock(pipe, **options):
    generator = torch.Generator().manual_seed(3)
    return pixels(
        pipe(prompt="sks", width=32, height=32, num_inference_steps=2, generator=generator, **options).images[0]
    )


def gap(one, other):
    return np.abs(one - other).max()


@pytest.mark.parametrize("method", ["lora", "full"])
def test_a_checkpoint_and_its_export_draw_what_a_run_that_ended_there_draws(method, settings, sample, draw):
    job = settings("sd", method=method, learning_rate=3e-2, max_train_steps=1, export_single_file=method == "full")
    early = draw(output := train(**job))
    assert gap(draw(train(**job | {"max_train_steps": 2})), early) > 1
    assert gap(draw(output / "checkpoint-1"), early) == 0

    assert main(["export", str(output / "checkpoint-1"), "exported", "--work_dir", "scratch"]) == 0
    base = job["pretrained_model_name_or_path"]
    if method == "lora":
        assert gap(draw("exported", "--pretrained_model_name_or_path", base), early) <= 1
        assert "Name its base model" in sample("exported", "--prompt", "sks", code=2)
    else:
        assert gap(draw("exported"), early) == 0
        assert gap(draw("exported/model.safetensors", "--base_pipeline", base), early) == 0
        assert "is no LoRA" in sample("exported", "--prompt", "sks", "--lora_scale", 0.5, code=2)
        assert "--instance_data_dir" in sample("exported", "--prompt", "sks", "--score", code=2)


@pytest.mark.parametrize("kind", ["sd", "flux", "flux2", "qwen-image"])
def test_a_lora_beside_its_base_with_a_strength_and_a_negative_prompt(kind, miniature, sample, draw, tmp_path):
    model, half = opened(miniature(kind), tmp_path), pipeline(miniature(kind))
    exported(miniature(kind), add_lora(half, usual_layers(model), alpha=8), tmp_path / "out", rank=4, lora_alpha=16)
    lora = ("out/pytorch_lora_weights_kohya.safetensors", "--pretrained_model_name_or_path", miniature(kind))
    length = {name: value for name, value in model.defaults("lora").items() if name == "max_sequence_length"}
    guidance = {"true_cfg_scale": 4, "negative_prompt": ""} if kind == "qwen-image" else {"guidance_scale": 4}
    plain = stock(half, **guidance, **length)
    assert gap(draw(*lora, "--guidance_scale", 4, "--lora_scale", 0.5), plain) <= 1
    assert gap(draw(*lora, "--guidance_scale", 4), plain) > 1

    negative, flags = {"negative_prompt": "a toy"}, ("--negative_prompt", "a toy")
    assert "--negative_prompt" in sample(*lora, "--prompt", "sks", *flags, "--guidance_scale", 1, code=2)
    if kind == "flux":
        negative, flags = negative | {"true_cfg_scale": 3}, (*flags, "--true_cfg_scale", 3)
    if kind == "flux2":
        negative = {"negative_prompt_embeds": half.encode_prompt("a toy", **length)[0]}
    steered = stock(half, **guidance | length | negative)
    assert gap(draw(*lora, "--guidance_scale", 4, "--lora_scale", 0.5, *flags), steered) <= 1 < gap(steered, plain)


def test_a_file_of_prompts_to_a_bucket(bucket, miniature, sample, draw):
    Path("prompts.txt").write_bytes("# ideas\r\nsks\r\n\r\n  a café,\xa0at night \r\n".encode("utf-16"))
    store = open_store(bucket.url("pictures"))
    store.write("0001-sks.png", b"mine")
    made = sample(miniature("sd"), "--prompts_file", "prompts.txt", "--dest", store.url())
    assert made == {"sks": [store.url("0002-sks.png")], "a café, at night": [store.url("0003-a-caf-at-night.png")]}
    assert (store.read("0001-sks.png"), store.read("0002-sks.txt")) == (b"mine", b"sks\n")
    assert gap(pixels(Image.open(BytesIO(store.read("0002-sks.png")))), draw(miniature("sd"))) == 0


def test_files_that_appear_meanwhile_are_not_replaced(bucket, tmp_path):
    for location in (str(tmp_path), bucket.url("pictures")):
        destination, store = Destination(location), open_store(location)
        theirs = {"0001-sks.png": b"a picture", "0002-sks.txt": b"a note"}
        for name, content in theirs.items():
            store.write(name, content)
        assert destination.add(b"ours", "sks").endswith("/0003-sks.png")
        assert {name: store.read(name) for name in theirs} == theirs


def test_lists_that_would_be_drawn_as_text_are_refused(tmp_path):
    for name, text, cause in [
        ("kohya.txt", "sks\nsks dog --n blurry --w 768\n", "Line 2 .* --n,"),
        ("list.json", '["sks"]', "plain text"),
        ("empty.txt", "# later\n\n", "no prompt"),
    ]:
        (tmp_path / name).write_text(text)
        with pytest.raises(BadInput, match=cause):
            read_prompts(tmp_path / name)


@pytest.mark.families
def test_the_placeholder_is_the_runs_instance_prompt(sample, settings, miniature):
    output = train(**settings("sd", rank=2, max_train_steps=1))
    assert list(sample(output, "--prompt=[trigger] in snow", *SMALL)) == ["a photo of sks toy in snow"]
    assert "Write the words out" in sample(miniature("sd"), "--prompt=[trigger] in snow", code=2)


@pytest.mark.families
def test_the_gpus_cap_is_the_runs_unless_another_is_given(sample, settings, monkeypatch):
    output, caps = train(**settings("sd", rank=2, max_train_steps=1, gpu_memory=7)), []

    def too_large(model, lora, settings, pixels):
        caps.append(settings.gpu_memory)
        return Mock(side_effect=torch.OutOfMemoryError)

    monkeypatch.setattr("trainer.train.stock._pipeline", too_large)
    for flags in ((), ("--gpu_memory", 11)):
        assert "raise --gpu_memory" in sample(output, "--prompt", "sks", *flags, code=2)
    assert caps == [7, 11]
    assert "not a positive number" in sample(output, "--prompt", "sks", "--gpu_memory", 0, code=2)


def test_a_slow_start_is_announced(sample, miniature, monkeypatch):
    said = queue.SimpleQueue()
    monkeypatch.setattr(console, "LONGEST_SILENCE", 0.01)
    monkeypatch.setattr(console.log, "info", lambda template, *values: said.put(template % values))

    def load(*_):
        raise BadInput(said.get(timeout=30))

    monkeypatch.setattr("trainer.train.stock.StockSampler", load)
    assert "Loading the model (" in sample(miniature("sd"), "--prompt", "sks", code=2)
