"""Drawn clips of animals that cross, touch, leave and return, with exact labels and tracks."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from importlib.util import find_spec
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from taskzoo.core.seeds import derive_seed
from taskzoo.datamodules.keypoints.labels import Array, Labels, Schema, Stroke
from taskzoo.datamodules.keypoints.phantoms import PhantomItem
from taskzoo.io.video import write_video

#: Each keypoint in pixels, forwards from the body's middle and to its right.
SHAPE = {"nose": (17, 0), "left_ear": (9, -6), "right_ear": (9, 6), "body": (0, 0), "tail": (-19, 0)}
ARENA_SCHEMA = Schema(
    list(SHAPE), skeleton=[["nose", "left_ear"], ["nose", "right_ear"], ["nose", "body"], ["body", "tail"]]
)
#: The ellipses that are drawn, in order: the middle and the two radii in those axes, and how bright it is.
PARTS = (
    (-13, 0, 6, 1.5, 0.2),
    (-1, 0, 10, 6, 0.35),
    (11, 0, 6, 4, 0.2),
    (9, -6, 2.5, 2.5, 0.05),
    (9, 6, 2.5, 2.5, 0.05),
    (0, 0, 2, 2, 0.6),
)
SIDE = 160
ANIMAL_COUNT = 3
CLIP_FRAMES = 32
FEWEST_CLIPS = 4
SAVED_FRAMES = 250


@dataclass(frozen=True, slots=True)
class ArenaItem(PhantomItem):
    """A frame of the clip `number`."""

    def pixels(self) -> NDArray[np.uint8]:
        return draw_arena(self.number, self.frame or 0)


def arena_items(count: int) -> Iterator[ArenaItem]:
    """Yield so many frames, in clips."""
    length = min(CLIP_FRAMES, math.ceil(count / FEWEST_CLIPS))
    for index in range(count):
        yield arena_item(*divmod(index, length))


def arena_item(clip: int, frame: int) -> ArenaItem:
    """Return a frame with its labels. An animal is in it if its middle is."""
    video = f"arena-{clip:03d}"
    absent: Labels = dict.fromkeys(SHAPE, ())
    empty = ArenaItem(f"{video}/{frame:06d}", video, (), absent, video=video, frame=frame, number=clip)
    animals = []
    for number, (middle, axes) in enumerate(_placements(clip, frame)):
        points = np.array(list(SHAPE.values())) @ axes + middle
        seen = ((points >= 0) & (points <= SIDE)).all(1)
        labels: Labels = {name: (Stroke(points[row, None]),) for row, name in enumerate(SHAPE) if seen[row]}
        if "body" in labels:
            animals.append(replace(empty, labels=absent | labels, individual=str(number)))
    return replace(animals[0], animals=tuple(animals)) if animals else empty


def write_arena(file: Path, clip: int, frames: int = SAVED_FRAMES) -> None:
    """Save a clip as a video, if the extra for videos is there."""
    if find_spec("av"):
        write_video(file, (draw_arena(clip, frame).repeat(3, 2) for frame in range(frames)))


def _placements(clip: int, frame: int) -> Iterator[tuple[Array, Array]]:
    """Yield each animal's middle, and its two axes as rows. It walks round an ellipse, which may leave the frame."""
    rng = np.random.default_rng(derive_seed("arena", clip))
    for _ in range(ANIMAL_COUNT):
        centre = SIDE * rng.uniform(0.35, 0.65, 2)
        radii = SIDE * rng.uniform(0.2, 0.45, 2)
        step = rng.choice([-1, 1]) * rng.uniform(2, 4) / radii.mean()
        angle = rng.uniform(0, 2 * math.pi) + step * frame
        heading = step * radii * (-math.sin(angle), math.cos(angle))
        x, y = heading / np.linalg.norm(heading)
        axes = rng.uniform(0.9, 1.1) * np.array([[x, y], [-y, x]])
        yield centre + radii * (math.cos(angle), math.sin(angle)), axes


def draw_arena(clip: int, frame: int) -> NDArray[np.uint8]:
    """Return one frame, as H x W x 1."""
    image = np.full((SIDE, SIDE), np.random.default_rng(derive_seed("floor", clip)).uniform(0.7, 0.9))
    reach = 2 + 1.1 * np.abs(list(SHAPE.values())).max()
    for middle, axes in _placements(clip, frame):
        (left, top), (right, bottom) = (middle + np.array([[-reach], [reach]])).clip(0, SIDE).astype(int)
        rows, columns = np.mgrid[top:bottom, left:right] + 0.5
        own = (np.stack([columns, rows], 2) - middle) @ np.linalg.inv(axes)
        patch = image[top:bottom, left:right]
        for x, y, long, short, level in PARTS:
            outside = (np.linalg.norm((own - (x, y)) / (long, short), axis=2) - 1) * short
            patch += np.clip(0.5 - outside, 0, 1) * (level - patch)
    image += np.random.default_rng(derive_seed("grain", clip, frame)).normal(0, 0.015, image.shape)
    return np.asarray((255 * image.clip(0, 1)).round()[..., None], np.uint8)
