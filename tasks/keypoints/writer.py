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
from taskzoo.datamodules.keypoints.drawing import overlay
from taskzoo.datamodules.keypoints.labels import Array
from taskzoo.io.files import atomic_write
from taskzoo.io.images import Picture, read_image, to_tensor, write_image
from taskzoo.io.text import write_csv
from taskzoo.tasks.keypoints.prediction import Curve, KeypointPrediction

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
        measured = ((name, each) for name, each in self.lengths.items() if each.value is not None)
        return [(f"{name} {each.value:.1f} {each.unit}", each.ends) for name, each in measured]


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
    shared_files = ("labels.json", "keypoints.csv", "lengths.csv")

    def __init__(self, folder: OutputFolder, namer: Namer) -> None:
        super().__init__(folder)
        self.namer = namer

    def add(self, batch: KeypointInput, prediction: KeypointPrediction) -> list[Record]:
        records = []
        for index, (name, file) in enumerate(zip(batch.name, batch.file, strict=True)):
            findings = self.namer.findings(batch, prediction, index)
            picture = read_image(file)
            drawn = overlay(
                to_tensor(picture.pixels), findings.found, self.namer.colours, findings.captions()
            )
            write_image(self.folder.path(f"{name}_overlay.png"), drawn)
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
    return {"value": _rounded(length.value, 2), "unit": length.unit, "conf": _rounded(length.confidence, 3)}


def _rounded(value: float | None, digits: int) -> float | None:
    return None if value is None or math.isnan(value) else round(float(value), digits)
