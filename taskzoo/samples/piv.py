"""Eight double frames of drawn particles behind a cylinder in run1/, its mask.png, and the true velocities in truth/.

A pixel is 0.05 mm wide, and the pulses are 2 ms apart.
"""

from pathlib import Path
from typing import Any

import numpy as np

from taskzoo.datamodules.flow.particles import MARGIN, Recording, photograph
from taskzoo.io.images import write_pixels

HEIGHT, WIDTH, PAIRS = 256, 512, 8
METRES, SECONDS = 0.05e-3, 0.002
CYLINDER, RADIUS = 64 + 128j, 28
RECORDING = Recording(diameter=2.8, spread=0.15, density=0.06, peak=0.7, crossing=0.08, noise=0.03)


def wake(z: Any, phase: float) -> Any:
    """Return a vortex street's motion in pixels, at x + iy from the frame's upper left corner."""
    z = z - CYLINDER
    motion = 5 + 0j
    for count in range(-1, 8):
        side, distance = (-1) ** count, 72 * (count + 2 * phase)
        offset = z - (distance + 26j * side)
        motion += -120j * side * np.clip(distance / 80 - 0.3, 0, 1) * offset / (abs(offset) ** 2 + 16**2)
    return motion * (1 - (RADIUS / abs(z).clip(min=RADIUS)) ** 2)


def write(folder: Path) -> None:
    for name in ("run1", "truth"):
        (folder / name).mkdir()
    y, x = np.mgrid[-MARGIN : HEIGHT + MARGIN, -MARGIN : WIDTH + MARGIN] + 0.5
    seeded = x + 1j * y
    seen = seeded[MARGIN:-MARGIN, MARGIN:-MARGIN]
    is_solid = abs(seen - CYLINDER)[..., None] < RADIUS
    write_pixels(folder / "mask.png", 255 * is_solid.astype(np.uint8))
    centres = (seen[::8, ::8] + 3.5 + 3.5j).ravel()  # where `predict` puts its vectors
    random = np.random.RandomState(0)
    for index in range(PAIRS):
        motion = wake(seeded, index / PAIRS)
        pair = photograph(np.stack([motion.real, motion.imag]), RECORDING, random)
        write_pixels(folder / f"run1/{index + 1:03}_a.tif", pair.first * ~is_solid)
        write_pixels(folder / f"run1/{index + 1:03}_b.tif", pair.second * ~is_solid)
        velocity = wake(centres, index / PAIRS) / SECONDS
        table = METRES * np.stack([centres.real, HEIGHT - centres.imag, velocity.real, -velocity.imag], 1)
        np.savetxt(
            folder / f"truth/{index + 1:03}_a.txt", table, "%.6e", header="x y u v, in m and m/s, y up"
        )
