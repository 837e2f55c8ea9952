"""Lists and reads what `predict` enlarges: images, stacks and videos."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from taskzoo.core.outputs import PredictOptions
from taskzoo.datamodules.sr.batch import UpscaleBatch
from taskzoo.errors import DataError
from taskzoo.io.files import name_inputs
from taskzoo.io.images import IMAGE_SUFFIXES, ImageInfo, Levels, Normalise, Pixels, read_as_shown
from taskzoo.io.images.stacks import Stack
from taskzoo.io.video import VIDEO_SUFFIXES, read_frame

#: What `predict` may write for an input.
OUTPUTS = ("{}.png", "{}.tif", "{}.tiff", "{}.mp4")
LONGEST_SIDES = {"jpg": 65_500, "webp": 16_383}


def named_inputs(inputs: Sequence[Path]) -> list[tuple[str, Path]]:
    """Return each file with the stem of its output.

    Videos in folders count only where those hold no images, since a clip among photos could take hours.
    """
    inside = (file for folder in inputs if folder.is_dir() for file in folder.rglob("[!.]*"))
    has_images = any(file.suffix.lower() in IMAGE_SUFFIXES for file in inside)
    return name_inputs(inputs, (*IMAGE_SUFFIXES, *(() if has_images else VIDEO_SUFFIXES)), OUTPUTS)


def check_format(file: Path, image: ImageInfo, scale: int, output_format: str) -> None:
    """Refuse an image whose enlargement the format could not hold."""
    if output_format in ("auto", "tiff"):
        return
    if image.dtype.itemsize > (2 if output_format == "png" else 1):
        lost = f"its {image.dtype} pixels"
    elif image.has_alpha and output_format == "jpg":
        lost = "its transparency"
    elif (side := scale * max(image.height, image.width)) > LONGEST_SIDES.get(output_format, side):
        lost = f"a side of {side:,} px"
    else:
        return
    raise DataError(f"{file}: output_format={output_format} cannot hold {lost}. Leave the key out.")


def check_stack_options(stack: Stack, options: PredictOptions) -> None:
    if options.output_format not in ("auto", "tiff"):
        raise DataError(
            f"{stack.file}: output_format={options.output_format} cannot hold a stack. Leave the key out."
        )
    if options.frames or options.frame_step > 1:
        raise DataError(f"{stack.file} is a stack, which is written whole. Leave frames and frame_step out.")


def read_still(
    file: Path, name: str, seed: int, scale: int, normalise: Normalise, neighbours: int
) -> UpscaleBatch:
    (pixels, alpha, _), appearance = read_as_shown(file, normalise)
    low = _channels_first(pixels, neighbours)
    opacity = None if alpha is None else _channels_first(alpha[..., None])
    return UpscaleBatch(
        name, seed, low, opacity, file, appearance.scaled(scale, scale), _as_tensor(appearance.levels)
    )


def read_plane(
    stack: Stack, name: str, seed: int, number: int, normalise: Normalise, neighbours: int
) -> UpscaleBatch:
    levels = stack.levels(number, normalise)
    planes = map(stack.read if levels else stack.read_in_range, stack.with_neighbours(number, neighbours))
    return UpscaleBatch(
        name,
        seed,
        _channels_first(np.concatenate(list(planes), 2)),
        None,
        stack.file,
        None,
        _as_tensor(levels),
    )


def read_video_frame(file: Path, name: str, seed: int, number: int, neighbours: int) -> UpscaleBatch:
    return UpscaleBatch(name, seed, _channels_first(read_frame(file, number), neighbours), None, file)


def _channels_first(pixels: Pixels, neighbours: int = 0) -> Tensor:
    """Return C x H x W. An image that is no part of a stack stands in for its `neighbours`."""
    pixels = np.tile(pixels, 1 + 2 * neighbours) if neighbours else pixels
    return torch.from_numpy(np.array(pixels.transpose(2, 0, 1), order="C"))


def _as_tensor(levels: Levels | None) -> Tensor | None:
    return None if levels is None else torch.tensor([levels.black, levels.span], dtype=torch.float32)
