"""A sweep, as the batch's page and W&B show it."""

import base64
import io
import json
import re

import pytest
from PIL import Image

from tests.report.conftest import scoring_models  # noqa: F401
from tests.report.wandb_stand_in import fields, read_records
from trainer import cli


@pytest.mark.families
def test_a_sweep_is_one_page_and_one_group(runs_file, workers, scoring_models, tmp_path, monkeypatch):  # noqa: F811
    monkeypatch.delenv("WANDB_RUN_GROUP", raising=False)
    monkeypatch.setenv("WANDB__DISABLE_STATS", "true")
    (held := tmp_path / "held").mkdir()
    Image.new("RGB", (48, 48), "red").save(held / "red.png")
    shared = {"validation_data_dir": str(held), "export_prompt": ["sks b", "sks a"], "export_num_images": 2}
    rates = ({"learning_rate": rate} for rate in (1e-12, 2e-12, 0.1))
    file = runs_file(*rates, file="rates.yaml", report_to="wandb", **shared, **scoring_models)
    assert cli.main(["batch", file, "--cpu"]) == 0
    assert cli.main(["status", file, "--page", str(tmp_path / "page.html")]) == 0

    header, *rows = (tmp_path / "page.html").read_text().split("<tr>")[1:]
    assert re.findall("<code>(.*?)<", header) == ["learning_rate"]
    pictures, runs = [], []
    for number, row in enumerate(rows):
        output = tmp_path / f"out-{number}"
        loss = json.loads((output / "metrics.jsonl").read_text().splitlines()[-1])["held_out_loss"]
        ranking = json.loads((output / "pictures/ranking.json").read_text())["pictures"]
        likeness = sum(each["scores"]["subject_fidelity"] for each in ranking) / 4
        assert f"<td>{loss:.4f}</td>" in row and f"<td>{likeness:.3f}</td>" in row
        assert re.findall('alt="(.*?)"', row) == ["sks a", "sks a", "sks b", "sks b"]
        encoded = re.findall('base64,(.*?)"', row)
        pictures.append([Image.open(io.BytesIO(base64.b64decode(each))).tobytes() for each in encoded])

        (records,) = map(read_records, output.glob("wandb/*/*.wandb"))
        runs.append(next(record.run for record in records if record.HasField("run")))
        logged = [fields(record.history.item) for record in records if record.HasField("history")]
        assert (logged[-1]["step"], logged[-1]["scores/held_out_loss"]) == (3, loss)
    # The two that learn nothing are equal, picture for picture, only if prompts and seeds line up.
    assert pictures[0] == pictures[1] != pictures[2] and len(set(pictures[0])) == 4
    assert [run.run_group for run in runs] == ["rates"] * 3 and len({run.run_id for run in runs}) == 3
