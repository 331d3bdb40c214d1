"""From whatever a phone, scanner or editor saved to the picture that its owner sees: upright, 8-bit sRGB."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache, reduce
from io import BytesIO
from pathlib import Path

from PIL import Image, ImageChops, ImageCms, ImageOps, PngImagePlugin, UnidentifiedImageError

from ..base.errors import BadInput

MAX_PIXELS = 250_000_000
MAX_PNG_METADATA = 64 * 2**20
# Pillow knows many more, and hands some of them to other programs.
_FORMATS = ("JPEG", "PNG", "WEBP", "AVIF", "HEIF", "TIFF", "BMP", "GIF", "JPEG2000", "PPM")
_HEIF_BRANDS = (b"heic", b"heix", b"heim", b"heis", b"hevc", b"mif1", b"msf1")
_SIGNATURES = (b"\xff\xd8\xff", b"\x89PNG", b"GIF8")
_MAX_LABEL = 32  # nobody paints a mask this dark, so its values number the classes
_TOO_LARGE = f"has more than {MAX_PIXELS:,} pixels, which is the limit. Scale it down."


def open_photo(path: Path) -> Image.Image:
    with opened(path) as file:
        image = _upright(file)
        photo = _to_srgb(image)
        if image.has_transparency_data:  # editors leave anything at all under transparent pixels
            photo = Image.composite(photo, Image.new("RGB", photo.size, "white"), _alpha(image))
    photo.info.clear()
    return photo


def open_mask(path: Path, *, transparency: bool) -> Image.Image:
    """How much each pixel counts: the opacity if `transparency` or if it is a cut-out, or else the brightness."""
    with opened(path) as file:
        image = _upright(file)
        alpha = _alpha(image)
        if transparency:
            return alpha
        brightness = _brightness(image)
        return alpha if _is_cut_out(brightness, alpha) else ImageChops.multiply(brightness, alpha)


def _brightness(mask: Image.Image) -> Image.Image:
    """Segmentation tools mark the subject with small numbers or with a colour, and either counts in full."""
    if mask.mode.startswith("I") and _peak(clipped := mask.convert("I").convert("L")) < 255:
        mask = clipped  # 8-bit values in a deeper file
    channels = _eight_bit(mask).convert("RGBA").split()[:3]
    brightest, darkest = reduce(ImageChops.lighter, channels), reduce(ImageChops.darker, channels)
    peak, colour = _peak(brightest), _peak(ImageChops.subtract(brightest, darkest))
    if peak <= _MAX_LABEL:
        return brightest.point(lambda value: 255 if value else 0)
    if colour > 32:
        return brightest.point(lambda value: min(255, round(value * 255 / peak)))
    return brightest


def _is_cut_out(brightness: Image.Image, alpha: Image.Image) -> bool:
    """Whether parts are transparent, and the rest is something other than a mask painted in black and white."""
    if not any(alpha.histogram()[:128]):
        return False
    shades = brightness.histogram(alpha)
    black, white = sum(shades[:8]), sum(shades[-8:])
    return not white or black + white < 0.9 * sum(shades)


def _peak(image: Image.Image) -> int:
    return max(value for value, pixels in enumerate(image.histogram()) if pixels)


def looks_like_picture(path: Path) -> bool:
    """Whether a file begins as photos do, whatever its name."""
    head = _head(path)
    return head.startswith(_SIGNATURES) or head[8:12] in (b"WEBP", b"avif", *_HEIF_BRANDS)


@contextmanager
def opened(path: Path) -> Iterator[Image.Image]:
    """The file, with its header read. Whatever goes wrong in decoding it becomes a `BadInput` that names it."""
    try:
        with Image.open(path, formats=_formats()) as image:
            if image.width * image.height > MAX_PIXELS:
                raise Image.DecompressionBombError
            yield image
    except Image.DecompressionBombError:
        raise BadInput(f"{path} {_TOO_LARGE}") from None
    except UnidentifiedImageError:
        raise BadInput(f"{path} {_why_unknown(_head(path))}") from None
    except (OSError, ValueError, SyntaxError, EOFError, RuntimeError) as error:  # each decoder has its own
        if reason := getattr(error, "strerror", None):
            raise BadInput(f"{path} cannot be read: {reason}.") from None
        if "MAX_TEXT" in str(error):
            limit = f"{MAX_PNG_METADATA // 2**20} MiB"
            raise BadInput(f"{path} has more than {limit} of metadata, the limit. Export it without.") from None
        raise BadInput(f"{path} is damaged or cut short ({str(error).strip()}). Copy it again or remove it.") from None


@cache
def _formats() -> tuple[str, ...]:
    Image.init()
    with suppress(ImportError):
        import pillow_heif

        pillow_heif.register_heif_opener()
    Image.MAX_IMAGE_PIXELS = MAX_PIXELS  # Pillow's own limit would turn away a 200-megapixel phone
    PngImagePlugin.MAX_TEXT_CHUNK = MAX_PNG_METADATA  # Photoshop's XMP and printers' profiles exceed Pillow's 1 MiB
    warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning)
    return tuple(name for name in _FORMATS if name in Image.OPEN)


def _head(path: Path) -> bytes:
    try:
        with path.open("rb") as file:
            return file.read(32)
    except OSError:
        return b""


def _why_unknown(head: bytes) -> str:
    if not head:
        return "is empty. Copy it again or remove it."
    if head[8:12] in _HEIF_BRANDS and "HEIF" not in _formats():
        return "is HEIC, which needs an extra: pip install 'dreamfleet[heic]'. Or convert it to JPEG."
    if head.startswith(b"version https://git-lfs"):
        return "is a Git LFS pointer. Run `git lfs pull` to fetch the photo."
    return "is damaged, or not a JPEG, PNG, HEIC, WebP, AVIF, TIFF, BMP or GIF picture. Convert it or remove it."


def _upright(image: Image.Image) -> Image.Image:
    image.load()
    # Pillow turns the picture first, and then may fail to rewrite a malformed EXIF block, which is of no use here.
    with suppress(Exception):
        ImageOps.exif_transpose(image, in_place=True)
    return image


def _alpha(image: Image.Image) -> Image.Image:
    return image.convert("RGBA").getchannel("A") if image.has_transparency_data else Image.new("L", image.size, 255)


def _eight_bit(image: Image.Image) -> Image.Image:
    """Pillow's own conversion clips deep greys to white, where they have to be scaled."""
    if image.mode.startswith("I"):
        return image.convert("I").point(lambda value: value / 257 + 0.5).convert("L")
    if image.mode == "F":
        return image.point(lambda value: value * 255 + 0.5).convert("L")
    return image


def _to_srgb(image: Image.Image) -> Image.Image:
    profile = image.info.get("icc_profile")
    image = _eight_bit(image)
    if image.mode in ("P", "PA"):
        image = image.convert("RGBA")
    if image.mode not in ("CMYK", "L", "RGB"):
        image = image.convert("L" if image.mode in ("1", "LA") else "RGB")
    if profile:
        with suppress(ImageCms.PyCMSError, OSError):  # viewers, too, ignore a profile that is broken or does not fit
            source = ImageCms.ImageCmsProfile(BytesIO(profile))
            if not (source.profile.profile_description or "").startswith("sRGB"):
                intent = ImageCms.Intent.PERCEPTUAL
                image = ImageCms.profileToProfile(image, source, ImageCms.createProfile("sRGB"), intent, "RGB") or image
    return image.convert("RGB")
