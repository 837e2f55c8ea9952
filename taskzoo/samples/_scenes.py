"""Tiny drawn landscapes with a house, a car or a balloon, painted or in outline."""

from collections.abc import Sequence
from typing import NamedTuple

from PIL import Image, ImageDraw

SIDE = 32
ZOOM = 8  # they are drawn larger and reduced, for smooth edges
COLOURS = {"red": "#d8302f", "yellow": "#f7d330", "white": "#f6f6f2", "purple": "#8e44c8"}
#: The colours of the sky and of the ground.
TIMES = {
    "by day": ("#8fcdf5", "#58a948"),
    "at sunset": ("#f59a5b", "#5f7535"),
    "at night": ("#1a2456", "#1d4030"),
}
#: Each part is a method of ImageDraw, its points with x = 0 in the middle, and a colour. None is the thing's own.
SHAPES: dict[str, list[tuple[str, list[float], str | None]]] = {
    "house": [
        ("rectangle", [-6, 17, 6, 27], None),
        ("polygon", [-8, 17, 0, 9, 8, 17], "#6b3a26"),
        ("rectangle", [-1.5, 21, 1.5, 27], "#6b3a26"),
    ],
    "car": [
        ("polygon", [-7, 27, -7, 22, -5, 22, -3, 18, 3, 18, 5, 22, 7, 22, 7, 27], None),
        ("ellipse", [-6, 25, -2, 29], "#151515"),
        ("ellipse", [2, 25, 6, 29], "#151515"),
    ],
    "balloon": [
        ("polygon", [-4.5, 12, 4.5, 12, 1, 18, -1, 18], None),
        ("ellipse", [-6, 2, 6, 14], None),
        ("rectangle", [-2, 18, 2, 21], "#6b3a26"),
    ],
}


class Thing(NamedTuple):
    shape: str
    colour: str
    x: float


def draw_scene(things: Sequence[Thing], time: str = "by day", outline: bool = False) -> Image.Image:
    sky, ground = TIMES[time]
    parts = [("rectangle", [-2.0, 24, SIDE + 2, SIDE + 2], ground)]
    for thing in things:
        for method, points, colour in SHAPES[thing.shape]:
            moved = [value + (0 if index % 2 else thing.x) for index, value in enumerate(points)]
            parts.append((method, moved, colour or COLOURS[thing.colour]))
    image = Image.new("RGB", (SIDE * ZOOM, SIDE * ZOOM), "white" if outline else sky)
    pen = ImageDraw.Draw(image)
    for method, points, fill in parts:
        style = {"fill": "white", "outline": "black", "width": ZOOM} if outline else {"fill": fill}
        getattr(pen, method)([ZOOM * value for value in points], **style)
    return image.reduce(ZOOM).convert("L" if outline else "RGB")
