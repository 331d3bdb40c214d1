"""No command replaces what it did not write, or what it reads."""

import json
import random
import re
import shlex
import shutil
import subprocess
from pathlib import Path

import pytest
from safetensors.torch import load_file, save_file

from tests.harness import job_for, master_weights, metrics, train
from tests.launcher.stage import as_flags
from trainer import cli
from trainer.base.errors import BadInput, Failure
from trainer.base.storage import open_store
from trainer.base.storage.folder import FolderStore
from trainer.cluster import ending
from trainer.cluster.outcome import Outcome
from trainer.families import SPECS
from trainer.report.journal import Journal
from trainer.state.manifest import Manifest
from trainer.state.record import RECORD
from trainer.state.refusal import REFUSAL

LORA = "pytorch_lora_weights.safetensors"
UNET = "unet/diffusion_pytorch_model.safetensors"
PREVIEWS = {"validation_prompt": ("sks",), "num_validation_images": 1, "dino_model": "none", "clip_model": "none"}
BYSTANDERS = ["notes.txt", "README.md.bak", "LICENSE", "samples/mine.png", "checkpoint-1/notes.txt", "logs/mine.log"]
BYSTANDERS += ["pictures/mine.png"]


def contents(folder):
    return {file.relative_to(folder).as_posix(): file.read_bytes() for file in folder.rglob("*") if file.is_file()}


def plant(folder, names):
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(f"the user's {name}")
    return contents(folder)


def run(*argv):
    return cli.main(list(map(str, argv)))


@pytest.mark.parametrize("command", ["train lora", "train full", "export lora", "export full", "fetch", "sample"])
def test_a_command_aimed_at_a_users_files_leaves_them_unchanged(command, settings, miniature, tmp_path, capsys):
    """The names to try are those that the command is seen to write, so that a new file of ours is tried too."""
    verb, _, method = command.partition(" ")
    recipe = {"export_single_file": True} if method == "full" else {"rank": 2}
    pictures = PREVIEWS | {"export_prompt": ("sks",), "export_num_images": 1}
    job = settings("sd", max_train_steps=1, **recipe, **pictures if verb == "train" else {})
    source = train(**job) if verb in ("export", "sample") else None

    def aim(folder):
        """What it said, if it refused."""
        if verb == "train":
            try:
                train(**job | {"output_dir": str(folder)})
            except BadInput as error:
                return str(error)
            return None
        arguments = {
            "export": [source, folder],
            "fetch": [miniature("sd"), folder],
            "sample": [source, "--prompt=sks", "--num_images=1", "--dest", folder],
        }
        capsys.readouterr()
        code = run(verb, *arguments[verb], "--work_dir", job["work_dir"])
        assert code in (0, 2)
        return capsys.readouterr().err if code else None

    before = plant(tmp_path / "shared", BYSTANDERS)
    assert aim(tmp_path / "shared") is None
    after = contents(tmp_path / "shared")
    assert before.items() < after.items()

    ours = sorted(name for name in after.keys() - before.keys() if not name.startswith((".dreamfleet", "checkpoint-")))
    dice = random.Random(0)
    for number, name in enumerate(ours):
        folder = tmp_path / f"users-{number}"
        before = plant(folder, [name, *dice.sample(BYSTANDERS, 2)])
        refusal = aim(folder)
        assert refusal is None or (contents(folder) == before and (name in refusal or "holds a model" in refusal))
        assert before.items() <= contents(folder).items()


def test_the_demo_keeps_a_users_contact_sheet(tmp_path, capsys):
    before = plant(tmp_path / "out", ["contact-sheet.png"])
    assert run("demo", "--output_dir", tmp_path / "out", "--work_dir", tmp_path / "work") == 2
    assert "contact-sheet.png" in capsys.readouterr().err
    assert contents(tmp_path / "out") == before


