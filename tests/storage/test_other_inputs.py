"""A finished run's weights never pass for the result of other masks, class images or another starting LoRA."""

import json
import shutil

import pytest
from PIL import Image
from safetensors.torch import load_file, save_file

from tests.harness import job_for, train
from trainer.base.errors import BadInput
from trainer.state.record import RECORD
from trainer.train.checkpoints import open_checkpoint
from trainer.train.checkpoints.choice import notices

LORA = "pytorch_lora_weights.safetensors"


def paint(folder, names, grey):
    folder.mkdir(parents=True, exist_ok=True)
    for name in names:
        Image.new("RGB", (48, 48), (grey,) * 3).save(folder / f"{name}.png")
    return str(folder)


@pytest.fixture
def job(settings):
    return settings("sd", rank=2, max_train_steps=1)


def test_other_masks_are_refused_where_their_digest_is_stored(job, photos, tmp_path):
    names = [photo.stem for photo in photos.iterdir()]
    first, moved, other = (paint(tmp_path / name, names, grey) for name, grey in (("a", 255), ("b", 255), ("c", 128)))
    output = train(**job, mask_data_dir=first)
    train(**job, mask_data_dir=moved)
    for changes in ({"mask_data_dir": other}, {}):
        with pytest.raises(BadInput, match=r"the masks .* have changed"):
            train(**job | changes)

    record = json.loads((output / RECORD).read_text())
    (output / RECORD).unlink()
    with pytest.raises(BadInput, match=r"the masks .* have changed"):  # the checkpoint knows too
        train(**job, mask_data_dir=other)
    del record["inputs"]
    (output / RECORD).write_text(json.dumps(record))
    train(**job, mask_data_dir=first)


def test_other_regularisation_images_are_refused(job, tmp_path):
    for folder, grey in (("first/1_toy", 9), ("moved/1_toy", 9), ("pictures/1_toy", 99), ("name/1_dog", 9)):
        paint(tmp_path / folder, "a", grey)
    train(**job, reg_data_dir=str(tmp_path / "first"))
    train(**job, reg_data_dir=str(tmp_path / "moved"))
    for other in ("pictures", "name"):
        with pytest.raises(BadInput, match="--reg_data_dir have changed"):
            train(**job, reg_data_dir=str(tmp_path / other))


def test_class_images_count_unless_we_drew_them(job, tmp_path):
    folder = tmp_path / "class"
    job |= {"with_prior_preservation": True, "class_prompt": "a toy", "num_class_images": 2}
    train(**job, class_data_dir=paint(folder, ["mine"], 9))
    train(**job, class_data_dir=str(folder))
    (drawn,) = folder.glob("class-*")
    shutil.copy(drawn, folder / f"class-{0:016x}.png")  # as a run that wants three would add
    train(**job, class_data_dir=str(folder))
    with pytest.raises(BadInput, match="--class_data_dir have changed"):
        train(**job, class_data_dir=paint(tmp_path / "other", "ab", 99))


def test_a_starting_lora_that_was_replaced_is_refused(job, tmp_path):
    start = train(**job | {"output_dir": str(tmp_path / "start")}) / LORA
    job["pretrained_lora_name_or_path"] = str(start)
    train(**job)
    train(**job | {"work_dir": str(tmp_path / "another node")})
    save_file({name: 2 * value for name, value in load_file(start).items()}, start)
    with pytest.raises(BadInput, match="the weights of --pretrained_lora_name_or_path have changed"):
        train(**job)


def test_an_unfinished_run_is_told_of_other_masks(job, photos, tmp_path):
    names = [photo.stem for photo in photos.iterdir()]
    first, other = (paint(tmp_path / name, names, grey) for name, grey in (("a", 255), ("b", 128)))
    manifest = open_checkpoint(train(**job, mask_data_dir=first)).manifest

    def told(masks):
        longer = job_for(**job | {"max_train_steps": 2}, mask_data_dir=masks)
        return any(text.startswith("The masks") for text in notices(manifest, longer, manifest.tensors))

    assert told(other) and not told(first)


@pytest.mark.families
def test_a_finished_run_draws_anew_in_other_steps_and_says_that_it_previews_nothing(job, tmp_path, caplog):
    def ranked(**changes):
        pictures = json.loads((train(**job | changes) / "pictures/ranking.json").read_text())["pictures"]
        return (tmp_path / "output" / pictures[0]["file"]).read_bytes()

    job |= {"export_prompt": ["sks"], "export_num_images": 1, "dino_model": "none", "clip_model": "none"}
    first = ranked()
    assert ranked() == first and "no effect" not in caplog.text
    assert ranked(validation_prompt=["sks"], validation_data_dir=paint(tmp_path / "held", "a", 9)) == first
    assert "--validation_data_dir and --validation_prompt have no effect on a finished run" in caplog.text
    assert ranked(num_inference_steps=1) != first
