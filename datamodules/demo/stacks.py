"""Dim, noisy stacks with their clean twins, as a microscope might save them. They are cut from the demo's photos."""

import zlib
from pathlib import Path

import numpy as np
import tifffile

from taskzoo.datamodules.demo import photos
from taskzoo.errors import UserError
from taskzoo.io.cache import cache_folder, private_folder
from taskzoo.io.files import atomic_write
from taskzoo.io.images import read_pixels
from taskzoo.io.images.calibration import Calibration

SIDE = 128
#: A grey level becomes `OFFSET + GAIN * level` counts, with Gaussian noise of `NOISE` counts.
OFFSET, GAIN, NOISE = 100, 3, 60
CALIBRATION = Calibration("imagej", (0.11, 0.11), {"unit": "um", "spacing": 0.3})


def stack_files(names: tuple[str, ...]) -> list[tuple[Path, Path]]:
    """Return a clean and a noisy stack for each of these photos. They are kept in the cache."""
    try:
        folder = private_folder("demo-stacks")
        return [write_pair(photo, folder) for photo in photos.photo_files(names)]
    except OSError as error:
        raise UserError(
            f"The demo's stacks cannot be written in {cache_folder()} ({error.strerror}). Set TASKZOO_CACHE_DIR."
        ) from None


def write_pair(photo: Path, folder: Path) -> tuple[Path, Path]:
    """Write the four squares around a photo's centre as stacks in `clean` and `noisy`, unless they are there."""
    files = folder / "clean" / f"{photo.stem}.tif", folder / "noisy" / f"{photo.stem}.tif"
    if all(file.is_file() for file in files):
        return files
    grey = read_pixels(photo, 1)[..., 0]
    tops, lefts = ((length // 2 - SIDE, length // 2) for length in grey.shape)
    squares = [grey[top : top + SIDE, left : left + SIDE] for top in tops for left in lefts]
    clean = OFFSET + GAIN * np.array(squares, np.float64)
    noisy = np.random.RandomState(zlib.crc32(photo.name.encode())).normal(clean, NOISE)
    for file, counts in zip(files, (clean, noisy), strict=True):
        with atomic_write(file) as temporary:
            tifffile.imwrite(
                temporary, counts.round().clip(0).astype(np.uint16), **CALIBRATION.as_keywords("ZYX")
            )
    return files
