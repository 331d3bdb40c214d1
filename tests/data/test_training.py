"""Photos, all the way to trained weights."""

import json
import shutil

import numpy as np
import pytest
import torch
from PIL import Image
from transformers import AutoTokenizer

from tests.data.pictures import oriented, picture, save
from tests.harness import master_weights, train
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