def test_no_input_is_written_over_even_when_asked(settings, miniature, tmp_path, capsys):
    base = shutil.copytree(miniature("sd"), tmp_path / "base")
    full = train(**settings(name="m", pretrained_model_name_or_path=str(base), export_single_file=True))
    lora = train(**settings("sd", "lora", rank=2))
    (tmp_path / "link.safetensors").symlink_to(full / "model.safetensors")
    (tmp_path / "linked").mkdir()
    (tmp_path / "linked/vae").symlink_to(base / "vae")
    before = [contents(folder) for folder in (base, full, lora)]

    single = {"name": "m", "base_pipeline": str(base), "export_single_file": True}
    for changes in (
        single | {"pretrained_model_name_or_path": full / "model.safetensors"},
        single | {"pretrained_model_name_or_path": tmp_path / "link.safetensors"},
        {"name": "m", "pretrained_vae_model_name_or_path": full / "vae"},
        {"name": "lora", "pretrained_lora_name_or_path": lora / LORA},
        {"name": "lora", "pretrained_lora_name_or_path": lora},
    ):
        assert run("train", *as_flags(settings("sd", max_train_steps=4, **changes))) == 2
        assert "which is read as --pretrained_" in capsys.readouterr().err
    for destination in (base, tmp_path / "linked"):
        assert run("export", full, destination, "--overwrite", "--work_dir", tmp_path / "work") == 2
        assert "which is read as --pretrained_model_name_or_path" in capsys.readouterr().err
    for output in (full, lora):
        (output / REFUSAL).unlink()  # for `status`
    assert [contents(folder) for folder in (base, full, lora)] == before


def test_export_replaces_another_model_only_when_asked(store, settings, tmp_path):
    output = train(**settings("sd", max_train_steps=1))
    shard = "unet/diffusion_pytorch_model-00001-of-00002.safetensors"
    for key in (shard, "unet/config.json", "notes.txt"):
        store.write(key, b"theirs")
    command, before = ["export", output, store.url(), "--work_dir", tmp_path / "work"], store.list()
    assert run(*command) == 2
    assert store.list() == before
    assert run(*command, "--overwrite") == 0
    assert shard not in store.list()
    assert (store.read(UNET), store.read("notes.txt")) == ((output / UNET).read_bytes(), b"theirs")


def test_a_fetch_that_was_cut_off_goes_on(miniature, tmp_path, monkeypatch):
    command, upload = ["fetch", miniature("sd"), tmp_path / "copy", "--work_dir", tmp_path / "work"], FolderStore.upload

    def cut_off(store, key, file):
        upload(store, key, file)
        if key == UNET:
            raise Failure("cut off")

    with monkeypatch.context() as patch:
        patch.setattr(FolderStore, "upload", cut_off)
        assert run(*command) == 1
    assert run(*command) == 0
    assert contents(tmp_path / "copy").keys() == contents(miniature("sd")).keys()


def test_a_run_goes_on_over_its_own_files_and_no_others(settings):
    job = settings("sd", max_train_steps=1)
    output = train(**job)
    card = (output / "README.md").read_text()
    (output / "README.md").write_text(card + "Thanks to my dog.")
    plant(output, ["model.safetensors"])
    assert train(**job)
    with pytest.raises(BadInput, match=r"did not write and would replace: README.md, model.safetensors\."):
        train(**job | {"export_single_file": True})

    (output / "README.md").write_text(card)
    record = json.loads((output / RECORD).read_text())
    released = {name: value for name, value in record.items() if name not in ("owns", "card", "photos", "inputs")}
    (output / RECORD).write_text(json.dumps(released))
    train(**job | {"max_train_steps": 2})
    assert [row["step"] for row in metrics(output)] == [1, 2]


def fail_after_the_card():
    from trainer.report.reporter import Reporter

    finish = Reporter.finish

    def finish_and_fail(*arguments):
        finish(*arguments)
        raise Failure("the hub is down")

    Reporter.finish = finish_and_fail


def test_an_edited_card_outlives_an_extension_that_did_not_finish(settings):
    card = train(**settings("sd", rank=2, max_train_steps=1)) / "README.md"
    longer, ours = settings("sd", rank=2, max_train_steps=4), card.read_text()
    train(stop_at=2, **longer)
    card.write_text(ours + "Thanks to my dog.")
    with pytest.raises(BadInput, match=r"would replace: README\.md"):
        train(**longer)

    card.write_text(ours)
    with pytest.raises(Failure, match="the hub is down"):
        train(before=fail_after_the_card, **longer)
    assert card.read_text() != ours
    train(**longer)


@pytest.mark.parametrize("resume", ["latest", "checkpoint-500"])
def test_a_scripts_lora_checkpoint_is_refused_with_the_flag_that_takes_it(settings, tmp_path, resume):
    theirs = train(**settings("sd", "theirs", rank=2, max_train_steps=1))
    plant(tmp_path / "output/checkpoint-500", ["optimizer.bin", "random_states_0.pkl"])
    shutil.copy(theirs / LORA, tmp_path / "output/checkpoint-500")
    with pytest.raises(BadInput, match="diffusers script") as refusal:
        train(**settings("sd", rank=2, resume_from_checkpoint=resume))
    start = re.search(r"--pretrained_lora_name_or_path (\S+)", str(refusal.value))[1]
    output = train(**settings("sd", "new", pretrained_lora_name_or_path=start, learning_rate=0, max_train_steps=1))
    assert all(value.equal(load_file(theirs / LORA)[name]) for name, value in load_file(output / LORA).items())


