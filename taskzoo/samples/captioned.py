"""Drawn scenes of 32 px, each with its caption in a .txt file. None shows a purple car or a yellow house."""

import itertools
import random
from pathlib import Path

from taskzoo.samples._scenes import COLOURS, SHAPES, TIMES, Thing, draw_scene

PLACES = {"on the left": 10, "on the right": 22}
LEFT_OUT = (("purple", "car"), ("yellow", "house"))
COPIES = 6


def write(folder: Path) -> None:
    chance = random.Random(0)
    scenes = [each for each in itertools.product(COLOURS, SHAPES, PLACES, TIMES) if each[:2] not in LEFT_OUT]
    scenes *= COPIES
    chance.shuffle(scenes)
    for number, (colour, shape, place, time) in enumerate(scenes):
        file = folder / f"drawing{number:03d}.png"
        draw_scene([Thing(shape, colour, PLACES[place] + chance.uniform(-1, 1))], time).save(file)
        file.with_suffix(".txt").write_text(f"a {colour} {shape} {place} {time}\n", encoding="utf-8")
