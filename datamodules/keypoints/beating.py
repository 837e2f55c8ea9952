"""Drawn apical views of beating hearts, whose volumes and beats are known exactly.

The cavity is an ellipsoid that the plane of the valve cuts off. Its two views show its two widths.
"""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import tifffile
from numpy.typing import NDArray

from taskzoo.core.seeds import derive_seed
from taskzoo.datamodules.keypoints.labels import Array, Labels, Schema, Stroke, frame_name, polyline_lengths
from taskzoo.datamodules.keypoints.phantoms import PhantomItem, Stencil, inside, scan, write_spacings
from taskzoo.io.text import write_records

CURVE = "curve-lv-endo"
SCHEMA = Schema(
    ["mv-ant-hinge", "lv-apex-endo", "mv-post-hinge", "lv-ivs-bottom", "lv-pw-top", CURVE], {CURVE}
)
VIEWS = ("a4c", "a2c")
FRAME_RATES = (20, 25, 30, 50, 60)
#: How far the cavity has contracted at these shares of a beat: ejection, early filling, a pause, the atrium's kick.
CYCLE = ((0, 0), (0.38, 1), (0.62, 0.24), (0.8, 0.2), (1, 0))
#: A cine begins within these phases of a beat, and ends within those of its last whole one. So it may cut through
#: an ejection at either end, but never so near an end of it that one could doubt which beats are whole.
BEGINNING = (0.2, 0.9)
ENDING = (0.5, 1.2)


class Cavity(NamedTuple):
    """In pixels. Its axes run from the apex to the valve, and across."""

    length: float
    long: float  # the ellipsoid's radius along it
    radii: Array  # across it, in each view

    def outline(self, view: int, count: int) -> Array:
        """Return points from one hinge over the apex to the other."""
        angles = np.linspace(-1, 1, count) * math.acos(1 - self.length / self.long)
        return np.stack([self.long * (1 - np.cos(angles)), self.radii[view] * np.sin(angles)], 1)

    def volume(self, view: int, other: int) -> float:
        """In closed form, so that it checks the method of discs."""
        share = self.length / self.long
        return float(math.pi * self.radii[view] * self.radii[other] * self.long * (share**2 - share**3 / 3))


class Heart(NamedTuple):
    """All that stays the same from frame to frame."""

    number: int
    side: int
    apex: Array
    axes: Array  # rows: its own two axes in image coordinates
    relaxed: Cavity
    shortening: Array  # the shares of its length and width that it loses by end-systole
    spacing: float  # mm per pixel

    @classmethod
    def of(cls, number: int, side: int) -> "Heart":
        rng = np.random.default_rng(derive_seed("beating", number))
        tilt = rng.uniform(-0.2, 0.2)
        axes = np.array([[np.sin(tilt), np.cos(tilt)], [np.cos(tilt), -np.sin(tilt)]])
        apex = side * rng.uniform([0.46, 0.12], [0.54, 0.18])
        length = side * rng.uniform(0.5, 0.62)
        radii = length * rng.uniform(0.26, 0.33) * np.array([1, rng.uniform(0.85, 1.1)])
        relaxed = Cavity(length, length * rng.uniform(0.62, 0.8), radii)
        shortening = rng.uniform(0.25, 1) * rng.uniform([0.17, 0.33], [0.23, 0.42])
        return cls(number, side, apex, axes, relaxed, shortening, round(rng.uniform(135, 160) / side, 3))

    def cavity(self, contraction: float) -> Cavity:
        along, across = 1 - contraction * self.shortening
        return Cavity(along * self.relaxed.length, along * self.relaxed.long, across * self.relaxed.radii)

    def labels(self, view: int, phase: float) -> Labels:
        cavity = self.cavity(_contraction(phase))
        curve = cavity.outline(view, 13)
        widest = np.array([[cavity.long, sign * cavity.radii[view]] for sign in (-1, 1)])
        shapes = [*curve[[0, 6, -1], None], *widest[:, None], curve]
        return {
            name: (Stroke(shape @ self.axes + self.apex),)
            for name, shape in zip(SCHEMA.names, shapes, strict=True)
        }

    def draw(self, view: int, phase: float) -> NDArray[np.uint8]:
        """Return the frame at `phase`, which counts beats from an end-diastole."""
        rng = np.random.default_rng(derive_seed("tissue", self.number, view))
        stencil = Stencil.of((self.side, self.side), self.apex, self.axes)
        contraction = _contraction(phase)
        cavity = self.cavity(contraction)
        length, long, radius = cavity.length, cavity.long, cavity.radii[view]
        wall = self.side * rng.uniform(0.045, 0.07) * (1 + contraction * self.shortening[1])
        above_valve = inside(stencil.own[..., 0] - length)
        hinges = cavity.outline(view, 2)
        half = hinges[1, 1]
        atrium = self.side * rng.uniform(0.12, 0.17) + (self.relaxed.length - length) / 2
        opening = 1.2 * max(0, math.sin(math.pi * (phase % 1 - CYCLE[1][0]) / (1 - CYCLE[1][0]))) ** 0.5
        tips = hinges - 0.95 * half * np.array([[1, -1], [1, 1]]) * (math.sin(opening), math.cos(opening))
        right = stencil.ellipse(1.15 * long, -radius - 1.5 * wall, 0.75 * long, 0.9 * radius) * (view == 0)
        layers = [
            (right, 0.08),
            (
                stencil.ellipse(long, 0, long + 0.7 * wall, radius + wall) * above_valve,
                rng.uniform(0.45, 0.8),
            ),
            (stencil.ellipse(length + 0.6 * atrium, 0, atrium, 1.2 * half) * (1 - above_valve), 0.08),
            (stencil.ellipse(long, 0, long, radius) * above_valve, rng.uniform(0.04, 0.14)),
            *((stencil.line(hinge, tip), 0.8) for hinge, tip in zip(hinges, tips, strict=True)),
        ]
        speckle = np.random.default_rng(derive_seed("speckle", self.number, view, round(phase * 1e6)))
        return scan(rng.uniform(0.2, 0.32), layers, speckle)

    def answer(self, view: int, other: int) -> dict[str, float]:
        """Return the true figures of one view, or with `other` the volumes of both."""
        ed, es = self.cavity(0), self.cavity(1)
        edv, esv = (each.volume(view, other) * self.spacing**3 / 1000 for each in (ed, es))
        figures = {"edv_ml": edv, "esv_ml": esv, "ef_percent": 100 * (1 - esv / edv)}
        if view == other:
            before, after = (polyline_lengths(each.outline(view, 1001))[-1] for each in (ed, es))
            figures |= {"strain_percent": 100 * (after / before - 1), "fs_percent": 100 * self.shortening[1]}
        return {name: round(float(value), 2) for name, value in figures.items()}


