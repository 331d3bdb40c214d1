"""Which files of a folder are trained on, and what the user is told."""

import logging
import os

import numpy as np
import pytest
from PIL import Image

from tests.data.pictures import picture, save
from trainer.base.errors import BadInput
from trainer.data import View, folders, inspection

LITTER = [".DS_Store", "._a.jpg", "Thumbs.db", "desktop.ini", "__MACOSX/a.jpg", ".ipynb_checkpoints/a-checkpoint.jpg"]
LITTER += ["@eaDir/a.jpg/SYNOPHOTO_THUMB_M.jpg", "a.jpg:Zone.Identifier", "a.AAE", "a.txt~", "$RECYCLE.BIN/a.jpg"]


def names(photos, folder):
    return [photo.path.relative_to(folder).as_posix() for photo in photos]


def test_litter_is_passed_over_in_silence(folder, gather, caplog):
    for name in ["a.jpg", *LITTER]:
        save(folder / name, format="JPEG")
    assert names(gather()[0].photos, folder) == ["a.jpg"]
    assert caplog.messages == []


def test_subfolders_any_script_and_loops(folder, gather):
    wanted = ["a b.png", "B.png", "day 2/犬 🐕.png", "day 2/كلب.png"]
    for seed, name in enumerate(wanted):
        save(folder / name, picture(seed))
    (folder / "day 2/loop").symlink_to(folder)
    found = names(gather()[0].photos, folder)
    assert found[:2] == wanted[:2] and sorted(found) == sorted(wanted)


def test_previews_and_class_images_inside_the_folder_are_not_photos(folder, gather):
    for name in ("a.png", "out/samples/0.png", "class/0.png", "earlier run/samples/0.png"):
        save(folder / name)
    (folder / "earlier run/metrics.jsonl").touch()
    prior = {"with_prior_preservation": True, "class_prompt": "dog", "class_data_dir": str(folder / "class")}
    (subject,) = gather(output_dir=str(folder / "out"), **prior)
    assert (names(subject.photos, folder), names(subject.class_photos, folder)) == (["a.png"], ["class/0.png"])


def test_every_bad_file_is_named_at_once(folder, gather, tmp_path):
    whole = save(folder / "good.jpg").read_bytes()
    (folder / "cut.jpg").write_bytes(whole[:-60])
    (folder / "empty.png").touch()
    (folder / "page.jpg").write_text("<html>")
    (folder / "gone.jpg").symlink_to("nowhere")
    (folder / "good.txt").write_bytes(b"{\\rtf1 a dog}")
    (folder / os.fsdecode(b"caf\xe9.jpg")).write_bytes(whole)
    save(tmp_path / "class/bad.png").write_text("version https://git-lfs.github.com/spec/v1")
    with pytest.raises(BadInput, match="7 problems") as error:
        gather(with_prior_preservation=True, class_prompt="dog", class_data_dir=str(tmp_path / "class"))
    for part in ("cut.jpg", "empty.png is empty", "page.jpg", "gone.jpg", "good.txt", "caf", "git lfs pull"):
        assert part in str(error.value)


def test_folders_that_are_refused(folder, gather, monkeypatch):
    (folder / "photos.zip").touch()
    with pytest.raises(BadInput, match=r"no photos in .*photos.zip \(an archive: unpack it\)"):
        gather()
    with pytest.raises(BadInput, match=f"does not exist. Did you mean {folder}"):
        gather(instance_data_dir=f"{folder}s")
    with pytest.raises(BadInput, match="is a file"):
        gather(instance_data_dir=str(save(folder / "a.png")))
    with pytest.raises(BadInput, match="both for photos and for class images"):
        gather(with_prior_preservation=True, class_prompt="dog", class_data_dir=f"{folder}/")
    with pytest.raises(BadInput, match="has 0 of 100 images, and cannot be written to"):
        gather(with_prior_preservation=True, class_prompt="dog", class_data_dir=str(folder / "photos.zip/class"))
    with pytest.raises(BadInput, match="--output_dir is the photo folder"):
        gather(output_dir=str(folder))
    with pytest.raises(BadInput, match=r"--instance_prompt is missing.* a\.png"):
        gather(instance_prompt=None)
    monkeypatch.setattr(folders, "MAX_FILES", 1)
    with pytest.raises(BadInput, match="more than 1 files, which is the limit"):
        gather()


def test_the_summary(folder, gather, caplog):
    caplog.set_level(logging.INFO)
    save(folder / "a.png")
    save(folder / "copy.png")
    save(folder / "tiny.png", picture(1, (40, 8)))
    (folder / "a.txt").write_text("a dog")
    (folder / "notes.txt").write_text("remember the milk")
    (folder / "clip.MOV").touch()
    os.mkfifo(folder / "pipe.jpg")
    gather()
    assert caplog.messages == [
        f'Photos: 3 in {folder} (1 with captions, 2 with the prompt "sks").',
        "No caption, so the instance prompt is used: copy.png, tiny.png.",
        "Skipped clip.MOV (video).",
        "Skipped pipe.jpg (not a regular file).",
        "Skipped notes.txt (text with no photo of that name).",
        "Too small for the training resolution, and so scaled up: tiny.png.",
        "Copies of one another, and each is trained on: a.png, copy.png.",
    ]


