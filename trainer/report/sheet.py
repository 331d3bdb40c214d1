"""Labelled rows of pictures as one picture."""

from collections.abc import Mapping, Sequence

from PIL import Image, ImageDraw, ImageFont, ImageOps

PAPER, INK = (250, 249, 246), (40, 38, 35)
MARGIN, GAP, LABEL_HEIGHT, ROW_GAP, CORNER = 28, 10, 32, 20, 8
SMALLEST, LARGEST = 160, 320


def contact_sheet(rows: Mapping[str, Sequence[Image.Image]]) -> Image.Image:
    """One row for each label. Small pictures are enlarged by a whole factor, so that their pixels stay sharp."""
    side = _tile_side([picture for row in rows.values() for picture in row])
    columns = max([1, *map(len, rows.values())])
    inner = columns * (side + GAP) - GAP
    pitch = LABEL_HEIGHT + side + ROW_GAP
    sheet = Image.new("RGB", (inner + 2 * MARGIN, max(len(rows), 1) * pitch - ROW_GAP + 2 * MARGIN), PAPER)
    pen, font = ImageDraw.Draw(sheet), ImageFont.load_default(19)
    for row, (label, pictures) in enumerate(rows.items()):
        top = MARGIN + row * pitch
        pen.text((MARGIN, top), _shortened(label, font, inner), fill=INK, font=font)
        for column, picture in enumerate(pictures):
            tile = _fitted(picture, side)
            left = MARGIN + column * (side + GAP) + (side - tile.width) // 2
            sheet.paste(tile, (left, top + LABEL_HEIGHT + (side - tile.height) // 2), _rounded(tile.size))
    return sheet


def _tile_side(pictures: list[Image.Image]) -> int:
    smallest = min((max(picture.size) for picture in pictures), default=SMALLEST)
    return min(smallest * -(-SMALLEST // smallest), LARGEST)


def _fitted(picture: Image.Image, side: int) -> Image.Image:
    whole_factor = side % max(picture.size) == 0
    method = Image.Resampling.NEAREST if whole_factor else Image.Resampling.LANCZOS
    return ImageOps.contain(picture.convert("RGB"), (side, side), method)


def _rounded(size: tuple[int, int], oversampling: int = 4) -> Image.Image:
    mask = Image.new("L", (size[0] * oversampling, size[1] * oversampling))
    ImageDraw.Draw(mask).rounded_rectangle((0, 0, mask.width - 1, mask.height - 1), CORNER * oversampling, fill=255)
    return mask.reduce(oversampling)


def _shortened(label: str, font: ImageFont.FreeTypeFont | ImageFont.ImageFont, width: int) -> str:
    text = whole = " ".join(label.split())
    while whole and font.getlength(text) > width:
        whole = whole[: len(whole) * 19 // 20]
        text = f"{whole.rstrip()}..."
    return text
