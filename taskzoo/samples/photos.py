"""Twelve photos in train/, and three unlike them in new/. scikit-image installs and credits them."""

import shutil
from pathlib import Path

from taskzoo.datamodules.demo.photos import HELD_OUT, TRAIN, photo_files

FOLDERS = {
    "train": (*TRAIN, *HELD_OUT, "grass.png", "retina.jpg"),
    "new": ("moon.png", "page.png", "hubble_deep_field.jpg"),
}


def write(folder: Path) -> None:
    for name, photos in FOLDERS.items():
        (folder / name).mkdir()
        for photo in photo_files(photos):
            shutil.copyfile(photo, folder / name / photo.name)