def test_a_photo_is_checked_once_and_a_changed_one_is_never_stale(folder, gather, monkeypatch):
    opened, inspect = [], inspection.inspect
    monkeypatch.setattr(inspection, "inspect", lambda path: opened.append(path.name) or inspect(path))
    monkeypatch.setattr(inspection, "SETTLED_SECONDS", -60)
    path = save(folder / "a.bmp")
    save(folder / "b.bmp", picture(1))
    first, before = gather(), path.stat()
    assert gather() == first and sorted(opened) == ["a.bmp", "b.bmp"]

    while path.stat().st_ctime_ns == before.st_ctime_ns:  # as `cp -p` would: the same size and modification time
        os.utime(save(path, picture(2)), ns=(before.st_atime_ns, before.st_mtime_ns))
    assert gather()[0].photos[0].digest != first[0].photos[0].digest
    assert opened[2:] == ["a.bmp"]


def test_several_subjects(folder, gather, tmp_path):
    for seed, name in enumerate(["photos/dog/a.png", "photos/pot/a.png", "dogs/0.png", "dogs/1.png", "dogs/2.png"]):
        save(tmp_path / name, picture(seed))
    subjects = [
        {"instance_data_dir": str(folder / "dog"), "class_prompt": "dog", "class_data_dir": str(tmp_path / "dogs")},
        {"instance_data_dir": str(folder / "pot"), "instance_prompt": "zwx", "class_prompt": "pot", "weight": 2},
    ]
    job = {"instance_data_dir": None, "subjects": subjects, "with_prior_preservation": True, "num_class_images": 2}
    found = gather(**job, class_data_dir=str(tmp_path / "pots"))
    facts = [(s.prompt, s.class_prompt, s.weight, len(s.photos), len(s.class_photos)) for s in found]
    assert facts == [("sks", "dog", 1, 1, 2), ("zwx", "pot", 2, 1, 0)]
    with pytest.raises(BadInput, match="Two class prompts share"):
        gather(**job, class_data_dir=str(tmp_path / "dogs"))


@pytest.mark.parametrize("name", ["a.mask.png", "A-masklabel.PNG", "masks/a.png", "a.png"])
def test_a_mask_is_cut_and_mirrored_with_its_photo(folder, gather, name):
    mask = Image.new("L", (48, 32))
    mask.paste(255, (0, 0, 12, 32))
    photo = Image.merge("RGB", [mask, Image.new("L", mask.size), Image.new("L", mask.size)])
    save(folder / "a.png", photo)
    save(folder / name, Image.merge("RGBA", [*photo.split(), mask]) if name == "a.png" else mask)
    job = {"mask_data_dir": str(folder / "masks")} if name.startswith("masks") else {"masked_loss": True}
    (found,) = gather(**job)[0].photos
    view = View.at(1, found, (16, 16), flip=True)
    red = (np.asarray(view.pixels(), int) @ [1, -1, 0]) > 127
    assert red[:, 10:].all() and not red[:, :10].any()
    assert (red == (np.asarray(view.mask()) > 127)).all()


def test_masks_are_checked_and_a_changed_one_changes_the_key(folder, gather):
    def key(**job):
        return View(gather(**job)[0].photos[0], (16, 16)).key

    save(folder / "a.png")
    with pytest.raises(BadInput, match=r"No photo .* has a mask"):
        gather(masked_loss=True)
    save(folder / "a.mask.png", picture(size=(32, 32)))
    with pytest.raises(BadInput, match="is 32x32, but its photo is 48x32"):
        gather(masked_loss=True)
    keys = {key()}
    for seed in (1, 2):
        save(folder / "a.mask.png", picture(seed, (24, 16)))
        keys.add(key(masked_loss=True))
    assert len(keys) == 3


@pytest.mark.parametrize("name", ["samples", "pictures/", "samples/step-000100"])
def test_no_input_lies_where_drawn_pictures_land(folder, gather, tmp_path, name):
    save(folder / "a.png")
    where, prior = f"{tmp_path}/out/{name}", {"with_prior_preservation": True, "class_prompt": "dog"}
    drawing = {"validation_prompt": ["a dog"], "export_prompt": ["a dog"]}
    for kind, chosen in [
        ("photo", {"instance_data_dir": where}),
        ("reference", {"reference_data_dir": [where]}),
        ("class", prior | {"class_data_dir": where}),
        ("class", prior | {"reg_data_dir": where}),
    ]:
        with pytest.raises(BadInput, match=f"The {kind} folder .* is where the run puts"):
            gather(**chosen, **drawing)
    assert gather(**prior, **drawing, class_data_dir=f"{tmp_path}/out/pictures/class")
    assert gather(**prior, class_data_dir=where)


@pytest.mark.parametrize("escape", [r"\u0000", r"\u001b[31m"])
def test_a_control_character_that_json_escapes_is_refused(folder, gather, escape):
    save(folder / "a.png")
    (folder / "metadata.jsonl").write_text(f'{{"file_name": "a.png", "text": "sks {escape}dog"}}')
    with pytest.raises(BadInput, match="line 1: the caption has a control character"):
        gather()
