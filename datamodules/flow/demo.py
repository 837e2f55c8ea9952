"""The demo's pairs: layers of the bundled photos, each moved by its own affine map, so the flow is exact."""

from functools import cache
from pathlib import Path
from typing import Any

import cv2
import numpy as np

from taskzoo.datamodules.demo.photos import HELD_OUT, TRAIN, photo_files
from taskzoo.datamodules.flow.augment import Random, Size
from taskzoo.datamodules.flow.batch import Floats, FlowItem, Pair
from taskzoo.io.images import read_tensor

PAIRS = {"train": (TRAIN, 256), "val": (HELD_OUT, 24)}
#: Each layer shifts by a number of pixels between these, drawn evenly on a log scale.
SHIFT = (0.4, 6.0)
#: The spread of the linear part of a layer's motion: zoom, rotation and shear.
DEFORMATION = 0.01


def demo_items() -> dict[str, list[FlowItem]]:
    """An item's files are its background and the photo that its shapes are cut from."""
    found = {}
    for split, (names, count) in PAIRS.items():
        photos = photo_files(names)
        layers = [(photos[i % len(photos)], photos[i // len(photos) % len(photos)]) for i in range(count)]
        found[split] = [
            FlowItem(f"{files[0].stem}_{index:03}", files[0].name, files, "demo")
            for index, files in enumerate(layers)
        ]
    return found


def make_pair(item: FlowItem, size: Size, channels: int, random: Random) -> Pair:
    """Move a background, and up to two ellipses over it."""
    background, foreground = (_photo(file, channels) for file in item.files)
    first, second, flow = _layer(background, size, random)[0]
    for _ in range(random.randint(3)):
        layer, masks = _layer(foreground, size, random, cut_out=True)
        first += masks[0] * (layer.first - first)
        second += masks[1] * (layer.second - second)
        flow = np.where(masks[0] > 0.5, layer.flow, flow)
    return Pair(first, second, flow)


@cache
def _photo(file: Path, channels: int) -> Floats:
    # Without a slight blur, resampling would add aliasing that does not move with the layer.
    pixels = read_tensor(file, channels).permute(1, 2, 0).contiguous().numpy()
    return np.asarray(cv2.GaussianBlur(pixels, (0, 0), 0.6), np.float32)


def _layer(photo: Floats, size: Size, random: Random, cut_out: bool = False) -> tuple[Pair, list[Floats]]:
    """Return a moving view of `photo` and, if `cut_out`, an ellipse's opacity in both frames."""
    extent = np.array(size[::-1], float)
    centre = extent * (random.uniform(0, 1, 2) if cut_out else 0.5)
    shift = _rotation(random)[0] * np.exp(random.uniform(*np.log(SHIFT)))
    deformation = random.normal(0, DEFORMATION, (2, 2))
    change = _affine(deformation, centre, shift)  # from a pixel of the first frame to its flow
    back = np.linalg.inv(np.eye(3) + np.vstack([change, np.zeros(3)]))
    spot = np.array(photo.shape[1::-1]) * random.uniform(0.15, 0.85, 2)
    view = _affine(_rotation(random) * random.uniform(0.9, 2.0), centre, spot)
    first = _warped(photo, view, size)
    second = _warped(photo, view @ back, size)
    masks = []
    if cut_out:
        radii = extent.min() * random.uniform(0.15, 0.35, 2)
        circle = _affine(_rotation(random) / radii[:, None], centre, np.zeros(2))
        for matrix in (circle, circle @ back):
            x, y = np.split(_at_pixels(matrix, size), 2, 2)
            masks.append(((1 - np.hypot(x, y)) * float(radii.min()) + 0.5).clip(0, 1))
    return Pair(first, second, _at_pixels(change, size)), masks


def _warped(photo: Floats, to_photo: Any, size: Size) -> Floats:
    flags = cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP
    pixels = cv2.warpAffine(photo, to_photo, size[::-1], flags=flags, borderMode=cv2.BORDER_REFLECT)
    return np.asarray(pixels, np.float32).reshape(*size, -1)


def _rotation(random: Random) -> Any:
    angle = random.uniform(0, 2 * np.pi)
    return np.array([[np.cos(angle), np.sin(angle)], [-np.sin(angle), np.cos(angle)]])


def _affine(linear: Any, origin: Any, target: Any) -> Any:
    """Return the 2 x 3 map with this linear part that takes `origin` to `target`."""
    return np.column_stack([linear, target - linear @ origin])


def _at_pixels(matrix: Any, size: Size) -> Floats:
    return np.asarray(cv2.transform(_pixels(size), matrix), np.float32)


@cache
def _pixels(size: Size) -> Floats:
    return np.dstack(np.meshgrid(np.arange(size[1]), np.arange(size[0]))).astype(np.float32)
