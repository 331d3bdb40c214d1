import os
import shutil
import subprocess
import sys

import pytest
import torch
from huggingface_hub import constants
from safetensors.torch import load_file, save_file

from tests.harness import job_for
from tests.models.stock import UNET, assert_same, edit_json, exported, opened, pipeline, settings_for, state
from trainer.base.errors import BadInput, Failure
from trainer.base.storage import open_store
from trainer.cli import main
from trainer.families import SPECS
from trainer.models import hub as hub_module
from trainer.models.pushing import check_push, push
from trainer.models.sources import locate
from trainer.state.record import RECORD, Record
from trainer.train.export import pipeline as pipeline_export


def weights_among(names):
    return sorted(name for name in names if name.endswith((".safetensors", ".bin", ".ckpt", ".py", ".msgpack")))


@pytest.fixture
def repository(hub, copy_of):
    """Like the real SD 1.5: variants, pickles, other frameworks' files, a single file and a safety checker."""
    folder = copy_of("sd")
    pipeline(folder).to(torch.float16).save_pretrained(folder, variant="fp16", max_shard_size="100kB")
    shutil.copytree(folder / "text_encoder", folder / "safety_checker")
    edit_json(folder / "model_index.json", safety_checker=["stable_diffusion", "StableDiffusionSafetyChecker"])
    for name in ("v1.ckpt", "unet/diffusion_pytorch_model.bin", "unet/flax.msgpack", "unet/mine.py", "README.md"):
        (folder / name).write_text(name)
    hub.add("owner/sd", folder)
    return folder


def test_only_the_needed_files_are_downloaded_and_only_once(hub, repository, tmp_path):
    model = opened("owner/sd", tmp_path, rank=4)
    assert model.fingerprint() == opened(repository, tmp_path).fingerprint()
    assert (model.path / "README.md").is_file()
    needed = ["text_encoder/model.safetensors", UNET, "vae/diffusion_pytorch_model.safetensors"]
    assert weights_among(hub.downloads) == needed

    hub.downloads.clear()
    assert opened("owner/sd", tmp_path, rank=4) == model
    assert not hub.downloads

    half = opened(f"{hub.url}/owner/sd/tree/main", tmp_path, variant="fp16")
    assert all("fp16" in name for name in weights_among(hub.downloads))
    assert len(half.weight_files("unet")) > 1
    assert "safety_checker" in half.components
    assert half.fingerprint() == opened(repository, tmp_path, variant="fp16").fingerprint()


def test_planning_downloads_headers_only(hub, repository, tmp_path):
    planned = opened("owner/sd", tmp_path, weights=False)
    assert not weights_among(hub.downloads)
    shapes = {name: tuple(tensor.shape) for name, tensor in load_file(repository / UNET).items()}
    assert {name: info.shape for name, info in planned.tensors("unet").items()} == shapes
    assert opened("owner/sd", tmp_path).fingerprint() == opened(repository, tmp_path).fingerprint()


def test_revisions(hub, miniature, tmp_path):
    hub.add("owner/flux", miniature("flux"))
    hub.add("owner/flux", miniature("flux-schnell"), branch="fast")
    assert not SPECS["flux"].is_distilled(opened("owner/flux", tmp_path))
    assert SPECS["flux"].is_distilled(opened("owner/flux", tmp_path, revision="fast"))
    assert SPECS["flux"].is_distilled(opened("owner/flux", tmp_path, revision=hub.repos["owner/flux"].at("fast")[0]))
    with pytest.raises(BadInput, match="--revision"):
        opened("owner/flux", tmp_path, revision="absent")


def test_a_branch_that_moves_meanwhile_gives_the_files_that_were_listed(hub, miniature, tmp_path):
    listed = hub.add("owner/flux", miniature("flux"))
    source = locate("owner/flux", tmp_path)
    hub.add("owner/flux", miniature("flux-schnell"))
    hub.add("owner/flux", miniature("flux"), branch="history")
    folder = source.fetch(listed)
    assert {name: (folder / name).read_bytes() for name in listed} == listed
    hub.stop()
    assert locate("owner/flux", tmp_path).fetch(listed) == folder


