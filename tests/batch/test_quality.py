"""The paper's table, on a miniature."""

import json
import shutil
from unittest.mock import Mock

import pytest
import safetensors.torch
import torch
import transformers
from PIL import Image
from torch.nn.functional import cosine_similarity

from tests.models.stock import add_lora, pipeline
from tests.report.conftest import scoring_models  # noqa: F401
from tests.report.test_quality import LISTING
from trainer.base.errors import BadInput, Stopped
from trainer.commands import quality


@pytest.fixture
def evaluate(miniature, photos, scoring_models, tmp_path, capsys):  # noqa: F811
    shutil.copytree(photos, tmp_path / "dataset/old_bear")
    (tmp_path / "dataset/rex").mkdir()
    Image.new("RGB", (48, 48), "brown").save(tmp_path / "dataset/rex/00.jpg")
    (tmp_path / "dataset/prompts_and_classes.txt").write_text(LISTING)
    base = shutil.copytree(miniature("flux"), tmp_path / "base")
    settings = {"pretrained_model_name_or_path": base, "rank": 2, "max_train_steps": 2, "num_class_images": 2}
    settings |= {"num_inference_steps": 1, "work_dir": tmp_path / "work", "cpu": True, **scoring_models}

    def evaluate(**changes):
        capsys.readouterr()
        flags = [f"--{name}={value}" for name, value in (settings | changes).items()]
        assert quality.main([str(tmp_path / "dataset"), str(tmp_path / "results"), *flags]) == 0
        lines = [line.strip("| ").split(" | ") for line in capsys.readouterr().out.splitlines() if line[:1] == "|"]
        assert lines[0] == ["DINO", "CLIP-I", "CLIP-T"]
        return {name: list(map(float, cells)) for name, *cells in lines[2:]}

    return evaluate


@torch.no_grad()
def by_transformers(models, photos, output):
    ranking = json.loads((output / "pictures/ranking.json").read_text())["pictures"]
    drawn, prompts = [output / each["file"] for each in ranking], [each["prompt"] for each in ranking]
    images, count = [Image.open(file) for file in (*drawn, *photos.iterdir())], len(drawn)
    dino, clip = models["dino_model"], models["clip_model"]
    pixels = transformers.BitImageProcessorPil.from_pretrained(dino)(images, return_tensors="pt")
    by_dino = transformers.Dinov2Model.from_pretrained(dino)(**pixels).pooler_output
    pixels = transformers.CLIPImageProcessorPil.from_pretrained(clip)(images, return_tensors="pt")
    tokens = transformers.AutoTokenizer.from_pretrained(clip)(prompts, padding=True, return_tensors="pt")
    by_clip = transformers.CLIPModel.from_pretrained(clip)(**pixels, **tokens)
    pairs = [(each[:count, None], each[None, count:]) for each in (by_dino, by_clip.image_embeds)]
    pairs.append((by_clip.image_embeds[:count], by_clip.text_embeds))
    return sorted(prompts), [cosine_similarity(*pair, dim=-1).mean().item() for pair in pairs]


@pytest.mark.families
def test_the_table_is_of_these_settings_or_is_refused(evaluate, workers, scoring_models, tmp_path):  # noqa: F811
    rows = evaluate()
    wanted = {"old_bear": ["a dusty sks stuffed animal", "a sks stuffed animal under a lamp"]}
    for name, prompts in (wanted | {"rex": ["a sks dog asleep"]}).items():
        drawn, scores = by_transformers(scoring_models, tmp_path / "dataset" / name, tmp_path / "results/runs" / name)
        assert drawn == sorted(prompts * 4) and rows[name] == pytest.approx(scores, abs=1e-3)
    means = [(first + second) / 2 for first, second in zip(rows["old_bear"], rows["rex"], strict=True)]
    assert rows["mean of 2"] == pytest.approx(means, abs=1e-3) and len(workers.started) == 1

    stored = {file: file.stat().st_mtime_ns for file in tmp_path.glob("results/runs/*/**/*.safetensors")}
    other = transformers.Dinov2Model(transformers.Dinov2Config.from_pretrained(scoring_models["dino_model"]))
    other.save_pretrained(shutil.copytree(scoring_models["dino_model"], tmp_path / "dino"))
    rescored = evaluate(dino_model=tmp_path / "dino")["rex"]
    assert rescored[0] != rows["rex"][0] and rescored[1:] == rows["rex"][1:]
    assert stored and stored == {file: file.stat().st_mtime_ns for file in stored}

    with pytest.raises(BadInput, match="other settings, as"):
        evaluate(num_inference_steps=2)
    Image.new("RGB", (48, 48), "black").save(tmp_path / "dataset/rex/00.jpg")
    with pytest.raises(BadInput, match="other photos or prompts for rex, as"):
        evaluate()
    weights = next(tmp_path.glob("base/transformer/*.safetensors"))
    safetensors.torch.save_file(
        {key: value * 2 for key, value in safetensors.torch.load_file(weights).items()}, weights
    )
    with pytest.raises(BadInput, match="other base weights"):
        evaluate()


@pytest.mark.parametrize(
    ("changes", "message"),
    [({"instance_prompt": "a dog"}, "--instance_prompt would replace"), ({"clip_model": "./gone"}, "needs both")],
)
def test_what_would_spoil_the_table_is_refused_before_training(evaluate, tmp_path, changes, message):
    with pytest.raises(BadInput, match=message):
        evaluate(**changes)
    assert not (tmp_path / "results/runs").exists() and not (tmp_path / "results/.dreamfleet/asked.json").exists()


@pytest.mark.families
@pytest.mark.parametrize("flag", ["pretrained_lora_name_or_path", "assistant_lora_name_or_path"])
def test_a_lora_that_was_replaced_gets_no_old_table(evaluate, miniature, tmp_path, monkeypatch, flag):
    weights = add_lora(pipeline(miniature("flux")), {"transformer": ["to_q"]}, rank=2, alpha=2)
    file = tmp_path / "lora.safetensors"
    safetensors.torch.save_file(weights, file)
    monkeypatch.setattr(quality.batch, "main", Mock(side_effect=Stopped))
    for _ in range(2):
        with pytest.raises(Stopped):
            evaluate(**{flag: file})
    safetensors.torch.save_file({name: 2 * tensor for name, tensor in weights.items()}, file)
    with pytest.raises(BadInput, match="other masks or LoRAs for old_bear"):
        evaluate(**{flag: file})
