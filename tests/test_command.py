"""The installed command, from the outside."""

import io
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from PIL import Image

from trainer import cli
from trainer.base.errors import BadInput
from trainer.base.storage import open_store
from trainer.commands import demo
from trainer.state.record import RECORD, Record

ENTRYPOINT = Path(__file__).parents[1] / "entrypoint.py"


def flags(settings):
    return [f"--{name}={value}" for name, value in settings.items()]


@pytest.mark.families
def test_the_demo_trains_under_zero3_with_no_compiler_or_ninja(tmp_path):
    output = tmp_path / "demo-output"
    command = [
        sys.executable,
        ENTRYPOINT,
        "demo",
        "--max_train_steps=3",
        "--global_batch_size=2",
        "--lr_warmup_steps=1",
        "--num_inference_steps=2",
    ]
    bare = os.environ | {"PATH": str(tmp_path / "nothing"), "DREAMFLEET_WORK_DIR": str(tmp_path / "work")}
    done = subprocess.run(command, cwd=tmp_path, env=bare, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert "on 2 ranks (fp32, ZeRO-3)" in done.stderr
    assert "warn" not in done.stderr.lower()
    assert len((output / "metrics.jsonl").read_text().splitlines()) == 3
    assert Image.open(output / "contact-sheet.png").height > 3 * 40


def test_the_demo_leaves_the_output_of_an_earlier_version_alone(tmp_path):
    output = tmp_path / "demo-output"
    earlier = Record(run="1", state="finished", settings={"pretrained_model_name_or_path": "/scratch/demo-model"})
    open_store(str(output)).write(RECORD, earlier.encode())
    with pytest.raises(BadInput, match="another version of the demo"):
        demo.main([f"--output_dir={output}", f"--work_dir={tmp_path / 'work'}"])
    assert (output / RECORD).read_bytes() == earlier.encode()
    assert not list(tmp_path.rglob("demo-model*"))


def test_plan_has_the_promised_keys(settings, capsys):
    job = flags(settings(zero_stage=3, nproc_per_node=2))
    capsys.readouterr()  # building the first miniature imports DeepSpeed, which prints a line
    assert cli.main(["plan", "--json", *job]) == 0
    plan = json.loads(capsys.readouterr().out)
    assert plan.keys() >= {"scheduler", "hosts", "node_rank", "master_addr", "master_port", "settings", "memory"}
    assert (plan["nproc_per_node"], plan["world_size"], plan["hostfile"].split()[1]) == (2, 2, "slots=2")
    assert plan["deepspeed"]["zero_optimization"]["stage"] == 3


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"instance_data_dir": "absent"}, "absent"),
        ({"instance_data_dir": "empty"}, "empty"),
        ({"instance_data_dir": "torn"}, "robot-0.png"),
        ({"learning_rat": 1}, "learning_rate"),
        ({"pretrained_model_name_or_path": "./other"}, "KandinskyPipeline"),
        ({"resolution": 33}, "divides by"),
        ({"output_dir": "torn/robot-1.png/output"}, "robot-1.png"),
        ({"fp8_matmul": True}, "needs a LoRA"),
    ],
    ids=str,
)
def test_bad_input_exits_2_with_its_cause(settings, photos, tmp_path, change, cause):
    (tmp_path / "empty").mkdir()
    torn = shutil.copytree(photos, tmp_path / "torn") / "robot-0.png"
    torn.write_bytes(torn.read_bytes()[:200])
    (tmp_path / "other").mkdir()
    (tmp_path / "other" / "model_index.json").write_text('{"_class_name": "KandinskyPipeline"}')
    command = [sys.executable, ENTRYPOINT, *flags(settings(**change))]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 2
    assert cause in done.stderr.partition("dreamfleet: error: ")[2]
    assert "Traceback" not in done.stderr


def test_plan_escapes_what_stdout_cannot_encode(settings, monkeypatch):
    job = flags(settings(instance_prompt="a café"))
    monkeypatch.setattr(sys, "stdout", io.TextIOWrapper(io.BytesIO(), encoding="ascii"))
    assert cli.main(["plan", *job]) == 0
    assert rb"instance_prompt: a caf\xe9" in sys.stdout.buffer.getvalue()


@pytest.mark.parametrize(
    ("size", "stored", "given", "crops"),
    [
        ((40, 40), {}, "", False),
        ((60, 40), {}, "", True),
        ((40, 40), {"center_crop": True}, "", True),
        ((40, 40), {}, "--aspect_ratio_buckets 32,48", True),
        ((40, 40), {}, "--with_prior_preservation --class_prompt toy --class_data_dir wide", True),
    ],
)
def test_the_demo_crops_where_shapes_or_the_run_so_far_call_for_it(tmp_path, monkeypatch, size, stored, given, crops):
    launched = []
    monkeypatch.chdir(tmp_path)
    (tmp_path / "wide").mkdir()
    Image.new("RGB", (80, 40), "red").save(tmp_path / "wide/one.png")
    monkeypatch.setattr(demo, "launch", lambda settings: launched.append(settings) or 75)
    (tmp_path / "photos").mkdir()
    Image.new("RGB", size).save(tmp_path / "photos/one.png")
    open_store(str(tmp_path / "out")).write(RECORD, Record(run="1", state="stopped", settings=stored).encode())
    places = {
        "instance_data_dir": "photos",
        "output_dir": "out",
        "work_dir": "work",
        "pretrained_model_name_or_path": "base",
    }
    assert demo.main(flags({name: tmp_path / place for name, place in places.items()}) + given.split()) == 75
    assert launched[0].center_crop == crops
