"""The picture that each validation saves."""

from collections.abc import Mapping

from torch import Tensor

from taskzoo.core import bicubic
from taskzoo.core.pictures import panels, stacked

#: A preview shows a square of this many low-resolution pixels a side.
PREVIEW_SIDE = 96


def comparison(low: Tensor, others: Mapping[str, Tensor | None], scale: int) -> Tensor:
    """Return a row of panels for each of `low`: the input, its plain enlargement, and those of `others` that exist."""
    images = {"input": low.repeat_interleave(scale, 2).repeat_interleave(scale, 3)}
    if scale > 1:
        images["bicubic"] = bicubic.resize(low, scale)
    images |= {caption: image[: len(low)] for caption, image in others.items() if image is not None}
    squares = {caption: centre(image, PREVIEW_SIDE * scale) for caption, image in images.items()}
    return stacked(
        [panels(dict(zip(squares, row, strict=True))) for row in zip(*squares.values(), strict=True)]
    )


def centre(images: Tensor, side: int | None) -> Tensor:
    if side is None:
        return images
    top, left = (max(0, (length - side) // 2) for length in images.shape[-2:])
    return images[..., top : top + side, left : left + side]
