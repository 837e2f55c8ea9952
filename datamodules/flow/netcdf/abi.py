"""What is particular to the files of GOES's Advanced Baseline Imager."""

import re
from pathlib import Path
from typing import Any

import numpy as np

from taskzoo.datamodules.flow.batch import Floats

RADIANCE = "Rad"
PLANCK = ("planck_fk1", "planck_fk2", "planck_bc1", "planck_bc2")
#: Quality flags up to this one mean good or conditionally usable.
USABLE_FLAG = 1
_NAME = re.compile(r"(OR_ABI-.+_G\d+)_s\d{14}_")


def product_of(file: Path) -> str | None:
    """Return the product, sector, band and satellite in a file's name. Its folder mixes these, and ends each hour."""
    match = _NAME.match(file.name)
    return match[1] if match else None


def calibrated(dataset: Any, radiance: Floats) -> Floats:
    """Leave out a level 1b image's flagged pixels, and give an infrared band as brightness temperature.

    A visible band would only be multiplied by a constant, which equalising undoes.
    """
    if "DQF" in dataset.variables:
        radiance = np.where(np.ma.filled(dataset["DQF"][:] <= USABLE_FLAG, False), radiance, np.nan)
    constants = [dataset[name][...] for name in PLANCK if name in dataset.variables]
    if len(constants) < len(PLANCK) or any(map(np.ma.is_masked, constants)):
        return radiance
    fk1, fk2, bc1, bc2 = map(float, constants)
    positive = np.where(radiance > 0, radiance, np.nan)
    return np.asarray((fk2 / np.log1p(fk1 / positive) - bc1) / bc2, np.float32)
