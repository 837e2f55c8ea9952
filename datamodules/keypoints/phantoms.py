"""Drawn phantoms that resemble a long-axis echocardiogram, with exact labels and pixel spacings."""

import json
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from taskzoo.core.seeds import derive_seed
from taskzoo.datamodules.keypoints.labels import Array, KeypointItem, Labels, Schema, Stroke
from taskzoo.datamodules.keypoints.spacing import COLUMNS
from taskzoo.io.dicom import MM_PER_CM, Spacing
from taskzoo.io.text import write_csv

CURVE = "curve-lv-post-endo"
POINTS = ("lv-ivs-top", "lv-ivs-bottom", "lv-pw-top", "lv-pw-bottom", "lv-post-endo-apex", "mv-post-hinge")
PHANTOM_SCHEMA = Schema([*POINTS, CURVE], {CURVE})
HINGE_ANGLE = 0.85  # along the cavity's ellipse, from its long axis
APEX_ANGLE = 2.45


class Heart(NamedTuple):
    """In pixels. Its own axes run along the ventricle towards the valve, and across it downwards."""

    size: tuple[int, int]
    centre: Array
    axes: Array  # rows: its own two axes in image coordinates
    radii: Array  # of the cavity
    septum: float
    wall: float
    spacing: float  # mm per pixel


@dataclass(frozen=True, slots=True)
class PhantomItem(KeypointItem):
    number: int = 0
    side: int = 0

    def pixels(self) -> NDArray[np.uint8]:
        return _draw(self.number, self.side)


def phantom_items(count: int, side: int) -> Iterator[PhantomItem]:
    """Yield phantoms that are `side` pixels wide and a little less high."""
    for number in range(count):
        heart = _heart(number, side)
        name = f"phantom-{number:04d}"
        spacing = (heart.spacing, heart.spacing)
        yield PhantomItem(name, name, (), _labels(heart), spacing=spacing, number=number, side=side)


def write_phantoms(folder: Path, items: Sequence[PhantomItem]) -> None:
    """Save phantoms as a data folder: images, labels and pixel spacings."""
    frames = {}
    for item in items:
        file = folder / f"{item.name}.png"
        file.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(item.pixels()[..., 0]).save(file)
        labels = {
            name: {"type": "curve" if len(stroke.points) > 1 else "point"}
            | {axis: " ".join(f"{value:.3f}" for value in stroke.points[:, n]) for n, axis in enumerate("xy")}
            for name, (stroke,) in item.labels.items()
        }
        frames[f"{item.name}.png"] = {"labels": labels}
    (folder / "labels.json").write_text(json.dumps(frames, indent=1), encoding="utf-8")
    write_spacings(folder, {item.name: item.spacing for item in items if item.spacing})


def write_spacings(folder: Path, spacings: Mapping[str, Spacing]) -> None:
    """Save each file's mm per pixel in Unity's table, which counts in cm."""
    rows = ([name, *(round(mm / MM_PER_CM, 6) for mm in spacing)] for name, spacing in spacings.items())
    write_csv(folder / "01_database_physical.csv", COLUMNS, rows)


def _heart(number: int, side: int) -> Heart:
    rng = np.random.default_rng(derive_seed("phantom", number))
    height = round(side * rng.uniform(0.88, 1))
    tilt = rng.uniform(-0.45, 0.45)
    centre = np.array([side * rng.uniform(0.38, 0.62), height * rng.uniform(0.46, 0.66)])
    axes = np.array([[np.cos(tilt), np.sin(tilt)], [-np.sin(tilt), np.cos(tilt)]])
    radii = side * rng.uniform([0.22, 0.11], [0.31, 0.19])
    septum, wall = side * rng.uniform(0.045, 0.085, 2)
    return Heart((height, side), centre, axes, radii, septum, wall, round(rng.uniform(140, 170) / side, 3))


def _on_cavity(heart: Heart, angles: Array) -> Array:
    return np.asarray(np.stack([np.cos(angles), np.sin(angles)], 1) * heart.radii)


