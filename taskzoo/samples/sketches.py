"""Drawn scenes of 32 px, in outline and painted: 200 pairs in train/, and 8 others in new/."""

import random
from pathlib import Path

from taskzoo.samples._scenes import COLOURS, SHAPES, Thing, draw_scene

COUNTS = {"train": 200, "new": 8}


def write(folder: Path) -> None:
    chance = random.Random(0)
    for part, count in COUNTS.items():
        for number in range(count):
            things = [
                Thing(chance.choice(list(SHAPES)), chance.choice(list(COLOURS)), x + chance.uniform(-1, 1))
                for x in (8, 24)
            ]
            for side in ("outlines", "painted"):
                file = folder / part / side / f"drawing{number:03d}.png"
                file.parent.mkdir(parents=True, exist_ok=True)
                draw_scene(things, outline=side == "outlines").save(file)
