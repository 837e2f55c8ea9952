"""Matches the animals that were found in whole frames with the labelled ones, and scores points and identities."""

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torchmetrics import Metric, SumMetric

from taskzoo.datamodules.keypoints.animals.body import Body
from taskzoo.datamodules.keypoints.animals.crops import in_boxes
from taskzoo.datamodules.keypoints.batch import FrameLabels, KeypointBatch
from taskzoo.datamodules.keypoints.labels import Array
from taskzoo.metrics.keypoints import UNITS, Collected, Distances, LengthErrors, Median, Share, measure
from taskzoo.metrics.keypoints_tracks import TrackedFrame, closest_pairs, count_identities
from taskzoo.tasks.keypoints.linking import Linking, pose_distances
from taskzoo.tasks.keypoints.prediction import AnimalPrediction
from taskzoo.tasks.keypoints.scores import Scorer

#: An animal is found if its median point is within this share of its size.
MATCH_RADIUS = 1 / 6
#: Identities are scored over runs of labelled frames that lie at most this far apart.
LONGEST_STEP = 10


class Matched(NamedTuple):
    """One frame's labels and animals."""

    labels: FrameLabels
    peaks: Array  # a x K x (x, y, confidence)
    distances: Array  # labelled x found; NaN beyond the radius
    points: Array  # those found for each labelled animal; NaN where it was missed
    missed: int
    extra: int


class Identities(Collected[Matched]):
    """Links the animals of each run of labelled frames, and scores that. Nothing where labels have no tracks."""

    def __init__(self, linking: Linking) -> None:
        super().__init__()
        self.linking = linking

    def update(self, frames: Sequence[Matched]) -> None:
        self.collected += [each for each in frames if each.labels.has_tracks]

    def compute(self) -> dict[str, Tensor]:
        runs = _runs(self.of_all_ranks())
        counts = np.array([count_identities(self._linked(run)) for run in runs]).reshape(-1, 3)
        switches, right, animals = torch.from_numpy(counts).double().sum(0)
        return {"idf1": 2 * right / animals, "identity_switches": switches} if animals else {}

    def _linked(self, run: Sequence[Matched]) -> Iterator[TrackedFrame]:
        linker = self.linking.start()
        for each in run:
            ids = linker.link(each.labels.number or 0, each.peaks)
            yield TrackedFrame(each.labels.individuals, ids.tolist(), each.distances)


def _runs(frames: Sequence[Matched]) -> Iterator[list[Matched]]:
    videos: dict[str | None, dict[int, Matched]] = defaultdict(dict)
    for each in frames:
        videos[each.labels.video][each.labels.number or 0] = each
    for video in videos.values():
        numbers = sorted(video)
        breaks = np.flatnonzero(np.diff(numbers) > LONGEST_STEP) + 1
        for start, stop in pairwise([0, *breaks, len(numbers)]):
            run = [video[number] for number in numbers[start:stop]]
            if len(run) > 1 and any(each.labels.individuals for each in run):
                yield run


@dataclass(frozen=True)
class AnimalScorer:
    """Stands in for the `Scorer` of one animal, whose settings it takes."""

    single: Scorer
    body: Body
    linking: Linking

    def definitions(self) -> dict[str, str]:
        matching = f"in whole frames, of animals found within {MATCH_RADIUS * self.body.size:.1f} px"
        scores = ("error_px*", "missed", "extra", "idf1", "identity_switches")
        return self.single.definitions() | dict.fromkeys(scores, matching)

    def build_metrics(self) -> dict[str, Metric]:
        return {
            "points": Distances("error_px", self.single.names),
            "median": Median("error_px_median"),
            "pck": Share("pck"),
            "missed": SumMetric(),
            "extra": SumMetric(),
            "identities": Identities(self.linking),
            **{f"lengths_{unit}": LengthErrors(self.single.lengths, unit) for unit in UNITS},
        }

    def update(
        self, metrics: Mapping[str, Metric], batch: KeypointBatch, found: AnimalPrediction, ends: Tensor
    ) -> None:
        frames = self._match(batch, found)
        metrics["identities"].update(frames)
        for frame, spacing in zip(frames, batch.spacing, strict=True):
            metrics["missed"].update(frame.missed)
            metrics["extra"].update(frame.extra)
            true, points, errors = map(
                spacing.new_tensor, (frame.labels.poses, frame.points, self._errors(frame))
            )
            labelled = ~true[..., 0].isnan()
            metrics["points"].update(labelled, errors)
            metrics["median"].update(labelled, errors)
            poses = frame.labels.poses
            sizes = spacing.new_tensor((np.nanmax(poses, 1) - np.nanmin(poses, 1)).max(1, keepdims=True))
            metrics["pck"].update(labelled & (sizes > 0), errors <= self.single.pck_threshold * sizes)
            spacings = spacing.expand(len(true), 2)
            length_errors = measure(points, ends, spacings) - measure(true, ends, spacings)
            for unit, is_used in (("mm", ~spacing[0].isnan()), ("px", spacing[0].isnan())):
                metrics[f"lengths_{unit}"].update(~length_errors.isnan() & is_used, length_errors)

    def rows(self, batch: KeypointBatch, found: AnimalPrediction, ends: Tensor) -> dict[str, Tensor]:
        rows = []
        for frame in self._match(batch, found):
            errors = self._errors(frame)[~np.isnan(frame.labels.poses[..., 0])]
            rows.append([errors.mean() if len(errors) else math.nan, frame.missed, frame.extra])
        return dict(zip(("error_px", "missed", "extra"), torch.tensor(rows).T, strict=True))

    def _errors(self, frame: Matched) -> Array:
        """A missed animal's points are its size off. Else a network would gain by missing the hard ones."""
        errors = np.linalg.norm(frame.points - frame.labels.poses, axis=2)
        return np.where(np.isnan(errors), self.body.size, errors)

    def _match(self, batch: KeypointBatch, found: AnimalPrediction) -> list[Matched]:
        frames = []
        for truth, peaks in zip(batch.truth, found.peaks(), strict=True):
            labels = truth.frame
            assert labels is not None
            distances = pose_distances(labels.poses[:, None], peaks[None, :, :, :2])
            distances[distances > MATCH_RADIUS * self.body.size] = np.nan
            # Finding an animal that the labels mark, but give no points, is not a mistake.
            is_excused = np.isnan(distances).all(0) & in_boxes(
                self.body.centres(peaks[..., :2]), labels.unlabelled
            )
            peaks, distances = peaks[~is_excused], distances[:, ~is_excused]
            points = np.full_like(labels.poses, np.nan)
            pairs = closest_pairs(distances)
            for row, column in pairs:
                points[row] = peaks[column, :, :2]
            frames.append(
                Matched(labels, peaks, distances, points, len(points) - len(pairs), len(peaks) - len(pairs))
            )
        return frames
