"""Compares predictions with labels, for the metrics and for each sample's row."""

import glob
import logging
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import product

import numpy as np
import torch
from torch import Tensor
from torchmetrics import Metric

from taskzoo.datamodules.keypoints.batch import KeypointBatch, Truth
from taskzoo.datamodules.keypoints.labels import BOX_FILL
from taskzoo.io.images import to_tensor
from taskzoo.metrics.keypoints import (
    UNITS,
    Distances,
    LengthErrors,
    Median,
    Row,
    Share,
    curve_distance,
    measure,
    pairs_in,
)
from taskzoo.metrics.keypoints_oks import Detection, OksPrecision
from taskzoo.tasks.keypoints import plots
from taskzoo.tasks.keypoints.heart.chambers import NOTICE
from taskzoo.tasks.keypoints.heart.scores import ChamberScorer
from taskzoo.tasks.keypoints.prediction import KeypointPrediction

log = logging.getLogger(__name__)


def score_names(lengths: Sequence[str], has_curves: bool) -> list[str]:
    """Return the word that each length's scores begin with: its name, unless they would replace other scores."""
    taken = {"error_px", *(["curve_error_px"] if has_curves else [])}
    words = []
    for name in lengths:
        word = name
        while not taken.isdisjoint(keys := {f"{word}{kind}_px" for kind in ("", "_error", "_bias", "_sd")}):
            word = f"length_{word}"
        if word != name:
            log.info(
                "The scores of the length %r begin with %r, since other scores have its name.", name, word
            )
        taken |= keys
        words.append(word)
    return words


