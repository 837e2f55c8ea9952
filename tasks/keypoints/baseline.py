"""The answers without a network: each keypoint's typical place in training, and each length's typical value."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from taskzoo.datamodules.keypoints.batch import KeypointBatch
from taskzoo.datamodules.keypoints.labels import Array, points_along
from taskzoo.metrics.keypoints import measure
from taskzoo.tasks.keypoints.prediction import Curve, KeypointPrediction

State = Mapping[str, Tensor]

#: Curves are averaged at these shares of their length.
VERTICES = np.linspace(0, 1, 32)
MEDIAN_STEPS = 50


def _geometric_median(points: Array) -> Array:
    """Return the places with the least summed distance to N x ... x 2 `points`, by Weiszfeld's iteration."""
    median: Array = points.mean(0)
    for _ in range(MEDIAN_STEPS):
        weights = 1 / np.linalg.norm(points - median, axis=-1, keepdims=True).clip(1e-9)
        median = (weights * points).sum(0) / weights.sum(0)
    return median


class Statistic(NamedTuple):
    """What counts as typical. Both functions reduce the first axis."""

    of_places: Callable[[Array], Array]
    of_lengths: Callable[[Array], Array]
    #: A length is a factor times one of these powers of the view's diagonal: constant, or in proportion.
    powers: tuple[int, ...]


STATISTICS = {
    "mean": Statistic(lambda points: points.mean(0), np.mean, (0,)),
    "median": Statistic(_geometric_median, np.median, (0, 1)),
}


@dataclass(frozen=True)
class Baselines:
    """Fits the baselines and gives their answers. They use only what the network is given.

    Args:
        names: all keypoints, in channel order.
        curves: those of them that are curves.
        ends: for each length, the channels at its two ends.
        sees_box: whether the network's view is the object's box. Otherwise it is the frame.
    """

    names: Sequence[str]
    curves: Sequence[str]
    ends: Sequence[Sequence[int]]
    sees_box: bool

    @property
    def _purpose(self) -> list[int]:
        """The framing and lengths that a state is fitted for, since `eval` may name others than training did."""
        return [int(self.sees_box), len(self.names), *(end for pair in self.ends for end in pair)]

    def suits(self, state: State) -> bool:
        return "purpose" in state and state["purpose"].tolist() == self._purpose

    def fit(self, batches: Iterable[KeypointBatch]) -> dict[str, Tensor]:
        """Return the state for `answers`."""
        places: dict[str, list[Array]] = {name: [] for name in self.names}
        in_px = []
        in_mm = []
        for batch in batches:
            views = self.views(batch)
            for truth, view in zip(batch.truth, views.numpy(), strict=True):
                for name, (line, *_) in truth.shapes.items():
                    vertices = points_along(line, VERTICES) if name in self.curves else line[:1]
                    places[name].append((vertices - view[:2]) / view[2:])
            in_px.append(self._measurements(batch, torch.ones_like(batch.spacing)))
            in_mm.append(
                self._measurements(batch, batch.spacing).where(~batch.spacing[:, :1].isnan(), math.nan)
            )
        px, mm = (torch.cat(each).double().numpy() for each in (in_px, in_mm))
        # Samples without a spacing may come from another device, so they are fitted apart where they can be.
        unspaced = px[np.isnan(mm[:, -1])]
        state = {"purpose": torch.tensor(self._purpose)}
        for key, statistic in STATISTICS.items():
            shapes = [_typical_shape(each, statistic) for each in places.values()]
            own = _fit_lengths(unspaced, statistic)
            state[f"{key}_places"] = torch.from_numpy(np.stack(shapes)).float()
            state[f"{key}_mm"] = _fit_lengths(mm, statistic)
            state[f"{key}_px"] = own.where(own[:, :1] > 0, _fit_lengths(px, statistic))
        return state

    def answers(self, state: State, batch: KeypointBatch) -> dict[str, KeypointPrediction]:
        """Return each baseline's answer by its name. A length that training never showed is NaN."""
        if not self.suits(state):
            return {}
        views = self.views(batch)[:, None, None]
        answers = {}
        for key in STATISTICS:
            shapes = views[..., :2] + state[f"{key}_places"].to(views) * views[..., 2:]
            lengths = self._lengths(state[f"{key}_mm"], state[f"{key}_px"], batch)
            curves = [
                {name: Curve(each[self.names.index(name)], 1.0) for name in self.curves}
                for each in shapes.double().cpu().numpy()
            ]
            points = shapes[:, :, 0]
            sure = torch.ones_like(points[..., 0])
            answer = KeypointPrediction(points, sure, lengths, torch.ones_like(lengths), curves, heatmaps=())
            answers[f"training {key}"] = answer
        return answers

    def views(self, batch: KeypointBatch) -> Tensor:
        """Return N x 4: the x, y, width and height of what the network is shown."""
        return batch.region if self.sees_box else torch.cat([0 * batch.frame_size, batch.frame_size], 1)

    def _diagonals(self, batch: KeypointBatch, spacing: Tensor) -> Tensor:
        return torch.hypot(*(self.views(batch)[:, 2:] * spacing).unbind(1))[:, None]

    def _measurements(self, batch: KeypointBatch, spacing: Tensor) -> Tensor:
        """Return N x (M + 1): the labelled lengths, and last the view's diagonal."""
        ends = torch.tensor(self.ends).long().view(-1, 2)
        return torch.cat([measure(batch.points, ends, spacing), self._diagonals(batch, spacing)], 1)

    def _lengths(self, fit_mm: Tensor, fit_px: Tensor, batch: KeypointBatch) -> Tensor:
        """Return N x M lengths, in mm where the spacing is known."""

        def apply(fit: Tensor, spacing: Tensor) -> Tensor:
            factors, powers = fit.to(spacing).unbind(1)
            return factors.where(factors > 0, math.nan) * self._diagonals(batch, spacing) ** powers

        in_px = apply(fit_px, torch.ones_like(batch.spacing))
        in_mm = apply(fit_mm, batch.spacing)
        mm_per_pixel = batch.spacing.mean(1, keepdim=True)
        return in_mm.where(~in_mm.isnan(), in_px * mm_per_pixel).where(~mm_per_pixel.isnan(), in_px)


def _typical_shape(lines: Sequence[Array], statistic: Statistic) -> Array:
    """Return a curve's typical vertices, or a point's place repeated. Without labels, it is the view's middle."""
    # People draw a curve from either end.
    aligned = [min(each, each[::-1], key=lambda way: np.abs(way - lines[0]).sum()) for each in lines]
    return np.broadcast_to(statistic.of_places(np.stack(aligned)) if lines else 0.5, (len(VERTICES), 2))


def _fit_lengths(measurements: Array, statistic: Statistic) -> Tensor:
    """Return M x 2: the factor and the power that err least for each length. Both are 0 if it has no label."""
    *columns, all_diagonals = measurements.T
    fits = torch.zeros(len(columns), 2)
    for fit, column in zip(fits, columns, strict=True):
        lengths, diagonals = (each[~np.isnan(column)] for each in (column, all_diagonals))
        candidates = []
        for power in statistic.powers if len(lengths) else ():
            factor = float(statistic.of_lengths(lengths / diagonals**power))
            candidates.append((np.abs(factor * diagonals**power - lengths).mean(), factor, power))
        fit[:] = torch.tensor(min(candidates, default=(0, 0, 0))[1:])
    return fits
