"""Lists and reads what `predict` enlarges: images, and videos."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch

from taskzoo.datamodules.sr.batch import UpscaleBatch
from taskzoo.io.files import name_inputs
from taskzoo.io.images import IMAGE_SUFFIXES, read_as_shown, to_tensor
from taskzoo.io.video import VIDEO_SUFFIXES

#: What `predict` may write for an input.
OUTPUTS = ("{}.png", "{}.tif", "{}.tiff", "{}.mp4")


def named_inputs(inputs: Sequence[Path]) -> list[tuple[str, Path]]:
    """Return each file with the stem of its output.

    Videos in folders count only where those hold no images, since a clip among photos could take hours.
    """
    inside = (file for folder in inputs if folder.is_dir() for file in folder.rglob("[!.]*"))
    has_images = any(file.suffix.lower() in IMAGE_SUFFIXES for file in inside)
    return name_inputs(inputs, (*IMAGE_SUFFIXES, *(() if has_images else VIDEO_SUFFIXES)), OUTPUTS)


def read_input(file: Path, name: str, seed: int, scale: int) -> UpscaleBatch:
    picture, appearance = read_as_shown(file)
    low = to_tensor(picture.pixels)
    dtype = picture.pixels.dtype
    alpha = torch.empty(0, *low.shape[1:]) if picture.alpha is None else to_tensor(picture.alpha[..., None])
    suffix = file.suffix.lower()
    if suffix not in (".tif", ".tiff"):
        suffix = ".tif" if dtype.kind == "f" else ".png"
    depth = torch.from_numpy(np.empty(0, dtype))
    return UpscaleBatch(name, seed, low, alpha, depth, suffix, appearance.scaled(scale, scale))
