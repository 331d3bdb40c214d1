"""Small pictures, saved as cameras and editors save them."""

import struct

import numpy as np
from PIL import Image


def picture(seed=0, size=(48, 32)):
    """Smooth enough to survive lossy formats, and different in every corner."""
    coarse = np.random.default_rng(seed).integers(40, 215, (2, 3, 3), dtype=np.uint8)
    return Image.fromarray(coarse).resize(size, Image.Resampling.BILINEAR)


def save(path, image=None, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    (image or picture()).save(path, **options)
    return path


def oriented(orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    return exif.tobytes()


def distance(first, second):
    assert first.size == second.size
    return np.abs(np.asarray(first, float) - np.asarray(second, float)).mean()


def display_p3(image):
    """The same colours as Display P3 numbers, and an ICC profile that says so, both from the standards' matrices."""
    srgb_to_p3 = np.array([[0.8225, 0.1775, 0], [0.0332, 0.9668, 0], [0.0171, 0.0724, 0.9105]])
    linear = ((np.asarray(image) / 255 + 0.055) / 1.055) ** 2.4
    numbers = (1.055 * (linear @ srgb_to_p3.T) ** (1 / 2.4) - 0.055) * 255

    def fixed(*values):
        return b"".join(struct.pack(">i", round(value * 65536)) for value in values)

    d50 = fixed(0.9642, 1, 0.8249)
    curve = b"para\0\0\0\0\0\3\0\0" + fixed(2.4, 1 / 1.055, 0.055 / 1.055, 1 / 12.92, 0.04045)
    colorants = {b"r": (0.5151, 0.2412, -0.0011), b"g": (0.2920, 0.6922, 0.0419), b"b": (0.1571, 0.0666, 0.7841)}
    tags = {b"wtpt": b"XYZ \0\0\0\0" + d50}
    for channel, xyz in colorants.items():
        tags |= {channel + b"XYZ": b"XYZ \0\0\0\0" + fixed(*xyz), channel + b"TRC": curve}
    table, data, start = struct.pack(">I", len(tags)), b"", 132 + 12 * len(tags)
    for name, content in tags.items():
        table += name + struct.pack(">II", start + len(data), len(content))
        data += content
    header = struct.pack(">I4xI12s12x4s28x", start + len(data), 0x04000000, b"mntrRGB XYZ ", b"acsp") + d50
    return Image.fromarray(numbers.round().astype(np.uint8)), header.ljust(128, b"\0") + table + data