def test_refusals_come_before_any_weights(hub, copy_of, tmp_path):
    folder = copy_of("sd")
    edit_json(folder / "unet/config.json", in_channels=9)
    hub.add("owner/inpainting", folder)
    with pytest.raises(BadInput, match="inpainting"):
        opened("owner/inpainting", tmp_path)
    with pytest.raises(BadInput, match="neither on this machine nor on the Hub"):
        opened("owner/absent", tmp_path)
    assert not weights_among(hub.downloads)


def test_a_gated_model_says_how_to_log_in(hub, miniature, tmp_path):
    hub.add("owner/gated", miniature("flux"), gated=True)
    command = [sys.executable, "-m", "trainer", "fetch", "owner/gated", tmp_path / "copy", "--work_dir", tmp_path]
    refused = subprocess.run(command, capture_output=True, text=True)
    assert refused.returncode == 2
    assert f"{hub.url}/owner/gated" in refused.stderr
    assert "hf auth login" in refused.stderr
    assert "Traceback" not in refused.stderr

    allowed = subprocess.run(command, capture_output=True, text=True, env=os.environ | {"HF_TOKEN": "hf_reader"})
    assert allowed.returncode == 0, allowed.stderr
    assert "hf_reader" not in allowed.stdout + allowed.stderr
    shutil.rmtree(tmp_path / "hf")
    assert_same(state(pipeline(tmp_path / "copy")), state(pipeline(miniature("flux"))))


def test_without_the_hub_what_was_downloaded_still_trains(hub, repository, tmp_path, monkeypatch):
    model = opened("owner/sd", tmp_path)
    hub.stop()
    assert opened("owner/sd", tmp_path) == model
    for name, changes in [("owner/other", {}), ("owner/sd", {"variant": "fp16"})]:
        with pytest.raises(Failure, match="dreamfleet fetch") as failure:
            opened(name, tmp_path, **changes)
        assert failure.value.exit_code == 1

    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert opened("owner/sd", tmp_path) == model
    with pytest.raises(BadInput, match="HF_HUB_OFFLINE"):
        opened("owner/other", tmp_path)


def test_a_read_only_home_downloads_into_the_work_folder(hub, repository, tmp_path, monkeypatch):
    monkeypatch.setattr(hub_module, "can_write", lambda folder: folder.is_relative_to(tmp_path / "cache"))
    assert opened("owner/sd", tmp_path).path.is_relative_to(tmp_path / "cache")
    assert not (tmp_path / "hub-cache").exists()


def test_a_single_file_takes_only_what_it_lacks_from_its_usual_pipeline(hub, miniature, tmp_path):
    hub.add("black-forest-labs/FLUX.1-schnell", miniature("flux-schnell"))
    exported(miniature("flux-schnell"), {}, tmp_path / "out", export_single_file=True)
    tensors = load_file(tmp_path / "out/model.safetensors") | {"txt_in.bias": torch.full([32], 7.0)}
    (tmp_path / "repo/files").mkdir(parents=True)
    save_file(tensors, tmp_path / "repo/files/tuned.safetensors")
    hub.add("someone/tuned", tmp_path / "repo")

    model = opened("someone/tuned/files/tuned.safetensors", tmp_path)
    assert pipeline(model.path).transformer.context_embedder.bias.tolist() == [7.0] * 32
    assert not any(name.startswith("transformer/") for name in weights_among(hub.downloads))
    hub.stop()
    assert opened(f"{hub.url}/someone/tuned/blob/main/files/tuned.safetensors", tmp_path).path == model.path


def test_fetch_is_repeatable_and_overwrites_no_other_model(hub, repository, miniature, tmp_path, capsys):
    def fetch(model, destination, *flags):
        return main(["fetch", str(model), str(destination), "--work_dir", str(tmp_path / "work"), *flags])

    copy = tmp_path / "copy"
    assert fetch("owner/sd", copy, "--variant", "fp16") == 0
    assert not any(file.is_symlink() for file in copy.rglob("*"))
    assert (copy / "README.md").is_file()
    assert opened(copy, tmp_path).fingerprint() == opened(repository, tmp_path, variant="fp16").fingerprint()
    assert fetch("owner/sd", copy, "--variant", "fp16") == 0
    assert fetch(miniature("flux"), copy) == 2
    assert "holds another model" in capsys.readouterr().err
    assert fetch(miniature("flux"), repository) == 2
    assert not (copy / "transformer").exists()
    assert not (repository / "transformer").exists()


