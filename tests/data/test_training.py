"""Photos, all the way to trained weights."""

import json
import shutil
from functools import partial

import numpy as np
import pytest
import torch
from PIL import Image
from safetensors import safe_open
from transformers import AutoTokenizer

from tests.data.pictures import oriented, picture, save
from tests.harness import log_to, master_weights, metrics, train
from trainer import cli
from trainer.data import warn_of_long_prompts


def test_a_messy_folder_trains_to_the_same_weights_as_its_clean_twin(settings, tmp_path):
    clean, messy = tmp_path / "clean", tmp_path / "my photos (1)"
    pictures = [picture(0), picture(1), picture(2).convert("L"), picture(3), picture(4).quantize()]
    pictures[3].paste("white", (0, 0, 20, 32))
    for number, image in enumerate(pictures):
        save(clean / f"{number}.png", image.convert("RGB"))
    (clean / "0.txt").write_text("un café sks", encoding="utf-8")
    (clean / "4.txt").write_text("sks, asleep")

    cutout = np.array(pictures[3].convert("RGBA"))
    cutout[:, :20] = np.random.default_rng(0).integers(0, 256, (32, 20, 4)) * [1, 1, 1, 0]
    save(messy / "0 Phone.JPG", pictures[0].transpose(Image.Transpose.ROTATE_90), format="PNG", exif=oriented(6))
    save(messy / "1 犬.webp", pictures[1], lossless=True)
    save(messy / "2 scans/deep.tiff", Image.fromarray(np.asarray(pictures[2]).astype(np.uint16) * 257))
    save(messy / "3 cut out.png", Image.fromarray(cutout))
    save(messy / "4.gif", pictures[4])
    save(messy / "__MACOSX/._4.gif")
    (messy / "0 phone.TXT").write_text("un café sks\r\n", encoding="utf-16")
    (messy / "metadata.csv").write_text("file_name;text\r\n4.gif;sks, asleep\r\n", encoding="utf-8-sig")
    (messy / "Thumbs.db").write_bytes(b"\0")

    def weights(folder, name):
        return master_weights(train(**settings(name=name, instance_data_dir=str(folder), rank=2, max_train_steps=5)))

    expected = weights(clean, "from clean")
    torch.testing.assert_close(weights(messy, "from messy"), expected, rtol=0, atol=0)
    (clean / "4.txt").unlink()
    assert any(not torch.equal(tensor, expected[name]) for name, tensor in weights(clean, "uncaptioned").items())


def test_buckets_masks_and_dropout_are_exact_across_ranks_and_restarts(settings, folder):
    for number, size in enumerate([(64, 32), (64, 32), (64, 32), (32, 64), (40, 40)]):
        save(folder / f"{number}.png", picture(number, size))
        save(folder / f"{number}.mask.png", picture(9 - number, size))
    job = {"instance_data_dir": str(folder), "use_aspect_ratio_buckets": True, "masked_loss": True}
    job |= {"caption_dropout": 0.3, "random_flip": True, "global_batch_size": 2, "max_train_steps": 5}
    job |= {"adam_epsilon": 1e-4}  # so that Adam does not amplify rounding noise
    plain = train(**settings(name="plain", **job))
    train(2, stop_at=2, **settings(name="moved", **job, zero_stage=3))
    moved = train(**settings(name="moved", **job))
    torch.testing.assert_close(master_weights(moved), master_weights(plain), rtol=0, atol=2e-5)


@pytest.mark.parametrize("name", ["tokenizer", "tokenizer_2", "vocabulary and merges"])
def test_a_prompt_is_reported_exactly_when_the_stock_tokenizer_cuts_it(miniature, tmp_path, caplog, name):
    folder = miniature("flux") / name
    if not folder.exists():  # as older models store CLIP's
        folder = shutil.copytree(miniature("flux") / "tokenizer", tmp_path / "tokenizer")
        vocabulary = json.loads((folder / "tokenizer.json").read_text())["model"]["vocab"]
        (folder / "tokenizer.json").unlink()
        (folder / "vocab.json").write_text(json.dumps(vocabulary))
        (folder / "merges.txt").write_text("#version: 0.2\n")
    stock = AutoTokenizer.from_pretrained(folder)
    verdicts = set()
    for length in range(30, 80):
        prompt = "A dog's 12, " + "x" * length
        caplog.clear()
        warn_of_long_prompts(["short", prompt], folder, 64)
        reported = "cuts off 1 prompt" in caplog.text
        assert reported == (len(stock(prompt, verbose=False).input_ids) > stock.model_max_length)
        verdicts.add(reported)
    assert verdicts == {False, True}