def _labels(heart: Heart) -> Labels:
    radius = heart.radii[1]
    across = np.array([[0, y] for y in (-radius - heart.septum, -radius, radius, radius + heart.wall)])
    curve = _on_cavity(heart, np.linspace(APEX_ANGLE, HINGE_ANGLE, 7))
    shapes = [*across[:, None], curve[:1], curve[-1:], curve]
    return {
        name: (Stroke(shape @ heart.axes + heart.centre),)
        for name, shape in zip(PHANTOM_SCHEMA.names, shapes, strict=True)
    }


def inside(signed_distance: Array) -> Array:
    """1 where the distance is negative, with an edge about a pixel wide."""
    return np.clip(0.5 - signed_distance / 1.5, 0, 1)


class Stencil(NamedTuple):
    """Makes masks of shapes in a heart's own axes."""

    own: Array  # H x W x 2: where each pixel lies in those

    @classmethod
    def of(cls, size: tuple[int, int], origin: Array, axes: Array) -> "Stencil":
        rows, columns = np.indices(size) + 0.5
        return cls((np.stack([columns, rows], 2) - origin) @ axes.T)

    def ellipse(self, x: float, y: float, a: float, b: float) -> Array:
        return inside((np.hypot((self.own[..., 0] - x) / a, (self.own[..., 1] - y) / b) - 1) * min(a, b))

    def line(self, start: Array, end: Array) -> Array:
        along = np.clip((self.own - start) @ (end - start) / np.sum((end - start) ** 2), 0, 1)
        distance = np.linalg.norm(self.own - start - along[..., None] * (end - start), axis=2)
        return inside(distance - self.own.shape[1] / 110)


def scan(ground: float, layers: Sequence[tuple[Array, float]], rng: np.random.Generator) -> NDArray[np.uint8]:
    """Paint each mask with its level, and return the H x W x 1 picture that a sector probe gives of that."""
    height, side = layers[0][0].shape
    echo = np.full((height, side), ground)
    for mask, level in layers:
        echo += mask * (level - echo)
    # Speckle is the magnitude of a random complex field, blurred more across the beam than along it.
    field = rng.normal(size=(2, height, side))
    field = (field + np.roll(field, 1, 2) + 0.5 * np.roll(field, 1, 1)) / 1.5
    speckle = 0.45 + 0.44 * np.hypot(*field)
    rows, columns = np.indices(echo.shape) + 0.5
    down = rows + 0.12 * side
    across = np.abs(columns - side / 2)
    sector = inside(np.hypot(down, across) - 0.12 * side - height) * inside(0.6 * across - 0.7 * down)
    image = echo * speckle * sector * (1.1 - 0.3 * rows / side)
    return np.asarray((255 * image.clip(0, 1)).round()[..., None], np.uint8)


@lru_cache(maxsize=2048)
def _draw(number: int, side: int) -> NDArray[np.uint8]:
    heart = _heart(number, side)
    rng = np.random.default_rng(derive_seed("speckle", number))
    stencil = Stencil.of(heart.size, heart.centre, heart.axes)
    ellipse, line = stencil.ellipse, stencil.line
    long, short = heart.radii
    muscle = ellipse(
        0, (heart.wall - heart.septum) / 2, long + 0.06 * side, short + (heart.wall + heart.septum) / 2
    )
    hinge, apex = _on_cavity(heart, np.array([HINGE_ANGLE, APEX_ANGLE]))
    tips = np.array([0.15 * long, short * rng.uniform(0.1, 0.5)])
    layers = [
        (ellipse(0.1 * long, -short - heart.septum, 0.85 * long, side * rng.uniform(0.07, 0.13)), 0.07),
        (muscle, rng.uniform(0.55, 0.8)),
        (ellipse(1.25 * long, 0.35 * short, 0.5 * long, 0.6 * short), 0.08),
        (ellipse(0, 0, long, short), 0.06),
        (np.maximum(line(hinge, tips), line(hinge * [1.2, -0.4], tips * [1, -1])), 0.85),
        (line(apex, apex * [0.75, 0.6]), 0.7),
    ]
    return scan(rng.uniform(0.2, 0.32), layers, rng)
