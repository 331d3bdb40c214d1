"""What the caches hold is never stale, cut short or NaN."""

import math
import os
import shutil

import pytest
from safetensors.torch import load_file, save_file

from tests.harness import metrics, train
from trainer.base.errors import BadInput
from trainer.models.cache import make_once
from trainer.train import eviction
from trainer.train.cache import Cache


@pytest.fixture
def model(miniature, tmp_path):
    return shutil.copytree(miniature("sd"), tmp_path / "model")


@pytest.fixture
def first_loss(settings, model, tmp_path):
    def first_loss(name, work_dir="work"):
        job = settings("sd", name, pretrained_model_name_or_path=str(model), work_dir=str(tmp_path / work_dir))
        return metrics(train(**job | {"max_train_steps": 1}))[0]["loss"]

    return first_loss


def edit(folder, ending, change):
    """In place, and with the file's size and modification time kept."""
    (file,) = folder.glob("*.safetensors")
    before, tensors = file.stat(), {name: tensor.clone() for name, tensor in load_file(file).items()}
    change(next(tensor for name, tensor in tensors.items() if name.endswith(ending)))
    save_file(tensors, file, {"format": "pt"})
    os.utime(file, ns=(before.st_atime_ns, before.st_mtime_ns))


def test_an_edited_embedding_row_is_encoded_again(model, first_loss):
    before = first_loss("before")
    edit(model / "text_encoder", "token_embedding.weight", lambda table: table[-1].neg_())
    assert before != first_loss("after") == first_loss("fresh", work_dir="fresh-work")


def test_what_is_made_from_an_edited_file_is_made_again(model, tmp_path):
    def made():
        return make_once(tmp_path / "cache", "recipe", (model / "vae").iterdir(), lambda folder: None)

    before = made()
    assert made() == before
    edit(model / "vae", "encoder.conv_in.weight", lambda weight: weight.neg_())
    assert made() != before


def test_truncated_entries_are_made_again(first_loss, tmp_path):
    before = first_loss("before")
    entries = [file for kind in ("text", "latents") for file in (tmp_path / "work/cache" / kind).rglob("*.safetensors")]
    for index, file in enumerate(entries):
        os.truncate(file, file.stat().st_size - 4 if index % 2 else 0)
    assert len(entries) > 2
    assert first_loss("after") == before


@pytest.mark.parametrize(
    ("component", "weight", "message"),
    [
        ("vae", "encoder.conv_in.bias", r"The VAE gives NaN .*robot"),
        ("text_encoder", "fc1.bias", "text_encoder gives NaN"),
    ],
)
def test_an_encoder_that_gives_nan_is_named_before_the_first_step(
    model, first_loss, tmp_path, component, weight, message
):
    edit(model / component, weight, lambda bias: bias.fill_(math.nan))
    with pytest.raises(BadInput, match=message):
        first_loss("output")
    assert not (tmp_path / "output/metrics.jsonl").exists()


def test_a_vae_that_decodes_to_nan_is_named_and_leaves_no_black_class_image(model, settings, tmp_path):
    edit(model / "vae", "decoder.conv_in.bias", lambda bias: bias.fill_(math.nan))
    prior = {"with_prior_preservation": True, "class_prompt": "a toy", "num_class_images": 1}
    job = settings("sd", pretrained_model_name_or_path=str(model), class_data_dir=str(tmp_path / "toys"), **prior)
    with pytest.raises(BadInput, match="The VAE gives NaN or infinity for a picture that it decodes"):
        train(**job)
    assert not list(tmp_path.glob("toys/*.*g"))


def test_idle_entries_are_evicted_by_their_last_use_and_those_of_a_living_run_never(tmp_path, monkeypatch):
    monkeypatch.setattr(eviction, "IDLE_BYTES", 20)
    entries = {name: Cache(tmp_path, "recipe").path(name) for name in "abcdef"}
    entries["a"].parent.mkdir()
    living = eviction.hold(tmp_path, [entries["a"]])
    for age, entry in enumerate(entries.values()):
        entry.write_bytes(bytes(10))
        os.utime(entry, (age, age))
    (tmp_path / f"{'dead' * 4}.held").write_text(str(entries["c"].relative_to(tmp_path)))

    def left_by_a_run_of(names):
        eviction.hold(tmp_path, [entries[name] for name in names]).close()
        return "".join(name for name, entry in entries.items() if entry.exists())

    assert left_by_a_run_of("b") == "abef"
    assert left_by_a_run_of("") == "abf"
    living.close()
    assert left_by_a_run_of("") == "bf"
    assert not list(tmp_path.glob("*.held"))


def test_files_that_no_run_wrote_are_not_evicted(tmp_path, monkeypatch):
    monkeypatch.setattr(eviction, "IDLE_BYTES", 0)
    (tmp_path / "portraits").mkdir()
    theirs = [tmp_path / "portraits/embeddings.safetensors", tmp_path / "notes.held"]
    for file in theirs:
        file.write_text("mine")
    (tmp_path / "portraits/moved.safetensors").symlink_to("nowhere")
    eviction.hold(tmp_path, []).close()
    assert [file.read_text() for file in theirs] == ["mine", "mine"]


def keep_nothing_idle():
    eviction.IDLE_BYTES = 0


@pytest.mark.families
@pytest.mark.parametrize("kind", ["text", "latents"])
def test_the_entries_of_ended_runs_do_not_pile_up(settings, tmp_path, kind):
    def entries_after(name, side):
        job = settings("sd", name, instance_prompt=name, max_train_steps=1, work_dir=str(tmp_path / "work"))
        train(**job | {"resolution": side}, before=keep_nothing_idle)
        return set(tmp_path.glob(f"work/cache/{kind}/*/*.safetensors"))

    first, second = entries_after("dog", 32), entries_after("cat", 16)
    assert len(first) == len(second) and first != second