def test_kohyas_folders_in_a_zip_give_the_losses_of_their_plain_twin(settings, tmp_path):
    for number, name in enumerate(["img/3_sks dog/a", "img/3_sks dog/b", "reg/1_dog/a"]):
        save(tmp_path / f"{name}.png", picture(number))
    for name in "ab":
        (tmp_path / f"img/3_sks dog/{name}.txt").write_text("wet, asleep, outdoors")
    job = {"rank": 2, "shuffle_caption": True}
    twin = {"with_prior_preservation": True, "class_prompt": "dog", "class_data_dir": str(tmp_path / "reg/1_dog")}
    plain = train(**settings(name="plain", instance_data_dir=str(tmp_path / "img"), num_class_images=1, **job, **twin))
    job |= {"train_data_dir": shutil.make_archive(tmp_path / "img", "zip", tmp_path, "img"), "forget_photos": True}
    packed = train(**settings(name="packed", instance_data_dir=None, reg_data_dir=str(tmp_path / "reg"), **job))
    assert [row["loss"] for row in metrics(packed)] == [row["loss"] for row in metrics(plain)]
    assert "instance_prompt: wet, asleep, outdoors" in (plain / "README.md").read_text()
    assert ["data:image/webp" in (output / "report.html").read_text() for output in (plain, packed)] == [True, False]


def test_class_images_tell_their_origin_which_leaves_the_losses_alone(settings, tmp_path):
    folder = tmp_path / "class"
    job = {"with_prior_preservation": True, "class_data_dir": str(folder), "num_class_images": 4, "rank": 2}

    def losses(name, kind="flux", class_prompt="a toy", **changes):
        log = tmp_path / f"{name}.log"
        output = train(before=partial(log_to, log), **settings(kind, name, class_prompt=class_prompt, **job, **changes))
        return [row["loss"] for row in metrics(output)], log.read_text()

    expected, _ = losses("drawn")
    assert "were drawn" not in losses("same", max_train_steps=1)[1]
    said = losses("other", "sd", "a cat", max_train_steps=1)[1]
    assert f'4 of the class images in {folder} were drawn for the prompt "a toy" and by another model' in said
    for path in folder.iterdir():
        Image.fromarray(np.array(Image.open(path))).save(path, compress_level=1)
    assert losses("unmarked")[0] == expected


@pytest.mark.families
def test_a_job_that_forgets_leaves_only_encoded_prompts_in_scratch(settings, photos, tmp_path):
    packed = shutil.make_archive(tmp_path / "upload", "zip", photos)
    job = settings(instance_data_dir=packed, rank=2, max_train_steps=1)
    assert cli.main(["train", "--cpu", "--forget_photos", *(f"--{name}={value}" for name, value in job.items())]) == 0
    work = tmp_path / "work-output"
    kept = {path.relative_to(work).parts[:2] for path in work.rglob("*") if path.is_file() and path.stat().st_size}
    assert kept == {("cache", "text")}


def test_the_kohya_file_states_the_triggers_that_were_trained(settings, tmp_path):
    save(tmp_path / "img/10_sks dog/a.png")
    save(tmp_path / "img/10_zwx teapot/b.png", picture(1)).with_suffix(".txt").write_text("a kettle")
    out = train(**settings("sd", rank=2, max_train_steps=1, instance_data_dir=None, train_data_dir=f"{tmp_path}/img"))
    assert cli.main(["export", str(out), str(tmp_path / "again")]) == 0
    for folder in (out, tmp_path / "again"):
        shown = safe_open(folder / "pytorch_lora_weights_kohya.safetensors", "pt").metadata()
        assert shown["modelspec.trigger_phrase"] == "sks dog, a kettle"
        assert json.loads(shown["ss_tag_frequency"]) == {"output": {"sks dog": 1, "a kettle": 1}}
