"""Settings that would be taken for something else, or do nothing, are refused or named."""

import logging
import re
import shlex
import shutil

import pytest
from PIL import Image

from tests.harness import job_for
from trainer.base.errors import BadInput
from trainer.cluster.placement import Placement
from trainer.config import Settings
from trainer.plan.prepare import prepare


@pytest.mark.parametrize("path", ["${SCRATCH}/out", "$SCRATCH/out"])
def test_variables_are_expanded_in_paths_and_never_in_prompts(load, write, monkeypatch, path):
    monkeypatch.setenv("SCRATCH", "/scratch")
    write(
        "job.yaml",
        f"output_dir: {path}\nlogging_dir: {path}\ninstance_prompt: {path}\nwork_dir: a$b\n"
        f"subjects:\n- instance_data_dir: {path}",
    )
    settings = load("--config job.yaml")
    assert {settings.output_dir, settings.logging_dir, settings.subjects[0].instance_data_dir} == {"/scratch/out"}
    assert (settings.instance_prompt, settings.work_dir) == (path, "a$b")


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("output_dir: ${SCRATCH}/out", r"output_dir in job.yaml has \${SCRATCH}, and that variable is not set"),
        ("output_dir: ${SCRATCH:-/tmp}/out", "only a plain"),
        ("output_dir: ${HF_TOKEN}/out", "like a credential"),
        ("max_train_steps: 1.000", "ambiguous. Write 1000 or 1"),
        (r'instance_prompt: "sks dog \ud83d"', "line 1 has half an emoji"),
    ],
)
def test_a_line_that_would_be_misread_is_refused(load, write, monkeypatch, line, message):
    monkeypatch.delenv("SCRATCH", raising=False)
    write("job.yaml", line)
    with pytest.raises(BadInput, match=message):
        load("--config job.yaml")


@pytest.mark.parametrize("text", ["dog \ud83d", b"caf\xe9".decode(errors="surrogateescape")], ids=ascii)
def test_a_broken_character_names_its_flag_or_variable(load, text):
    with pytest.raises(BadInput, match=r"^--validation_prompt has half an emoji or a byte"):
        load(f"--validation_prompt {shlex.quote(text)}")
    with pytest.raises(BadInput, match=r"^DREAMFLEET_CLASS_PROMPT has"):
        load(DREAMFLEET_CLASS_PROMPT=text)


@pytest.mark.parametrize(
    ("chosen", "cure", "warning"),
    [
        ({"text_encoder_lr": 1e-5}, {"train_text_encoder": True}, "--text_encoder_lr has no effect without --train_"),
        ({"revision": "v2"}, {"revision": None}, "--revision has no effect"),
        ({"lr_power": 2}, {"lr_scheduler": "polynomial"}, "--lr_power has no effect"),
        ({"ema_decay": 0.9}, {"use_ema": True}, "--ema_decay has no effect"),
        ({"validation_steps": 100}, {"validation_prompt": ["a dog"]}, "--validation_steps has no effect"),
        ({"export_num_images": 2}, {"export_prompt": ["a dog"]}, "--export_num_images "),
        ({"num_inference_steps": 3}, {"export_prompt": ["a dog"]}, "--num_inference_steps "),
        ({"validation_guidance_scale": 2}, {"export_prompt": ["a dog"]}, "--validation_guidance_scale "),
        ({"sample_batch_size": 2}, {"export_prompt": ["a dog"]}, "--sample_batch_size "),
        ({"dino_model": "mine"}, {"export_prompt": ["a dog"]}, "--dino_model "),
        ({"adam_beta1": 0.5, "optimizer": "adafactor"}, {"optimizer": "adamw"}, "--adam_beta1 has no effect"),
        ({"rank": 4, "method": "full"}, {"method": "lora"}, "--rank has no effect"),
        ({"fall_back_to_pipeline": True}, {"fall_back_to_pipeline": False}, "--fall_back_to_pipeline has no"),
        ({"lr_scheduler": "constant_with_warmup"}, {"lr_warmup_steps": 1}, "--lr_scheduler has no effect"),
        ({"aspect_ratio_buckets": "32,32", "resolution": 64}, {"export_prompt": ["a dog"]}, "--resolution has no"),
        ({"learning_rate": 1e4}, {"learning_rate": 1e-4}, "Did you mean 1e-4?"),
        ({"learning_rate": 1}, {"optimizer": "prodigy"}, "or --optimizer prodigy?"),
        ({"rank": 100000}, {"rank": 128}, "too many digits"),
    ],
)
def test_an_idle_setting_or_a_likely_typo_is_named(settings, caplog, chosen, cure, warning):
    caplog.set_level(logging.WARNING)
    job_for(**settings("sd", **chosen | cure))
    assert warning not in caplog.text
    job_for(**settings("sd", **chosen))
    assert warning in caplog.text


