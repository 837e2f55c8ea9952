"""Lays images out as captioned sheets. Images are C x H x W in 0..1, with 1 or 3 channels."""

import functools
import textwrap
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
import torch
from PIL import Image, ImageDraw, ImageFont
from torch import Tensor
from torch.nn import functional

GAP = 4
CAPTION_HEIGHT = 16
CAPTION_SIZE = 10
LETTER_WIDTH = 6


@functools.cache
def font(size: float) -> ImageFont.FreeTypeFont:
    """Return matplotlib's DejaVu Sans, which has the accents, Greek and Cyrillic that Pillow's own font lacks."""
    import matplotlib  # here, as it is slow to import

    return ImageFont.truetype(Path(matplotlib.get_data_path(), "fonts", "ttf", "DejaVuSans.ttf"), size)


def as_rgb(image: Tensor) -> Tensor:
    """Return `image` on the CPU as three channels within 0..1."""
    return image.detach().float().cpu().nan_to_num().clamp(0, 1).expand(3, -1, -1)


def fit(image: Tensor, least: int = 128, most: int = 512) -> Tensor:
    """Enlarge a small image by whole pixels, or reduce a large one, until its longer side suits a sheet."""
    image = as_rgb(image)
    side = max(image.shape[-2:])
    if side > most:
        size = [max(1, length * most // side) for length in image.shape[-2:]]
        return functional.interpolate(image[None], size, mode="bilinear", antialias=True)[0]
    zoom = max(1, least // side)
    return image.repeat_interleave(zoom, 1).repeat_interleave(zoom, 2)


def beside(images: Sequence[Tensor]) -> Tensor:
    """Join images left to right on white."""
    height = max(image.shape[1] for image in images)
    padded = [functional.pad(as_rgb(each), (0, GAP, 0, height - each.shape[1]), value=1) for each in images]
    return torch.cat(padded, 2)[:, :, :-GAP]


def stacked(images: Sequence[Tensor]) -> Tensor:
    """Join images top to bottom on white."""
    return beside([image.mT for image in images]).mT


def grid(images: Sequence[Tensor], columns: int) -> Tensor:
    """Join images in rows of `columns`."""
    return stacked([beside(images[start : start + columns]) for start in range(0, len(images), columns)])


def captioned(image: Tensor, caption: str) -> Tensor:
    """Put a line of text above an image."""
    strip = Image.new("L", (image.shape[2], CAPTION_HEIGHT), 255)
    text = caption.encode(errors="replace").decode()  # a file's name need not be valid Unicode
    ImageDraw.Draw(strip).text((1, 2), text, fill=0, font=font(CAPTION_SIZE))
    return torch.cat([as_rgb(torch.from_numpy(np.array(strip))[None] / 255), as_rgb(image)], 1)


def under_text(image: Tensor, text: str, least_width: int = 192) -> Tensor:
    """Put up to three lines of text above an image, which is widened with white if it is narrow."""
    image = functional.pad(as_rgb(image), (0, max(0, least_width - image.shape[2])), value=1)
    for line in reversed(
        textwrap.wrap(text, image.shape[2] // LETTER_WIDTH, max_lines=3, placeholder="...") or [""]
    ):
        image = captioned(image, line)
    return image


def panels(images: Mapping[str, Tensor]) -> Tensor:
    """Return one row of images, each fitted to the sheet and captioned with its key."""
    return beside([captioned(fit(image), caption) for caption, image in images.items()])
