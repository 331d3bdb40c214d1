"""A view is one crop of a photo, at one size, mirrored or not: the unit that the latent cache stores."""

import hashlib
import math
from dataclasses import dataclass
from functools import lru_cache

from PIL import Image, ImageOps

from ..config import Settings
from .decoding import open_mask, open_photo
from .subjects import Photo

Size = tuple[int, int]

# Few shapes make whole batches likely, and compiled blocks are compiled again for each.
ASPECT_RATIOS = (1 / 2, 9 / 16, 2 / 3, 3 / 4, 1, 4 / 3, 3 / 2, 16 / 9, 2)
_MASK_READING = 3  # raise it when `open_mask` changes, since masks are cached with the latents


def buckets(settings: Settings, multiple: int, side: int | None = None) -> list[Size]:
    """The sizes that photos may be cut to at one of the run's resolutions: by default, at the largest."""
    side = side or settings.resolution
    if not settings.use_aspect_ratio_buckets and not settings.aspect_ratio_buckets:
        return [(side, side)]

    def snap(length: float) -> int:
        return max(1, round(length / multiple)) * multiple

    scale = side / settings.resolution
    listed = [(width * scale, height * scale) for width, height in settings.listed_buckets()]
    sizes = listed or [(side * ratio**0.5, side / ratio**0.5) for ratio in ASPECT_RATIOS]
    return sorted({(snap(width), snap(height)) for width, height in sizes})


def nearest(photo: Photo, sizes: list[Size]) -> Size:
    """The size whose shape crops least from the photo."""
    return min(sizes, key=lambda size: abs(math.log(size[0] / size[1] * photo.height / photo.width)))


def covering(photo: Photo, size: Size) -> Size:
    """The smallest size that has the photo's shape and leaves no part of `size` empty."""
    scale = max(size[0] / photo.width, size[1] / photo.height)
    return round(photo.width * scale), round(photo.height * scale)


@lru_cache(maxsize=8)
def _shrunk(photo: Photo, size: Size, resampling: Image.Resampling) -> Image.Image:
    """Decoding and shrinking a phone's photo takes longer than the VAE does, so its views share the work."""
    image, scaled = open_photo(photo.path), covering(photo, size)
    return image.resize(scaled, resampling) if scaled < image.size else image


@dataclass(frozen=True)
class View:
    photo: Photo
    size: Size
    left: int = 0
    """The crop's corner, like `top`, in the photo once it is scaled to cover `size` and mirrored."""
    top: int = 0
    flip: bool = False
    interpolation: str = "lanczos"

    @classmethod
    def at(
        cls, position: float, photo: Photo, size: Size, flip: bool = False, interpolation: str = "lanczos"
    ) -> "View":
        """The crop that lies `position`, from 0 to 1, along whichever side is too long."""
        width, height = covering(photo, size)
        left, top = round((width - size[0]) * position), round((height - size[1]) * position)
        return cls(photo, size, left, top, flip, interpolation)

    @property
    def key(self) -> str:
        """Changes with pixels, mask and references, and not with a file's name. A photo's views sort together."""
        identity = (
            self.photo.digest,
            self.photo.mask_digest and (self.photo.mask_digest, _MASK_READING),
            self.size,
            self.left,
            self.top,
            self.flip,
            self.interpolation,
            *(reference.digest for reference in self.photo.references),
        )
        return self.photo.digest[:8] + hashlib.sha256(repr(identity).encode()).hexdigest()[:24]

    @property
    def geometry(self) -> tuple[int, int, int, int, int, int]:
        return self.photo.height, self.photo.width, self.top, self.left, self.size[1], self.size[0]

    def pixels(self) -> Image.Image:
        return self._of(self.photo)

    def references(self) -> list[Image.Image]:
        """Cropped and mirrored as the photo is."""
        return [self._of(reference) for reference in self.photo.references]

    def mask(self) -> Image.Image | None:
        if self.photo.mask is None:
            return None
        mask = open_mask(self.photo.mask, transparency=self.photo.mask == self.photo.path)
        return self.cut(mask, Image.Resampling.BILINEAR)

    def _of(self, photo: Photo) -> Image.Image:
        resampling = Image.Resampling[self.interpolation.upper()]
        return self.cut(_shrunk(photo, self.size, resampling), resampling)

    def cut(self, image: Image.Image, resampling: Image.Resampling) -> Image.Image:
        # Only the crop is resampled: the whole of a thin strip, scaled up to cover, could be enormous.
        width, height = covering(self.photo, self.size)
        left, right = (x * image.width / width for x in (self.left, self.left + self.size[0]))
        top, bottom = (y * image.height / height for y in (self.top, self.top + self.size[1]))
        return (ImageOps.mirror(image) if self.flip else image).resize(
            self.size, resampling, (left, top, right, bottom)
        )
