"""The picture that each validation saves."""

from torch import Tensor

from taskzoo.core import bicubic
from taskzoo.core.checkpoint import STARTING_MODEL
from taskzoo.core.pictures import panels, stacked

#: A preview shows a square of this many low-resolution pixels a side.
PREVIEW_SIDE = 96


def comparison(
    low: Tensor, prediction: Tensor, high: Tensor, scale: int, start: Tensor | None = None
) -> Tensor:
    """Return a row of panels for each sample. `start` is the starting model's prediction."""
    images = {
        "input": low.repeat_interleave(scale, 2).repeat_interleave(scale, 3),
        "bicubic": bicubic.resize(low, scale),
        **({} if start is None else {STARTING_MODEL: start}),
        "ours": prediction,
        "truth": high,
    }
    squares = {caption: centre(image, PREVIEW_SIDE * scale) for caption, image in images.items()}
    return stacked(
        [panels(dict(zip(squares, row, strict=True))) for row in zip(*squares.values(), strict=True)]
    )


def centre(images: Tensor, side: int | None) -> Tensor:
    if side is None:
        return images
    top, left = (max(0, (length - side) // 2) for length in images.shape[-2:])
    return images[..., top : top + side, left : left + side]
