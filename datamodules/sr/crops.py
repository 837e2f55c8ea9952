"""Cuts aligned squares out of images that show one scene at different zooms."""

from collections.abc import Sequence

import numpy as np
from numpy.random import Generator

from taskzoo.io.images import Pixels


def mirror_up_to(pixels: Pixels, side: int) -> Pixels:
    """Extend small pixels to `side` by mirroring them.

    The edge is repeated, since plain reflection would shift a low-resolution crop against its partner.
    """
    missing = [(0, max(0, side - length)) for length in pixels.shape[:2]]
    return np.pad(pixels, [*missing, (0, 0)], "symmetric") if min(pixels.shape[:2]) < side else pixels


def draw_corner(pixels: Pixels, side: int, random: Generator) -> tuple[int, int]:
    top, left = (int(random.integers(max(1, length - side + 1))) for length in pixels.shape[:2])
    return top, left


def cut(images: Sequence[Pixels], corner: tuple[int, int], side: int) -> list[Pixels]:
    """Return the same square of each image. `corner` and `side` are in pixels of the first, the smallest."""
    top, left = corner
    crops = []
    for pixels in images:
        zoom = len(pixels) // len(images[0])
        crop = pixels[top * zoom : (top + side) * zoom, left * zoom : (left + side) * zoom]
        crops.append(mirror_up_to(crop, side * zoom))
    return crops


def turned(images: Sequence[Pixels], random: Generator) -> list[Pixels]:
    """Flip the images and turn them by right angles, all alike."""
    turns, flip = divmod(int(random.integers(8)), 2)
    return [np.rot90(pixels[:, ::-1] if flip else pixels, turns) for pixels in images]


def recoloured(images: Sequence[Pixels], random: Generator) -> list[Pixels]:
    """Put the images' channels in a random order, all alike."""
    order = random.permutation(images[0].shape[2])
    return [pixels[..., order] for pixels in images]
