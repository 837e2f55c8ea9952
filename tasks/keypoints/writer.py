"""Writes predictions: labels.json in Unity's format, two tables, and an overlay for each image."""

import json
import math
import os
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from taskzoo.core.outputs import OutputFolder, Writer
from taskzoo.datamodules.keypoints.batch import KeypointBatch, KeypointInput
from taskzoo.datamodules.keypoints.drawing import overlay
from taskzoo.datamodules.keypoints.labels import Array
from taskzoo.io.files import atomic_write
from taskzoo.io.images import read_image, to_tensor, write_image
from taskzoo.io.text import write_csv
from taskzoo.tasks.keypoints.prediction import Curve, KeypointPrediction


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

    def add(
        self, batch: KeypointInput, prediction: KeypointPrediction
    ) -> list[tuple[str, dict[str, Any], Findings]]:
        records = []
        for index, (name, file) in enumerate(zip(batch.name, batch.file, strict=True)):
            findings = self.namer.findings(batch, prediction, index)
            picture = read_image(file)
            drawn = overlay(
                to_tensor(picture.pixels), findings.found, self.namer.colours, findings.captions()
            )
            write_image(self.folder.path(f"{name}_overlay.png"), drawn)
            height, width = picture.pixels.shape[:2]
            try:
                place = os.path.relpath(file, self.folder.root)
            except ValueError:  # on another Windows drive
                place = os.path.abspath(file)
            image = {"file": place.replace(os.sep, "/"), "width": width, "height": height}
            records.append((name, image | ({"upright": True} if picture.orientation > 1 else {}), findings))
        return records

    def finish(self, records: list[tuple[str, dict[str, Any], Findings]]) -> None:
        frames = {}
        points = []
        lengths = []
        for image, entry, findings in records:
            labels = {name: self._label(name, findings) for name in self.namer.names}
            measured = {
                name: {
                    "value": _rounded(each.value, 2),
                    "unit": each.unit,
                    "conf": _rounded(each.confidence, 3),
                }
                for name, each in findings.lengths.items()
            }
            frames[image] = {"labels": labels, "lengths": measured} | entry
            lengths += [[image, name, *each.values()] for name, each in measured.items()]
            for name, shape in findings.shapes.items():
                if name not in self.namer.curves:
                    x, y = (_rounded(value, 2) for value in shape.points[0].tolist())
                    points.append([image, name, x, y, _rounded(shape.confidence, 3)])
        with atomic_write(self.folder.path("labels.json")) as path:
            path.write_text(json.dumps(frames, indent=1), encoding="utf-8")
        for name, header, rows in (
            ("keypoints.csv", ("image", "keypoint", "x", "y", "confidence"), points),
            ("lengths.csv", ("image", "length", "value", "unit", "confidence"), lengths),
        ):
            write_csv(self.folder.path(name), header, [["" if c is None else c for c in row] for row in rows])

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


def _rounded(value: float | None, digits: int) -> float | None:
    return None if value is None or math.isnan(value) else round(value, digits)