def test_settings_that_the_model_or_the_photos_leave_idle_are_named(settings, photos, tmp_path, caplog):
    def warned(kind="sd", **chosen):
        caplog.clear()
        job_for(**settings(kind, **{"export_prompt": ["a toy"]} | chosen))
        return caplog.text

    assert "--guidance_scale has no" in warned("flux-schnell", guidance_scale=2)
    assert "no effect" not in warned("flux", guidance_scale=2)
    entries = [{"instance_data_dir": str(photos), "instance_prompt": "sks"}]
    assert "--instance_prompt has no" in warned(instance_data_dir=None, subjects=entries)

    folder = shutil.copytree(photos, tmp_path / "captioned")
    next(folder.iterdir()).with_suffix(".txt").write_text("sks toy, red, small")
    shuffled = {"instance_data_dir": str(folder), "shuffle_caption": True}
    assert "no effect" not in warned(**shuffled, keep_tokens=1)
    assert "--keep_tokens have no effect" in warned(**shuffled, keep_tokens=2)
    classes = {"with_prior_preservation": True, "class_prompt": "toy", "class_captions": True}
    assert "no effect" not in warned(**classes, class_data_dir=str(folder))
    assert "--class_captions has no" in warned(**classes, class_data_dir=str(tmp_path / "new"))
    assert "--sample_batch_size has no" in warned(
        **classes, class_data_dir=str(folder), num_class_images=2, sample_batch_size=2, export_prompt=[]
    )
    (held := tmp_path / "held").mkdir()
    Image.new("RGB", (48, 48)).save(held / "black.png")
    measured = {"validation_data_dir": str(held), "sample_batch_size": 2, "export_prompt": []}
    assert "--sample_batch_size" not in warned(**classes, class_data_dir=str(folder), num_class_images=2, **measured)
    assert "--sample_batch_size" not in warned(**measured)
    assert "--caption_prefix has no" in warned(instance_data_dir=str(folder), caption_prefix="sks toy,")
    assert "no effect" not in warned(instance_data_dir=str(folder), caption_prefix="red,")


def test_a_crop_or_an_ending_that_finds_nothing_to_do_is_named(settings, photos, tmp_path, caplog):
    def named(**chosen):
        caplog.clear()
        job_for(**settings("sd", export_prompt=["a toy"], instance_data_dir=str(folder), **chosen))
        return re.findall(r"--(\w+)(?: has no effect| \S+ finds no)", caplog.text)

    folder = shutil.copytree(photos, tmp_path / "photos")
    (folder / "metadata.csv").write_text("file_name,text\nrobot-0.png,sks toy")
    assert named(center_crop=True, caption_extension=".cap") == ["caption_extension", "center_crop"]
    assert named(center_crop=True, aspect_ratio_buckets="32,16") == []
    (folder / "robot-1.cap").write_text("sks toy")
    Image.new("RGB", (96, 48)).save(folder / "wide.png")
    assert named(center_crop=True, caption_extension=".cap") == []


def test_settings_that_the_nodes_leave_idle_are_named(settings, caplog):
    def named(placement, **chosen):
        caplog.clear()
        prepare(Settings(**settings("sd", export_prompt=["a toy"], **chosen)), placement, weights=False)
        return set(re.findall(r"--(\w+) has no effect", caplog.text))

    alone = Placement("local", ("a",), (1,), 0, "127.0.0.1", 1)
    pair = Placement("hostfile", ("a", "b"), (1, 1), 1, "127.0.0.1", 1)
    chosen = {"join_timeout": 5, "main_process_ip": "a", "hostfile": "hosts", "machine_rank": 1, "scale_lr": True}
    assert named(alone, **chosen, allow_tf32=True, share_gpus=True) == {*chosen, "allow_tf32", "share_gpus"}
    assert named(pair, **chosen, allow_tf32=True, gpu_memory=80) == set()