def test_a_scripts_full_checkpoint_is_refused_with_commands_that_take_it(settings, miniature, tmp_path, monkeypatch):
    theirs = tmp_path / "out put/checkpoint-500"
    shutil.copytree(miniature("sd") / "unet", theirs / "unet")
    save_file({name: value / 2 for name, value in load_file(theirs / UNET).items()}, theirs / UNET)
    with pytest.raises(BadInput, match="diffusers script") as refusal:
        train(**settings("sd", "out put"))
    monkeypatch.chdir(tmp_path)
    fetch, *others = map(shlex.split, str(refusal.value).split("`")[1].split(" && "))
    assert run(*fetch[1:], "--work_dir", "work") == 0
    for command in others:
        subprocess.run(command, check=True)
    start = str(tmp_path / "start")
    output = train(**settings(name="new", pretrained_model_name_or_path=start, learning_rate=0, max_train_steps=1))
    assert master_weights(output)["unet.conv_in.weight"].equal(load_file(theirs / UNET)["conv_in.weight"])


def test_epochs_count_on_when_the_batch_changes(settings):
    def job(epochs, batch):
        chosen = settings("sd", rank=2, num_train_epochs=epochs, train_batch_size=batch)
        return {name: value for name, value in chosen.items() if name != "max_train_steps"}

    train(**job(2, 1))  # five photos make five steps at batch 1, and two at batch 4
    train(stop_at=11, **job(4, 4))
    output = train(**job(4, 4))
    assert [row["samples"] for row in metrics(output)] == [*range(1, 11), 14, 18, 22, 26]
    assert [job_for(**job(*asked)).settings.max_train_steps for asked in ((4, 4), (5, 4), (5, 1))] == [14, 16, 19]


def test_epochs_count_on_from_a_released_run_that_was_given_both_lengths(settings):
    job = settings("sd", rank=2, max_train_steps=2)
    file = train(**job) / "checkpoint-2/manifest.json"
    ours = Manifest.decode(file.read_bytes(), "")
    released = ours.model_copy(update={"inputs": {}, "settings": ours.settings | {"num_train_epochs": 1}})
    file.write_bytes(released.encode())
    del job["max_train_steps"]
    assert job_for(**job, num_train_epochs=2).settings.max_train_steps == 10


def test_a_stored_run_keeps_its_lora_layers_when_the_default_changes(settings, monkeypatch):
    output = train(**settings("sd", rank=2, max_train_steps=1))
    adapted = master_weights(output).keys()
    monkeypatch.setitem(SPECS["sd"].defaults, "lora_layers", "to_q")
    assert job_for(**settings("sd", "new", rank=2)).settings.lora_layers == "to_q"
    train(**settings("sd", rank=2, max_train_steps=2))
    assert master_weights(output).keys() == adapted
    shutil.rmtree(output / "checkpoint-1"), shutil.rmtree(output / "checkpoint-2")
    before = open_store(output).list()
    train(**settings("sd", rank=2, max_train_steps=2))
    assert open_store(output).list() == before


def test_metrics_that_cannot_be_written_are_named(settings, tmp_path):
    (tmp_path / "output/metrics.jsonl").mkdir(parents=True)
    with pytest.raises(BadInput, match=r"metrics\.jsonl: Is a directory"):
        train(**settings("sd", rank=2))

    journal = Journal(tmp_path / "metrics.jsonl")
    journal.close()
    with Path("/dev/full").open("w") as journal._file:
        with pytest.raises(Failure, match=r"metrics\.jsonl: No space left"):
            journal.append({"step": 1})
        journal.close()


def test_an_outcome_replaces_only_an_outcome(tmp_path, caplog):
    config, outcome = tmp_path / "job.yaml", tmp_path / "outcome"
    config.write_text("rank: 4")
    outcome.write_text("75 Stopped.\n")
    for file in (config, outcome):
        ending.record(Outcome.of(BadInput("Bad.")), str(file))
    assert config.read_text() == "rank: 4" and f"{config} holds something else" in caplog.text
    assert outcome.read_text() == "2 Bad.\n"