def test_pushing_is_checked_before_training(hub, miniature, monkeypatch):
    settings = settings_for(miniature("sd"), push_to_hub=True)
    for token, cause in [("", "needs a token"), ("hf_reader", "can only read"), ("hf_expired", "denies this token")]:
        monkeypatch.setenv("HF_TOKEN", token)
        with pytest.raises(BadInput, match=cause):
            check_push(settings)
    monkeypatch.setenv("HF_TOKEN", "hf_writer")
    with pytest.raises(BadInput, match="--hub_model_id"):
        check_push(settings.replace(output_dir="my run"))
    check_push(settings)
    assert not hub.repos


@pytest.mark.parametrize(
    ("token", "repo", "exists"),
    [
        ("hf_fine_reader", "dog", False),
        ("hf_fine_reader", "me/dog", True),
        ("hf_fine_me", "team/dog", False),
        ("hf_fine_team", "dog", False),
        ("hf_fine_dog", "me/cat", False),
        ("hf_fine_dog", "me/cat", True),
        ("hf_fine_dataset", "me/dog", False),
        ("hf_writer", "stranger/dog", False),
        ("hf_writer", "stranger/dog", True),
        ("hf_writer", "audience/dog", False),
    ],
)
def test_a_token_that_cannot_write_to_this_repository_is_refused(hub, tmp_path, monkeypatch, token, repo, exists):
    monkeypatch.setenv("HF_TOKEN", token)
    if exists:
        hub.add(repo, tmp_path)
    with pytest.raises(BadInput, match=f"cannot write to (me/)?{repo}") as refusal:
        check_push(settings_for(tmp_path, push_to_hub=True, hub_model_id=repo))
    assert token not in str(refusal.value)


@pytest.mark.parametrize(
    ("token", "repo", "exists"),
    [
        ("hf_fine_me", "dog", False),
        ("hf_fine_team", "team/dog", False),
        ("hf_fine_dog", "dog", True),
        ("hf_writer", "team/dog", False),
    ],
)
def test_a_token_that_can_write_to_this_repository_pushes(hub, tmp_path, monkeypatch, token, repo, exists):
    monkeypatch.setenv("HF_TOKEN", token)
    name = repo if "/" in repo else f"me/{repo}"
    if exists:
        hub.add(name, tmp_path)
    settings = settings_for(tmp_path, push_to_hub=True, hub_model_id=repo)
    check_push(settings)
    assert (name in hub.repos) == exists
    (tmp_path / "model_index.json").write_text("{}")
    push(settings, tmp_path, ["model_index.json"])
    assert hub.repos[name].commits == 1


def test_a_push_is_one_private_commit_of_the_export_and_its_card(hub, miniature, tmp_path, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "hf_writer")
    out = tmp_path / "dog"
    settings = settings_for(miniature("sd"), push_to_hub=True, output_dir=str(out))
    with monkeypatch.context() as patch:
        patch.setattr(pipeline_export, "SHARD_BYTES", 100_000)
        push(settings, out, exported(miniature("sd"), {}, out))

    shown = "samples/step-000100/0-1.png"
    for name in (shown, "samples/step-000000/0-1.png", "checkpoint-1/manifest.json", "README.md"):
        (out / name).parent.mkdir(parents=True, exist_ok=True)
        (out / name).write_text(f"![sks]({shown})")
    files = exported(miniature("sd"), {"unet.conv_out.bias": torch.ones(4)}, out)
    push(settings, out, files)
    repo = hub.repos["me/dog"]
    assert (repo.private, repo.commits) == (True, 2)
    assert sorted(repo.branches["main"]) == sorted([*files, "README.md", shown])
    assert opened("me/dog", tmp_path).fingerprint() == opened(out, tmp_path).fingerprint()


def test_falling_back_is_named_as_idle_unless_an_old_run_implies_it(hub, repository, settings, caplog):
    job = settings("sd", rank=2, pretrained_model_name_or_path="owner/sd")
    stored = Record(run="old", state="finished", settings={"rank": 2})
    open_store(job["output_dir"]).write(RECORD, stored.encode())
    assert job_for(**job).settings.fall_back_to_pipeline and "--fall_back_to_pipeline" not in caplog.text
    job_for(**job, fall_back_to_pipeline=True)
    assert "--fall_back_to_pipeline has no effect" in caplog.text
