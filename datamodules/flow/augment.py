"""Draws the random changes to a pair that keep its flow true. `packed.py` makes them, on the device."""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import cv2
import numpy as np

from taskzoo.datamodules.flow.batch import Floats
from taskzoo.io.images import LUMA

Size = tuple[int, int]
Random = np.random.RandomState  # NumPy never changes its numbers, so runs resume alike after an upgrade

ZOOM = (-0.2, 0.6)  # exponents of two
STRETCH = (-0.2, 0.2)  # the same for each axis by itself
JITTER = 0.4  # the largest relative change of brightness, contrast and saturation
HUE_TURN = 0.5  # radians
ERASED_SIDES = (50, 100)  # pixels
MOST_ERASED = 2  # rectangles


class Span(NamedTuple):
    """One axis of a crop: `length` pixels from `start` on are resampled to `shown`, and the rest is padding."""

    start: int
    length: int
    shown: int
    flipped: bool = False


class Crop(NamedTuple):
    """All that was drawn for one sample."""

    rows: Span
    columns: Span
    #: 2 x C x (C + 1): each frame's colour matrix, with the factor of the first frame's mean as its last column.
    colours: Floats | None
    #: The rows and columns of the rectangles that are painted over in the second frame. None without an eraser.
    erased: list[tuple[slice, slice]] | None
    #: The most rows and columns that any draw reads.
    reach: Size


@dataclass(frozen=True)
class Augmentation:
    """The fields are the arguments of `FlowData`."""

    is_on: bool
    zoom: tuple[float, float]
    eraser: float
    flips: bool | str

    def draw(self, shape: tuple[int, ...], size: Size, random: Random, is_photo: bool) -> Crop:
        """Draw a training crop of `size` from frames of H x W x C."""
        colours = None
        reach = size
        if self.is_on and is_photo:
            rows, columns = _zoomed_spans(shape, size, random, self.zoom)
            colours = _jitter(shape[2], random)
            least = 2 ** (self.zoom[0] + STRETCH[0])
            reach = (math.ceil(size[0] / least), math.ceil(size[1] / least))
        else:
            rows, columns = _spans(shape, size, random)
        # Mirrored weather does not occur: its jets blow the other way, and its storms turn the other way.
        if self.is_on and (is_photo if self.flips == "auto" else self.flips):
            columns = columns._replace(flipped=random.rand() < 0.5)
            # RAFT's recipe seldom turns a scene upside down. WindFlow's treats both axes alike.
            rows = rows._replace(flipped=random.rand() < (0.1 if is_photo else 0.5))
        erased = None
        if self.is_on and self.eraser:
            erased = _rectangles((rows.shown, columns.shown), random) if random.rand() < self.eraser else []
        return Crop(rows, columns, colours, erased, reach)


def _spans(shape: tuple[int, ...], size: Any, random: Random) -> list[Span]:
    """Cut out `size`, or as much of it as there is."""
    return [
        Span(random.randint(max(0, have - want) + 1), min(have, want), min(have, want))
        for have, want in zip(shape, size, strict=False)
    ]


def _zoomed_spans(
    shape: tuple[int, ...], size: Size, random: Random, powers: tuple[float, float]
) -> list[Span]:
    """Cut out a random window and resample it to `size`, or towards it if the pair is too small."""
    zooms = 2 ** (random.uniform(*powers) + random.uniform(*STRETCH, 2))
    window = [max(1, round(side / zoom)) for side, zoom in zip(size, zooms, strict=True)]
    most = 2 ** (powers[1] + STRETCH[1])
    return [
        span._replace(shown=min(want, math.ceil((span.length + 1) * most)))
        for span, want in zip(_spans(shape, window, random), size, strict=True)
    ]


def _rectangles(size: Size, random: Random) -> list[tuple[slice, slice]]:
    """Draw the rectangles to paint over, which teach a network to guess the flow of hidden pixels."""
    found = []
    for _ in range(random.randint(1, MOST_ERASED + 1)):
        top, left = (random.randint(side) for side in size)
        height, width = random.randint(*ERASED_SIDES, size=2)
        found.append((slice(top, top + height), slice(left, left + width)))
    return found


def _jitter(channels: int, random: Random) -> Floats:
    """Change brightness, contrast, saturation and hue. One time in five, the frames change differently."""
    same = random.rand() >= 0.2
    changes = [
        (*random.uniform(1 - JITTER, 1 + JITTER, 3), random.uniform(-HUE_TURN, HUE_TURN)) for _ in range(2)
    ]
    return np.array([_colour_map(channels, *each) for each in (changes[0], changes[not same])], np.float32)


def _colour_map(channels: int, brightness: float, contrast: float, saturation: float, hue: float) -> Any:
    mix: Any = np.eye(channels)
    if channels == 3:
        turn_about_grey, _ = cv2.Rodrigues(np.full(3, hue / np.sqrt(3)))
        mix = (saturation * mix + (1 - saturation) * np.array(LUMA, np.float32)) @ turn_about_grey
    return brightness * np.hstack([contrast * mix, np.full((channels, 1), 1 - contrast)])
