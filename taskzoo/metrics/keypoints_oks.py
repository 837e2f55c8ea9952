"""COCO's keypoint average precision, for one detection in each annotated box."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from taskzoo.datamodules.keypoints.labels import Annotation, Array
from taskzoo.metrics.keypoints import Collected

_PAIRED = dict(
    eye=0.025, ear=0.035, shoulder=0.079, elbow=0.072, wrist=0.062, hip=0.107, knee=0.087, ankle=0.089
)
#: In the order of COCO's keypoints.
COCO_SIGMAS = {"nose": 0.026} | {
    f"{side}_{part}": s for part, s in _PAIRED.items() for side in ("left", "right")
}
OTHER_SIGMA = 0.05
THRESHOLDS = np.linspace(0.5, 0.95, 10)
RECALLS = np.linspace(0, 1, 101)
MOST_DETECTIONS = 20


class Detection(NamedTuple):
    image: str
    truth: Annotation  # whose box it was made in
    ignored: tuple[Annotation, ...]  # the image's crowds and objects without keypoints
    points: Array  # one row for each of the truth's names
    score: float


class OksPrecision(Collected[Detection]):
    """AP over OKS thresholds 0.5 to 0.95, AP at 0.5 and 0.75, and recall; each a mean over categories."""

    def __init__(self, sigmas: Mapping[str, float]) -> None:
        super().__init__()
        self.sigmas = COCO_SIGMAS | dict(sigmas)

    def update(self, detections: Sequence[Detection]) -> None:
        self.collected += detections

    def compute(self) -> dict[str, Tensor]:
        categories: dict[str, dict[str, list[Detection]]] = defaultdict(lambda: defaultdict(list))
        for each in sorted(self.of_all_ranks(), key=lambda each: (each.truth.order, each.image)):
            categories[each.truth.category][each.image].append(each)
        if not categories:
            return {}
        precision, recall = np.mean(
            [self._category(list(each.values())) for each in categories.values()], axis=0
        )
        scores = {"oks_ap": precision.mean(), "oks_ap50": precision[0], "oks_ap75": precision[5]}
        return {name: torch.tensor(value) for name, value in (scores | {"oks_ar": recall.mean()}).items()}

    def _category(self, images: list[list[Detection]]) -> tuple[Array, Array]:
        """Return the average precision and the recall at each threshold."""
        scores = []
        outcomes = []
        for detections in images:
            best = sorted(detections, key=lambda each: -each.score)[:MOST_DETECTIONS]
            truths = [each.truth for each in detections]
            ignored = [each for each in detections[0].ignored if each.category == truths[0].category]
            similarity = np.array(
                [[self._oks(each, truth) for truth in (*truths, *ignored)] for each in best]
            )
            scores += [each.score for each in best]
            outcomes.append(_match(similarity, len(truths), [each.crowd for each in ignored]))
        ranked = np.concatenate(outcomes, 1)[:, np.argsort(-np.array(scores), kind="stable")]
        found = np.cumsum(ranked > 0, 1)
        false = np.cumsum(ranked < 0, 1)
        recalls = found / sum(map(len, images))
        envelopes = np.maximum.accumulate((found / np.maximum(found + false, 1))[:, ::-1], 1)[:, ::-1]
        precision = [
            np.append(envelope, 0)[np.searchsorted(recall, RECALLS)].mean()
            for envelope, recall in zip(envelopes, recalls, strict=True)
        ]
        return np.array(precision), recalls[:, -1]

    def _oks(self, detection: Detection, truth: Annotation) -> float:
        points = detection.points
        sigmas = np.array([self.sigmas.get(name, OTHER_SIGMA) for name in detection.truth.names])
        labelled = ~np.isnan(truth.points[:, 0])
        if labelled.any() and len(labelled) == len(points):
            offsets = (points - truth.points)[labelled]
            sigmas = sigmas[labelled]
        else:
            # An object without keypoints is anywhere within its box's size of its box.
            corner = truth.box[:2]
            size = truth.box[2:]
            offsets = points - points.clip(corner - size, corner + 2 * size)
        exponents = (offsets**2).sum(1) / (8 * sigmas**2 * ((truth.area or 0) + np.spacing(1)))
        return float(np.nan_to_num(np.exp(-exponents)).mean())


def _match(similarity: Array, counted: int, crowds: Sequence[bool]) -> NDArray[np.int8]:
    """Match greedily at each threshold: 1 for one of the first `counted` objects, 0 for another, else -1."""
    outcomes = np.full((len(THRESHOLDS), len(similarity)), -1, np.int8)
    reusable = np.array([False] * counted + list(crowds))
    for outcome, threshold in zip(outcomes, THRESHOLDS, strict=True):
        free = np.ones(similarity.shape[1], bool)
        for detection, row in enumerate(similarity):
            near = np.flatnonzero(free & (row >= threshold))
            if len(near):
                near = near[near < counted] if near[0] < counted else near
                chosen = near[::-1][row[near[::-1]].argmax()]  # COCO breaks ties towards the last
                outcome[detection] = chosen < counted
                free[chosen] = reusable[chosen]
    return outcomes