@dataclass(frozen=True)
class Scorer:
    """Builds and feeds the metrics. `ends` is always M x 2: the channels at the ends of each length."""

    names: Sequence[str]
    curves: Sequence[str]
    lengths: Sequence[str]
    min_confidence: float
    pck_threshold: float
    oks_sigmas: Mapping[str, float]
    chambers: ChamberScorer

    @property
    def curve_key(self) -> str:
        """Where every keypoint is a curve, their distance is the lead metric."""
        return "error_px" if len(self.curves) == len(self.names) else "curve_error_px"

    def definitions(self) -> dict[str, str]:
        """Return the definitions of the scores that have several, by shell patterns of their names."""
        sigmas = [self.oks_sigmas.get(name) for name in self.names] if self.oks_sigmas else "as usual"
        of_lengths = ["*_mm", "*_samples", "*_bias_px", "*_sd_px"]
        of_lengths += [f"{glob.escape(name)}_error_px" for name in self.lengths]
        return {
            "pck": f"within {self.pck_threshold} of the object's size",
            "oks_a[pr]*": f"by the stated area or {BOX_FILL} of the box, with sigmas {sigmas}",
            **dict.fromkeys(of_lengths, "over all labelled lengths, in mm only within one calibrated region"),
        }

    def build_metrics(self) -> dict[str, Metric]:
        shares = (
            "pck",
            "detection_rate",
            "false_alarm_rate",
            *(f"{name}_detection_rate" for name in self.lengths),
        )
        return {
            "points": Distances("error_px", self.names),
            "median": Median("error_px_median"),
            "curves": Distances(self.curve_key, self.curves),
            **{key: Share(key) for key in shares},
            **{f"lengths_{unit}": LengthErrors(self.lengths, unit) for unit in UNITS},
            "oks": OksPrecision(self.oks_sigmas),
            **self.chambers.build_metrics(),
        }

    def update(
        self, metrics: Mapping[str, Metric], batch: KeypointBatch, found: KeypointPrediction, ends: Tensor
    ) -> None:
        labelled, errors = self._point_errors(batch, found)
        metrics["points"].update(labelled, errors)
        metrics["median"].update(labelled, errors)
        sizes = errors.new_tensor(list(map(object_size, batch.truth, batch.frame_size.tolist())))[:, None]
        metrics["pck"].update(labelled & (sizes > 0), errors <= self.pck_threshold * sizes)
        measured, length_errors = self.length_errors(batch, found, ends)
        for unit, rows in self.by_unit(batch).items():
            metrics[f"lengths_{unit}"].update(measured & rows, length_errors)
        if found.heatmaps:  # a baseline has no confidences
            detected = self._confidence(found) >= self.min_confidence
            present = [[name in truth.shapes for name in self.names] for truth in batch.truth]
            metrics["detection_rate"].update(labelled.new_tensor(present), detected)
            metrics["false_alarm_rate"].update(batch.absent, detected)
            has_ends = found.length_confidence >= self.min_confidence
            for number, name in enumerate(self.lengths):
                metrics[f"{name}_detection_rate"].update(measured[:, number], has_ends[:, number])
        if found.curves:
            metrics["curves"].update(*self._curve_errors(batch, found))
        self.chambers.update(metrics, batch, found)
        if detections := self._detections(batch, found):
            metrics["oks"].update(detections)

    def rows(self, batch: KeypointBatch, found: KeypointPrediction, ends: Tensor) -> dict[str, Tensor]:
        labelled, distances = self._point_errors(batch, found)
        columns = {"error_px": _row_means(labelled, distances)}
        each = _by_name("error_px", self.names, labelled, distances, left_out=self.curves)
        if self.curves:
            labelled, distances = self._curve_errors(batch, found)
            columns[self.curve_key] = _row_means(labelled, distances)
            each |= _by_name(self.curve_key, self.curves, labelled, distances)
        measured, errors = self.length_errors(batch, found, ends)
        for number, name in enumerate(self.lengths):
            for unit, rows in self.by_unit(batch).items():
                columns[f"{name}_{unit}"] = found.lengths.where(measured & rows, math.nan)[:, number]
                columns[f"{name}_bias_{unit}"] = errors.where(measured & rows, math.nan)[:, number]
        return columns | self.chambers.rows(batch, found) | each

    def summary_pictures(self, rows: Sequence[Row]) -> dict[str, Tensor]:
        drawn = {
            "bland_altman": plots.bland_altman(pairs_in(rows, product(self.lengths, UNITS))),
            "bland_altman_chambers": plots.bland_altman(self.chambers.compare(rows), NOTICE),
        }
        return {title: to_tensor(plot) for title, plot in drawn.items() if plot is not None}

    @staticmethod
    def by_unit(batch: KeypointBatch) -> dict[str, Tensor]:
        """Which samples (N x 1) are measured in each unit."""
        unknown = batch.spacing[:, :1].isnan()
        return {"mm": ~unknown, "px": unknown}

    @staticmethod
    def length_errors(batch: KeypointBatch, found: KeypointPrediction, ends: Tensor) -> tuple[Tensor, Tensor]:
        """Return which lengths are scored, and predicted minus true.

        Unsure ends count too. Else a network would gain by missing hard samples, which its baseline must answer.
        """
        errors = found.lengths - measure(batch.points, ends, batch.spacing)
        return ~errors.isnan(), errors

    def _confidence(self, found: KeypointPrediction) -> Tensor:
        confidence = found.confidence.clone()
        for row, curves in zip(confidence, found.curves, strict=True):
            for name, curve in curves.items():
                row[self.names.index(name)] = curve.confidence
        return confidence

    def _point_errors(self, batch: KeypointBatch, found: KeypointPrediction) -> tuple[Tensor, Tensor]:
        labelled = ~batch.points[..., 0].isnan()
        errors = torch.hypot(*(found.points - batch.points).unbind(2))
        for index, truth in enumerate(batch.truth):
            for name, instances in truth.shapes.items():
                if len(instances) > 1:  # the nearest instance counts
                    channel = self.names.index(name)
                    offsets = np.concatenate(instances) - found.points[index, channel].cpu().numpy()
                    errors[index, channel] = float(np.hypot(*offsets.T).min())
        return labelled, errors

    def _curve_errors(self, batch: KeypointBatch, found: KeypointPrediction) -> tuple[Tensor, Tensor]:
        labelled = [[name in truth.shapes for name in self.curves] for truth in batch.truth]
        errors = [
            [
                curve_distance(traced[name].points, truth.shapes[name]) if name in truth.shapes else 0
                for name in self.curves
            ]
            for truth, traced in zip(batch.truth, found.curves, strict=True)
        ]
        return batch.absent.new_tensor(labelled), batch.points.new_tensor(errors)

    def _detections(self, batch: KeypointBatch, found: KeypointPrediction) -> list[Detection]:
        detections = []
        channels = {name: channel for channel, name in enumerate(self.names)}
        for truth, points, confidence in zip(
            batch.truth, found.points.cpu(), found.confidence.cpu(), strict=True
        ):
            if truth.annotation is not None and truth.annotation.area is not None:
                if not channels.keys() >= set(truth.annotation.names):
                    continue  # OKS is defined over all of a category's keypoints
                own = [channels[name] for name in truth.annotation.names]
                answer = points[own].double().numpy(), float(confidence[own].mean())
                detections.append(Detection(truth.source, truth.annotation, truth.ignored, *answer))
        return detections


def object_size(truth: Truth, frame_size: Sequence[float]) -> float:
    """Return the longer side of the object's box, or else of the box around its labels. A lone point has none."""
    if truth.annotation is not None and truth.annotation.is_boxed(frame_size[::-1]):
        return float(truth.annotation.box[2:].max())
    lines = [instances[0] for instances in truth.shapes.values()]
    return float(np.ptp(np.concatenate(lines), axis=0).max()) if lines else 0


def _row_means(labelled: Tensor, errors: Tensor) -> Tensor:
    return errors.where(labelled, 0).sum(1) / labelled.sum(1)


def _by_name(
    key: str, names: Sequence[str], labelled: Tensor, errors: Tensor, left_out: Sequence[str] = ()
) -> dict[str, Tensor]:
    """Return a column for each keypoint, which is NaN where that has no label."""
    columns = errors.where(labelled, math.nan).unbind(1)
    return {f"{key}/{name}": each for name, each in zip(names, columns, strict=True) if name not in left_out}
