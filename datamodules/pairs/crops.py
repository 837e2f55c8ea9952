"""Cuts aligned squares out of images that show one scene at different zooms."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.random import Generator

from taskzoo.io.images import Pixels


def mirror_up_to(pixels: Pixels, size: int | tuple[int, int]) -> Pixels:
    """Extend small pixels to a side, or to a height and a width, by mirroring them.

    The edge is repeated, since plain reflection would shift a low-resolution crop against its partner.
    """
    height, width = size if isinstance(size, tuple) else (size, size)
    rows, columns = max(0, height - len(pixels)), max(0, width - pixels.shape[1])
    return np.pad(pixels, [(0, rows), (0, columns), (0, 0)], "symmetric") if rows or columns else pixels


def draw_corner(size: Sequence[int], side: int, random: Generator) -> tuple[int, int]:
    top, left = (int(random.integers(max(1, length - side + 1))) for length in size[:2])
    return top, left


@dataclass(frozen=True)
class Crop:
    """A training crop. `corner` and `side` are in pixels of the smallest image."""

    corner: tuple[int, int]
    side: int
    orientation: int  # twice the number of right angles, plus one for a flip
    colours: tuple[int, ...]  # the channel that each of the crop's is taken from

    def placed(self, pixels: Pixels, zoom: int) -> Pixels:
        """Return the square, flipped and turned, of an image that is `zoom` times as large as the smallest."""
        rows, columns = (slice(start * zoom, (start + self.side) * zoom) for start in self.corner)
        square = mirror_up_to(pixels[rows, columns], self.side * zoom)
        turns, flip = divmod(self.orientation, 2)
        return np.rot90(square[:, ::-1] if flip else square, turns)

    def planes(self, images: Sequence[Pixels]) -> list[Pixels]:
        """Return the crop of each H x W x C image as a new C x H x W array. The smallest comes first."""
        squares = (self.placed(pixels, len(pixels) // len(images[0])) for pixels in images)
        return [np.array([square[..., colour] for colour in self.colours]) for square in squares]
