"""Random changes to a pair that keep its flow true."""

from dataclasses import dataclass
from typing import Any

import cv2
import numpy as np

from taskzoo.datamodules.flow.batch import Floats, Pair
from taskzoo.io.images import LUMA

Size = tuple[int, int]
Random = np.random.RandomState  # NumPy never changes its numbers, so runs resume alike after an upgrade

ZOOM = (-0.2, 0.6)  # exponents of two
STRETCH = (-0.2, 0.2)  # the same for each axis by itself
JITTER = 0.4  # the largest relative change of brightness, contrast and saturation
HUE_TURN = 0.5  # radians
ERASED_SIDES = (50, 100)  # pixels


@dataclass(frozen=True)
class Augmentation:
    """The fields are the arguments of `FlowData`."""

    is_on: bool
    zoom: tuple[float, float]
    eraser: float
    flips: bool | str

    def apply(self, pair: Pair, size: Size, random: Random, is_photo: bool, keeps_look: bool = False) -> Pair:
        """Return a training crop. With `keeps_look` it is the same crop, but neither recoloured nor erased."""
        if self.is_on and is_photo:
            zoomed = random_zoom(pair, size, random, self.zoom)
            recoloured = jitter_colours(zoomed, random)  # in either case, so that the next draws are the same
            pair = zoomed if keeps_look else recoloured
        else:
            pair = random_crop(pair, size, random)
        # Mirrored weather does not occur: its jets blow the other way, and its storms turn the other way.
        if self.is_on and (is_photo if self.flips == "auto" else self.flips):
            # RAFT's recipe seldom turns a scene upside down. WindFlow's treats both axes alike.
            pair = flip(pair, random.rand() < 0.5, random.rand() < (0.1 if is_photo else 0.5))
        if self.is_on and not keeps_look and random.rand() < self.eraser:
            pair = erase(pair, random)
        return pad_to(pair, size)


def random_crop(pair: Pair, size: Size, random: Random) -> Pair:
    """Cut out `size`, or as much of it as there is."""
    top, left = (
        random.randint(max(0, have - want) + 1) for have, want in zip(pair.flow.shape, size, strict=False)
    )
    return Pair(*(array[top : top + size[0], left : left + size[1]] for array in pair))


def pad_to(pair: Pair, size: Size) -> Pair:
    """Extend a small pair to `size` with its edge pixels, whose flow is unknown."""
    if pair.flow.shape[:2] == size:
        return pair
    margins = ((0, size[0] - pair.flow.shape[0]), (0, size[1] - pair.flow.shape[1]), (0, 0))
    first, second = (np.pad(image, margins, mode="edge") for image in pair[:2])
    return Pair(first, second, np.pad(pair.flow, margins, constant_values=np.nan))


def flip(pair: Pair, horizontal: bool, vertical: bool) -> Pair:
    """Mirror the pair, which reverses its motion along that axis."""
    x = -1 if horizontal else 1
    y = -1 if vertical else 1
    first, second, flow = (array[::y, ::x] for array in pair)
    return Pair(first, second, np.stack([x * flow[..., 0], y * flow[..., 1]]).transpose(1, 2, 0))


def resize(pair: Pair, size: Size) -> Pair:
    """Resample to `size`. Flow is interpolated from known pixels alone, so sparse truth stays true."""
    height, width = pair.flow.shape[:2]

    def resampled(array: Floats, method: int = cv2.INTER_LINEAR) -> Floats:
        return np.asarray(cv2.resize(array, size[::-1], interpolation=method), np.float32).reshape(*size, -1)

    known = np.isfinite(pair.flow[..., :1] + pair.flow[..., 1:])
    weights = known.astype(np.float32)
    share = resampled(weights)
    share[(resampled(weights, cv2.INTER_NEAREST_EXACT) == 0) | (share < 0.1)] = np.nan
    zoom = np.array([size[1] / width, size[0] / height], np.float32)
    flow = resampled(np.where(known, pair.flow, np.float32(0))) / share * zoom
    return Pair(resampled(pair.first), resampled(pair.second), np.asarray(flow, np.float32))


def random_zoom(pair: Pair, size: Size, random: Random, powers: tuple[float, float] = ZOOM) -> Pair:
    """Cut out a random window and resample it to `size`, or towards it if the pair is too small."""
    zooms = 2 ** (random.uniform(*powers) + random.uniform(*STRETCH, 2))
    rows, columns = (max(1, round(side / zoom)) for side, zoom in zip(size, zooms, strict=True))
    window = random_crop(pair, (rows, columns), random)
    most = 2 ** (powers[1] + STRETCH[1])
    height, width = (
        min(want, int(np.ceil((have + 1) * most)))
        for have, want in zip(window.flow.shape, size, strict=False)
    )
    return resize(window, (height, width))


def erase(pair: Pair, random: Random) -> Pair:
    """Paint one or two rectangles of the second frame in its mean colour, so that what moves there is hidden."""
    second = pair.second.copy()
    for _ in range(random.randint(1, 3)):
        top, left = (random.randint(side) for side in second.shape[:2])
        height, width = random.randint(*ERASED_SIDES, size=2)
        second[top : top + height, left : left + width] = pair.second.mean((0, 1))
    return pair._replace(second=second)


def jitter_colours(pair: Pair, random: Random) -> Pair:
    """Change brightness, contrast, saturation and hue. One time in five, the frames change differently."""
    same = random.rand() >= 0.2
    mean = float(pair.first.mean())
    changes = [
        (*random.uniform(1 - JITTER, 1 + JITTER, 3), random.uniform(-HUE_TURN, HUE_TURN)) for _ in range(2)
    ]
    first = _recolour(pair.first, mean, *changes[0])
    return Pair(first, _recolour(pair.second, mean, *changes[0 if same else 1]), pair.flow)


def _recolour(
    image: Floats, mean: float, brightness: float, contrast: float, saturation: float, hue: float
) -> Floats:
    mix: Any = np.eye(image.shape[2])
    if image.shape[2] == 3:
        turn_about_grey, _ = cv2.Rodrigues(np.full(3, hue / np.sqrt(3)))
        mix = (saturation * mix + (1 - saturation) * np.array(LUMA, np.float32)) @ turn_about_grey
    offset = np.full((len(mix), 1), (1 - contrast) * mean)
    changed = cv2.transform(image, brightness * np.hstack([contrast * mix, offset]))
    return np.asarray(changed, np.float32).reshape(image.shape).clip(0, 1)
