"""Masks as segmentation tools and editors save them."""

from contextlib import nullcontext

import numpy as np
import pytest
from PIL import Image

from tests.data.pictures import picture, save
from trainer.base.errors import BadInput
from trainer.data import View

SUBJECT = np.zeros((32, 48), np.uint8)
SUBJECT[8:24, 10:30] = 1
WHITE = Image.fromarray(SUBJECT * 255)
BLACK = Image.new("L", WHITE.size)


def labelled(colour):
    image = Image.fromarray(SUBJECT)
    image.putpalette([0, 0, 0, *colour])
    return image


def painted():
    alpha = Image.new("L", WHITE.size, 255)
    alpha.paste(0, (40, 0, 48, 32))
    return Image.merge("LA", [WHITE, alpha])


MASKS = {
    "0 and 1": Image.fromarray(SUBJECT),
    "0, 1 and 2": Image.fromarray(SUBJECT * (1 + np.eye(32, 48, dtype=np.uint8))),
    "0 and 1 in 16 bits": Image.fromarray(SUBJECT.astype(np.uint16)),
    "16 bits": Image.fromarray(SUBJECT.astype(np.uint16) * 65535),
    "1 bit": WHITE.convert("1"),
    "red": Image.merge("RGB", [WHITE, BLACK, BLACK]),
    "Pascal VOC": labelled([128, 0, 0]),
    "cut-out": Image.merge("RGBA", [*picture().split(), WHITE]),
    "black on transparency": Image.merge("LA", [BLACK, WHITE]),
    "black and white, with a transparent margin": painted(),
}


@pytest.mark.parametrize("kind", [*MASKS, "grey"])
def test_a_mask_reads_like_its_white_twin_and_grey_is_a_weight(folder, gather, kind):
    save(folder / "a.png")
    save(folder / "a.mask.png", MASKS.get(kind, Image.fromarray(SUBJECT * 100)))
    (photo,) = gather(masked_loss=True)[0].photos
    assert np.array_equal(View(photo, (48, 32)).mask(), SUBJECT * (255 if kind in MASKS else 100))


def test_a_mask_that_marks_nothing_is_refused_or_its_photo_skipped(folder, gather):
    files = {"a": picture(), "a.mask": BLACK, "b": Image.merge("LA", [WHITE, BLACK]), "c": picture(1), "c.mask": WHITE}
    for name, image in files.items():
        save(folder / f"{name}.png", image)
    with pytest.raises(BadInput, match=r"(?s)a\.mask\.png is all black.*b\.png is wholly transparent"):
        gather(masked_loss=True)
    assert [photo.path.name for photo in gather(masked_loss=True, skip_bad_photos=True)[0].photos] == ["c.png"]


def test_labels_are_not_photos(folder, gather, caplog):
    for name in ("0.png", "0-masklabel1.png", "0-condlabel.png"):
        save(folder / name)
    assert [photo.path.name for photo in gather()[0].photos] == ["0.png"]
    assert "0-masklabel1.png (a label" in caplog.text


@pytest.mark.parametrize(
    ("width", "marked", "chosen", "is_seen"),
    [
        (128, (0, 20), {"center_crop": True}, False),
        (128, (0, 20), {}, True),
        (128, (34, 40), {"center_crop": True}, False),
        (128, (34, 40), {"center_crop": True, "use_aspect_ratio_buckets": True}, True),
        (128, (0, 20), {"center_crop": True, "use_aspect_ratio_buckets": True}, False),
        (33, (32, 33), {"center_crop": True}, False),
        (33, (32, 33), {"center_crop": True, "random_flip": True}, True),
        (640, (45, 60), {}, False),  # between two of the nine crops
    ],
)
def test_a_mask_must_mark_something_in_a_crop(folder, gather, width, marked, chosen, is_seen):
    mask = Image.new("L", (width, 32))
    mask.paste(255, (marked[0], 0, marked[1], 32))
    save(folder / "a.png", picture().resize(mask.size))
    save(folder / "a.mask.png", mask)
    with nullcontext() if is_seen else pytest.raises(BadInput, match=r"a\.mask\.png marks nothing that is left"):
        assert gather(masked_loss=True, resolution=32, **chosen)[0].photos[0].mask
