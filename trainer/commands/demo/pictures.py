"""Photos for those who bring none: a toy robot, drawn on a few backgrounds."""

from pathlib import Path

from PIL import Image, ImageDraw

CANVAS = 512
SCENES = (  # sky, ground
    ("#bfe3ff", "#7bc96f"),
    ("#ffe3b3", "#e0a96d"),
    ("#2b2d5b", "#565a8f"),
    ("#e8f7f2", "#5bb8d4"),
    ("#f6d6e8", "#b98bc4"),
)


def draw_subject(folder: Path, side: int = 256) -> Path:
    folder.mkdir(parents=True, exist_ok=True)
    for number, (sky, ground) in enumerate(SCENES):
        picture = Image.new("RGB", (CANVAS, CANVAS), sky)
        pen = ImageDraw.Draw(picture)
        pen.rectangle((0, 380, CANVAS, CANVAS), ground)
        _draw_robot(pen, waves=number % 2 == 1)
        picture.resize((side, side), Image.Resampling.LANCZOS).save(folder / f"robot-{number}.png")
    return folder


def _draw_robot(pen: ImageDraw.ImageDraw, waves: bool) -> None:
    red, steel, dark = "#e8402f", "#8a94a6", "#1d2230"
    pen.line((256, 100, 256, 50), steel, 18)
    pen.ellipse((230, 18, 282, 70), "#ffd21f")
    pen.line((180, 310, 96, 380), steel, 34)
    pen.line((332, 310, 430, 230 if waves else 380), steel, 34)
    for left in (184, 276):
        pen.rectangle((left, 410, left + 52, 484), dark)
    pen.rounded_rectangle((164, 276, 348, 424), 24, red)
    pen.ellipse((224, 316, 288, 380), "#ffd21f")
    pen.rounded_rectangle((128, 96, 384, 268), 40, red)
    for left in (156, 272):
        pen.ellipse((left, 122, left + 84, 206), "white")
        pen.ellipse((left + 22, 146, left + 62, 186), dark)
    pen.rounded_rectangle((200, 222, 312, 248), 10, dark)
