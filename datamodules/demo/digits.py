"""The UCI handwritten digits, credited in digits.txt."""

from pathlib import Path

import numpy as np
from numpy.typing import NDArray

LEVELS = 16


def load_digits() -> tuple[NDArray[np.float32], NDArray[np.int64]]:
    """Return 1,797 images (N x 8 x 8 in 0..1, light on dark) and the digit that each shows."""
    rows = np.loadtxt(Path(__file__).with_name("digits.csv.gz"), delimiter=",", dtype=np.int64)
    return (rows[:, :-1].reshape(-1, 8, 8) / LEVELS).astype(np.float32), rows[:, -1]
