"""Writes predictions: labels.json in Unity's format, two tables, and an overlay for each image."""

import json
import math
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from taskzoo.core.outputs import OutputFolder, Writer
from taskzoo.datamodules.keypoints.batch import KeypointBatch, KeypointInput
from taskzoo.datamodules.keypoints.drawing import annotate, as_image
from taskzoo.datamodules.keypoints.inputs import OVERLAY, TABLES
from taskzoo.datamodules.keypoints.labels import Array
from taskzoo.datamodules.keypoints.notes import printable
from taskzoo.io.files import atomic_write
from taskzoo.io.images import Picture, read_appearance, read_image, write_pixels
from taskzoo.io.text import write_csv
from taskzoo.tasks.keypoints.prediction import Curve, KeypointPrediction

LONGEST_CAPTION = 60

#: One image's name, its entry in labels.json and its rows of keypoints.csv. A stopped `predict` keeps these in
#: a file, so they hold plain values only.
Record = dict[str, Any]


class Length(NamedTuple):
    value: float | None  # None where an end was not found
    unit: str
    confidence: float
    ends: Array


class Findings(NamedTuple):
    """One sample's answer by name. A point is a curve with one vertex."""

    shapes: dict[str, Curve]
    found: dict[str, list[Array]]  # the confident ones
    lengths: dict[str, Length]

    def captions(self) -> list[tuple[str, Array]]:
        return [
            (f"{printable(name)[:LONGEST_CAPTION]} {value:.{_decimals(value) - 1}f} {unit}", ends)
            for name, (value, unit, _, ends) in self.lengths.items()
            if value is not None
        ]


class Namer(NamedTuple):
    """Puts names to a prediction's channels."""

    names: Sequence[str]
    curves: Sequence[str]
    lengths: Mapping[str, Sequence[str]]
    min_confidence: float
    colours: Mapping[str, tuple[int, ...]]

    def findings(
        self, batch: KeypointBatch | KeypointInput, prediction: KeypointPrediction, index: int
    ) -> Findings:
        points = prediction.points[index].double().cpu().numpy()
        shapes = {}
        for name, point, confidence in zip(
            self.names, points, prediction.confidence[index].tolist(), strict=True
        ):
            shapes[name] = prediction.curves[index].get(name, Curve(point[None], confidence))
        found = {
            name: [each.points] for name, each in shapes.items() if each.confidence >= self.min_confidence
        }
        unit = "px" if batch.spacing[index].isnan().any() else "mm"
        lengths = {}
        for number, (name, ends) in enumerate(self.lengths.items()):
            value = float(prediction.lengths[index, number]) if found.keys() >= set(ends) else None
            line = np.concatenate([shapes[end].points for end in ends])
            lengths[name] = Length(value, unit, float(prediction.length_confidence[index, number]), line)
        return Findings(shapes, found, lengths)


class KeypointWriter(Writer):
    shared_files = TABLES

    def __init__(self, folder: OutputFolder, namer: Namer) -> None:
        super().__init__(folder)
        self.namer = namer

    def add(self, batch: KeypointInput, prediction: KeypointPrediction) -> list[Record]:
        records = []
        for index, (name, file) in enumerate(zip(batch.name, batch.file, strict=True)):
            findings = self.namer.findings(batch, prediction, index)
            picture = read_image(file)
            self._write_overlay(self.folder.path(OVERLAY.format(name)), file, picture, findings)
            entry = {
                "labels": {keypoint: self._label(keypoint, findings) for keypoint in self.namer.names},
                "lengths": {length: _length_entry(each) for length, each in findings.lengths.items()},
                **self._image_entry(file, picture),
            }
            records.append({"image": name, "entry": entry, "points": self._point_rows(findings)})
        return records

    def finish(self, records: list[Record]) -> None:
        frames = {record["image"]: record["entry"] for record in records}
        points = [[record["image"], *row] for record in records for row in record["points"]]
        lengths = [
            [image, name, length["value"], length["unit"], length["conf"]]
            for image, entry in frames.items()
            for name, length in entry["lengths"].items()
        ]
        with atomic_write(self.folder.path("labels.json")) as path:
            path.write_text(json.dumps(frames, indent=1), encoding="utf-8")
        for name, header, rows in (
            ("keypoints.csv", ("image", "keypoint", "x", "y", "confidence"), points),
            ("lengths.csv", ("image", "length", "value", "unit", "confidence"), lengths),
        ):
            write_csv(self.folder.path(name), header, [["" if c is None else c for c in row] for row in rows])

    def _write_overlay(self, path: Path, file: Path, picture: Picture, findings: Findings) -> None:
        """Draw in 8 bits, as a large frame would take gigabytes in float32."""
        drawn = annotate(as_image(picture), findings.found, self.namer.colours, findings.captions())
        zoom = drawn.width / picture.pixels.shape[1]
        bands = np.asarray(drawn)
        drawn.close()
        alpha = None if picture.alpha is None else bands[..., 3]
        write_pixels(path, bands[..., :3], alpha, read_appearance(file).scaled(zoom, zoom))

    def _image_entry(self, file: Path, picture: Picture) -> dict[str, Any]:
        height, width = picture.pixels.shape[:2]
        try:
            place = os.path.relpath(file, self.folder.root)
        except ValueError:  # on another Windows drive
            place = os.path.abspath(file)
        entry = {"file": place.replace(os.sep, "/"), "width": width, "height": height}
        return entry | ({"upright": True} if picture.orientation > 1 else {})

    def _point_rows(self, findings: Findings) -> list[list[Any]]:
        return [
            [name, *(_rounded(value, 2) for value in shape.points[0].tolist()), _rounded(shape.confidence, 3)]
            for name, shape in findings.shapes.items()
            if name not in self.namer.curves
        ]

    def _label(self, name: str, findings: Findings) -> dict[str, str]:
        points, confidence = findings.shapes[name]
        if name not in findings.found:
            return {"type": "blurred", "y": "", "x": "", "conf": f"{confidence:.3f}"}
        x, y = (" ".join(f"{value:.2f}" for value in values) for values in points.T)
        return {
            "type": "curve" if name in self.namer.curves else "point",
            "y": y,
            "x": x,
            "conf": f"{confidence:.3f}",
        }


def _length_entry(length: Length) -> dict[str, Any]:
    value = None if length.value is None else _rounded(length.value, _decimals(length.value))
    return {"value": value, "unit": length.unit, "conf": _rounded(length.confidence, 3)}


def _decimals(length: float) -> int:
    """Two, or as many as keep three digits of a length under a microscope."""
    return 2 - math.floor(math.log10(length)) if 0 < length < 1 else 2


def _rounded(value: float | None, digits: int) -> float | None:
    return None if value is None or math.isnan(value) else round(float(value), digits)
