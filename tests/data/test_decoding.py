"""However a photo was saved, it is the picture that its owner sees."""

import struct
import zlib

import numpy as np
import pillow_heif
import pytest
from PIL import Image, PngImagePlugin

from tests.data.pictures import display_p3, distance, oriented, picture, save
from trainer.base.errors import BadInput
from trainer.data import describe, open_photo

pillow_heif.register_heif_opener()


@pytest.mark.parametrize(
    ("name", "kind"),
    [
        ("a.JPG", "JPEG"),
        ("a.heic", "HEIF"),
        ("heic.jpg", "HEIF"),
        ("a.webp", "WEBP"),
        ("a.avif", "AVIF"),
        ("a.tif", "TIFF"),
        ("a.png", "PNG"),
        ("no ending", "JPEG"),
    ],
)
def test_a_phone_photo_is_read_and_upright_in_every_format(folder, gather, name, kind):
    sideways = picture().transpose(Image.Transpose.ROTATE_90)
    save(folder / name, sideways, format=kind, exif=oriented(6), **{"quality": 95} if kind != "TIFF" else {})
    (photo,) = gather()[0].photos
    assert (photo.width, photo.height) == (48, 32)
    assert distance(open_photo(photo.path), picture()) < 3


def test_a_broken_exif_block_or_profile_does_not_spoil_the_picture(folder):
    path = save(folder / "a.png", exif=b"Exif\0\0nonsense", icc_profile=b"nonsense")
    assert describe(path).width == 48
    assert distance(open_photo(path), picture()) == 0


@pytest.mark.parametrize("name", ["a.png", "a.heic"])
def test_display_p3_becomes_srgb(folder, name):
    numbers, profile = display_p3(picture())
    assert distance(numbers, picture()) > 3
    assert distance(open_photo(save(folder / name, numbers, icc_profile=profile, quality=100)), picture()) < 2


@pytest.mark.parametrize(("mode", "name"), [("CMYK", "a.jpg"), ("CMYK", "a.tif"), ("P", "a.png"), ("P", "a.gif")])
def test_other_colour_modes(folder, mode, name):
    image = picture().quantize() if mode == "P" else picture().convert(mode)
    assert distance(open_photo(save(folder / name, image)), picture()) < 3


@pytest.mark.parametrize(
    ("name", "dtype", "white"),
    [("a.png", "u1", 255), ("a.png", "<u2", 65535), ("a.tif", ">u2", 65535), ("a.tif", "f4", 1)],
)
def test_greys_of_any_depth(folder, name, dtype, white):
    grey = picture().convert("L")
    deep = Image.fromarray((np.asarray(grey, float) * white / 255).astype(dtype))
    assert distance(open_photo(save(folder / name, deep)), grey.convert("RGB")) == 0


@pytest.mark.parametrize("mode", ["RGBA", "LA", "P"])
def test_what_lies_under_transparent_pixels_is_never_seen(folder, mode):
    noise = np.random.default_rng(0).integers(0, 256, (32, 48, 4), dtype=np.uint8)
    noise[:, :24, 3], noise[:, 24:] = 0, (0, 0, 0, 255)
    image = Image.fromarray(noise).quantize() if mode == "P" else Image.fromarray(noise).convert(mode)
    seen = np.asarray(open_photo(save(folder / "a.png", image)))
    assert (seen[:, :24] == 255).all() and (seen[:, 24:] == 0).all()


@pytest.mark.parametrize("name", ["a.jpg", "a.png", "a.webp", "a.avif", "a.heic", "a.tif", "a.bmp"])
def test_a_truncated_photo_is_refused(folder, name):
    path = save(folder / name, Image.fromarray(np.random.default_rng(0).integers(0, 256, (64, 64, 3), dtype=np.uint8)))
    path.write_bytes(path.read_bytes()[:-400])
    with pytest.raises(BadInput, match=f"{name} is damaged"):
        describe(path)


def test_a_png_that_is_damaged_in_the_middle_is_refused(folder):
    content = save(folder / "a.png").read_bytes()
    (folder / "a.png").write_bytes(content[:100] + bytes(50) + content[150:])
    with pytest.raises(BadInput, match="is damaged"):
        describe(folder / "a.png")


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
@pytest.mark.parametrize("side", [16_000, 60_000])
def test_too_many_pixels_are_refused_from_the_header(folder, side):
    data = save(folder / "a.png").read_bytes()
    header = b"IHDR" + struct.pack(">II", side, side) + data[24:29]
    (folder / "a.png").write_bytes(data[:12] + header + struct.pack(">I", zlib.crc32(header)) + data[33:])
    with pytest.raises(BadInput, match="more than 250,000,000 pixels"):
        describe(folder / "a.png")


@pytest.mark.parametrize("kind", ["XMP", "ICC"])
def test_a_png_with_megabytes_of_metadata(tmp_path, monkeypatch, kind):
    info = PngImagePlugin.PngInfo()
    info.add_itxt("XML:com.adobe.xmp", "<rdf:li>ancestor</rdf:li>" * 90_000, zip=True)
    path = save(tmp_path / "a.png", **{"pnginfo": info} if kind == "XMP" else {"icc_profile": bytes(2**21)})
    assert describe(path).width == 48
    assert distance(open_photo(path), picture()) == 0
    monkeypatch.setattr(PngImagePlugin, "MAX_TEXT_CHUNK", 2**20)
    with pytest.raises(BadInput, match="of metadata, the limit"):
        describe(path)