def _contraction(phase: float) -> float:
    """Ease from each entry of `CYCLE` to the next."""
    phases, levels = zip(*CYCLE, strict=True)
    index, share = divmod(float(np.interp(phase % 1, phases, range(len(phases)))), 1)
    return float(np.interp(index + (1 - math.cos(math.pi * share)) / 2, range(len(levels)), levels))


@dataclass(frozen=True, slots=True)
class BeatingItem(PhantomItem):
    """A frame of the heart `number`."""

    phase: float = 0

    def pixels(self) -> NDArray[np.uint8]:
        return _frame(self.number, self.side, self.phase)


@lru_cache(maxsize=2048)
def _frame(number: int, side: int, phase: float) -> NDArray[np.uint8]:
    return Heart.of(number, side).draw(number % 2, phase)


def items(count: int, side: int) -> Iterator[BeatingItem]:
    """Yield three frames of each heart: end-diastole, end-systole and one at any time."""
    for index in range(count):
        number, frame = divmod(index, 3)
        heart = Heart.of(number, side)
        phase = (0, CYCLE[1][0], np.random.default_rng(derive_seed("phase", number)).random())[frame]
        video = f"heart-{number:04d}"
        fields: dict[str, Any] = {"spacing": (heart.spacing,) * 2, "number": number, "cine": number}
        labels = heart.labels(number % 2, phase)
        yield BeatingItem(
            frame_name(video, frame), video, (), labels, video=video, side=side, phase=phase, **fields
        )


class Recording(NamedTuple):
    name: str
    frames: NDArray[np.uint8]  # T x H x W
    frame_rate: int
    spacing: float  # mm per pixel


def record(numbers: Iterable[int], side: int) -> tuple[list[Recording], list[dict[str, Any]]]:
    """Return a cine of each view of these hearts, and the true figures of each cine and each pair of views."""
    recordings = []
    truth = []
    for number in numbers:
        heart = Heart.of(number, side)
        names = [f"heart-{number:04d}_{view}" for view in VIEWS]
        for view, name in enumerate(names):
            frames, timing = _record_view(heart, view)
            recordings.append(Recording(name, frames, timing["frame_rate"], heart.spacing))
            truth.append({"image": name, **heart.answer(view, view), **timing})
        truth.append({"image": "+".join(names), **heart.answer(0, 1)})
    return recordings, truth


def write_cines(folder: Path, numbers: Iterable[int], side: int) -> None:
    """Save the hearts' cines as ImageJ stacks, with their pixel spacings, and their true figures in truth.csv."""
    folder.mkdir(parents=True, exist_ok=True)
    recordings, truth = record(numbers, side)
    for name, frames, frame_rate, _ in recordings:
        metadata = {"axes": "TYX", "finterval": 1 / frame_rate}
        tifffile.imwrite(folder / f"{name}.tif", frames, imagej=True, metadata=metadata)
    write_records(folder / "truth.csv", truth)
    write_spacings(folder, {each.name: (each.spacing, each.spacing) for each in recordings})


def _record_view(heart: Heart, view: int) -> tuple[NDArray[np.uint8], dict[str, Any]]:
    """Return the frames of two to four whole beats of uneven length, and their true timing."""
    rng = np.random.default_rng(derive_seed("rhythm", heart.number, view))
    frame_rate = FRAME_RATES[(heart.number + view) % len(FRAME_RATES)]
    whole = int(rng.integers(2, 5))
    durations = 60 / rng.uniform(45, 150) * rng.uniform(0.92, 1.08, whole + 2)
    starts = np.cumsum([0, *durations])
    counted = np.arange(len(starts))
    ends = (rng.uniform(*BEGINNING), whole + rng.uniform(*ENDING))
    first, last = np.interp(ends, counted, starts)
    phases = np.interp(np.arange(first, last, 1 / frame_rate), starts, counted)
    frames = np.stack([heart.draw(view, phase)[..., 0] for phase in phases])
    ed_frames = (starts[1 : whole + 1] - first) * frame_rate
    return frames, {
        "heart_rate_bpm": round(60 / float(durations[1:-1].mean()), 1),
        "frame_rate": frame_rate,
        "beats": whole,
        "ed_frames": " ".join(f"{each:.1f}" for each in ed_frames),
    }
