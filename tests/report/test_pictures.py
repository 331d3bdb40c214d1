"""Pictures after the export, and the page that compares a batch's runs."""

import json
import re
from pathlib import Path

import pytest

from tests.harness import train
from trainer import cli
from trainer.base.errors import Stopped
from trainer.report.scoring.encoders import Dino

PROMPTS = ("sks on the <b>moon</b>", "一只 sks")


def stop_at_the_third_picture():
    from trainer.train.sampling import Sampler

    draw, drawn = Sampler._draw, []

    def counted(sampler, requests):
        drawn.append(requests)
        if len(drawn) == 3:
            raise Stopped
        return draw(sampler, requests)

    Sampler._draw = counted


def files(output):
    return {file: file.stat().st_mtime_ns for file in (output / "pictures").glob("*.png")}


def test_pictures_resume_and_are_ranked_and_compared(settings, scoring_models, photos, tmp_path):
    shared = settings(rank=2, export_prompt=PROMPTS, export_num_images=2, learning_rate=0.05, **scoring_models)
    with pytest.raises(Stopped):
        train(before=stop_at_the_third_picture, **shared)
    before = files(tmp_path / "output")
    output = train(**shared, sample_batch_size=2)  # which the planner may change
    assert len(before) == 2 and len(files(output)) == 4 and before.items() <= files(output).items()

    ranking = json.loads((output / "pictures/ranking.json").read_text())["pictures"]
    dino = Dino(Path(scoring_models["dino_model"]))
    subject = dino.pictures(sorted(photos.iterdir()))
    likeness = [(dino.pictures([output / each["file"]]) @ subject.T).mean().item() for each in ranking]
    assert likeness == sorted(set(likeness), reverse=True)
    assert likeness == pytest.approx([each["scores"]["subject_fidelity"] for each in ranking], abs=1e-5)

    other = {"output_dir": str(tmp_path / "other"), "learning_rate": 0.0001}
    untrained = {file.read_bytes() for file in files(train(**shared | other))}
    assert len(untrained) == 4 and not untrained & {file.read_bytes() for file in files(output)}

    file, page = tmp_path / "runs.yaml", tmp_path / "runs.html"
    file.write_text(json.dumps(shared | {"runs": [{}, other, {"output_dir": str(tmp_path / "later")}]}))
    assert [cli.main(["status", str(file), "--page", str(to)]) for to in (page, page, file)] == [0, 0, 2]
    text = page.read_text()
    assert re.findall("<th><code>(.*?)<", text) == ["learning_rate"] and text.count("<img") == 8
    assert "<b>moon" not in text and "&lt;b&gt;moon" in text and ">waiting<" in text
