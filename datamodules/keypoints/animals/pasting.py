"""Pastes a copy of one animal beside another, since few labelled frames show animals that touch."""

import math

import cv2
import numpy as np

from taskzoo.datamodules.keypoints.geometry import transform, translation
from taskzoo.datamodules.keypoints.labels import Array
from taskzoo.io.images import Pixels

#: How far an animal's outline is taken to lie beyond its points, as a share of its size; and beyond one or two.
MARGIN, MARGIN_OF_FEW = 0.1, 0.35
#: The copy's side, as a share of the size.
PATCH = 1.3


def paste(canvas: Pixels, source: Pixels, pose: Array, move: Array, size: float) -> None:
    """Copy the animal of `source` that has the K x 2 `pose` onto `canvas`, as the 3 x 3 matrix `move` takes it.

    Labels have no outlines. So around the points, a pixel is taken if it stands out from the copy's background
    more than the canvas does. That keeps legs and leaves no halo, for dark animals as for bright ones.
    """
    points = transform(move, pose[~np.isnan(pose[:, 0])])
    middle = (points.min(0) + points.max(0)) / 2
    left, top = np.maximum(middle - PATCH * size / 2, 0).astype(int).tolist()
    right, bottom = np.maximum(middle + PATCH * size / 2, 0).astype(int).tolist()
    under = canvas[top:bottom, left:right]
    if not under.size:
        return
    inside = _around(points - (left + 0.5, top + 0.5), under.shape[:2], size)
    if inside.all():
        return
    of_centres = (translation(-left - 0.5, -top - 0.5) @ move @ translation(0.5, 0.5))[:2]
    copy = cv2.warpAffine(source, of_centres, under.shape[1::-1], borderMode=cv2.BORDER_REPLICATE)
    copy = copy.reshape(under.shape).astype(np.float32)
    background = np.median(copy[~inside][::7], 0).astype(np.float32)
    stands_out = np.abs(copy - background).sum(2) > np.abs(under - background).sum(2)
    share = cv2.GaussianBlur(inside.astype(np.float32), (0, 0), 1.5) * stands_out
    under[:] = under + share[..., None] * (copy - under)


def _around(points: Array, shape: tuple[int, ...], size: float) -> Pixels:
    hull = cv2.convexHull(points.round().astype(np.int32))
    mask = np.zeros(shape, np.uint8)
    cv2.fillConvexPoly(mask, hull, 1)
    margin = size * (MARGIN if len(points) > 2 else MARGIN_OF_FEW)
    cv2.polylines(mask, [hull.repeat(2, 0)], True, 1, math.ceil(2 * margin))
    return mask.astype(bool)


def turn_and_move(start: Array, end: Array, angle: float) -> Array:
    """Return the matrix that turns by `angle`, in radians, about `start`, and takes that to `end`."""
    cos, sin = math.cos(angle), math.sin(angle)
    return np.asarray(translation(*end) @ [[cos, -sin, 0], [sin, cos, 0], [0, 0, 1]] @ translation(*-start))
