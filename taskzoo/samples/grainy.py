"""Sharp photos in originals/, and two others in small/, halved and given grain. scikit-image credits them."""

import shutil
from pathlib import Path

import numpy as np
from PIL import Image

from taskzoo.datamodules.demo.photos import HELD_OUT, TRAIN, photo_files

SMALL = ("astronaut.png", "moon.png")
ORIGINALS = {"train": (*(name for name in TRAIN if name not in SMALL), "retina.jpg"), "val": HELD_OUT}
GRAIN = 15  # in levels of 255


def write(folder: Path) -> None:
    for split, names in ORIGINALS.items():
        (folder / "originals" / split).mkdir(parents=True)
        for photo in photo_files(names):
            shutil.copyfile(photo, folder / "originals" / split / photo.name)
    (folder / "small").mkdir()
    random = np.random.default_rng(0)
    for photo in photo_files(SMALL):
        with Image.open(photo) as image:
            levels = random.normal(np.asarray(image.reduce(2)), GRAIN).round().clip(0, 255)
        Image.fromarray(levels.astype(np.uint8)).save(folder / "small" / f"{photo.stem}.jpg", quality=85)
