"""Drawn faces of 16 px: 2,000 in train/, six in new/, and in examples/ 100 for each end of two traits."""

from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw

SIDE = 16
ZOOM = 16  # faces are drawn larger and then shrunk, for smooth edges
BACKGROUND, INK, YELLOW, BLUE = (70, 60, 120), (30, 20, 40), (255, 205, 50), (110, 210, 255)
#: Each trait is a number from 0 to 1.
TRAITS = ("smile", "turn", "colour")
#: Each folder's number of faces, and the traits that they have in common.
FOLDERS: dict[str, tuple[int, dict[str, float]]] = {
    "train": (2000, {}),
    "new": (6, {}),
    "examples/smiling": (100, {"smile": 0.9}),
    "examples/frowning": (100, {"smile": 0.1}),
    "examples/right": (100, {"turn": 0.9}),
    "examples/left": (100, {"turn": 0.1}),
}


def write(folder: Path) -> None:
    random = np.random.default_rng(0)
    for name, (count, common) in FOLDERS.items():
        (folder / name).mkdir(parents=True)
        for number in range(count):
            traits = dict(zip(TRAITS, random.random(len(TRAITS)), strict=True)) | common
            draw_face(**traits).save(folder / name / f"face{number}.png")


def draw_face(smile: float, turn: float, colour: float) -> Image.Image:
    image = Image.new("RGB", (SIDE * ZOOM, SIDE * ZOOM), BACKGROUND)
    pen = ImageDraw.Draw(image)

    def disc(x: float, y: float, radius: float, fill: tuple[int, ...]) -> None:
        pen.ellipse([ZOOM * each for each in (x - radius, y - radius, x + radius, y + radius)], fill)

    disc(8, 8, 7.8, tuple(round(a + colour * (b - a)) for a, b in zip(YELLOW, BLUE, strict=True)))
    middle = 8 + 3 * (turn - 0.5)
    for x in (middle - 2.5, middle + 2.5):
        disc(x, 5.5, 1.3, INK)
    for along in np.linspace(-1, 1, 25):
        disc(middle + 3.5 * along, 10.7 + 5.5 * (smile - 0.5) * (0.55 - along**2), 0.85, INK)
    return image.reduce(ZOOM)
