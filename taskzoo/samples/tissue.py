"""Four simulated time-lapse stacks of 16-bit counts in noisy/, and the same without noise in clean/.

They drift over a real micrograph of colonic glands, which scikit-image installs and credits as `immunohistochemistry`.
"""

from pathlib import Path

import numpy as np
import tifffile
from scipy import ndimage

from taskzoo.datamodules.demo.photos import photo_files
from taskzoo.io.images import read_pixels

#: Each field's top left corner, in the micrograph's pixels.
FIELDS = {"a": (30, 30), "b": (70, 270), "c": (280, 10), "d": (280, 245)}
FRAMES, SIDE = 5, 192
DRIFT = 0.2  # pixels a frame
PHOTONS = 30  # in the brightest pixels
OFFSET, GAIN, READ_NOISE = 100, 20, 10  # in counts


def write(folder: Path) -> None:
    (photo,) = photo_files(("ihc.png",))
    # The stain absorbs blue. Its optical density, with more contrast, looks like a fluorescent label.
    label = np.log(read_pixels(photo, 3)[..., 2].clip(5) / 255) ** 2
    photons = PHOTONS * label / np.percentile(label, 99.8)
    random = np.random.default_rng(0)
    for well, field in FIELDS.items():
        corners = field + random.normal(0, DRIFT, (FRAMES, 2)).cumsum(0)
        frames = np.array(
            [ndimage.affine_transform(photons, np.eye(2), each, (SIDE, SIDE)) for each in corners]
        ).clip(0)
        noisy = random.normal(GAIN * random.poisson(frames), READ_NOISE)
        for name, counts in (("clean", GAIN * frames), ("noisy", noisy)):
            (folder / name).mkdir(exist_ok=True)
            stack = (OFFSET + counts).round().astype(np.uint16)
            tifffile.imwrite(folder / name / f"well_{well}.tif", stack, imagej=True, metadata={"axes": "TYX"})
