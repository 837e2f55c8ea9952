"""IDF1 (Ristani et al., 2016), and the identity switches of CLEAR MOT (Bernardin and Stiefelhagen, 2008)."""

from collections import Counter
from collections.abc import Hashable, Iterable, Sequence
from typing import NamedTuple

import numpy as np

from taskzoo.datamodules.keypoints.labels import Array


class TrackedFrame(NamedTuple):
    true_ids: Sequence[Hashable]
    ids: Sequence[Hashable]
    distances: Array  # true x predicted; NaN where the two cannot be one animal


class IdentityCounts(NamedTuple):
    """They add up over videos."""

    switches: int
    #: How many animals have the right identity, under the best one-to-one pairing of whole tracks.
    right: int
    #: The true animals and the predicted ones. IDF1 is twice `right` over this.
    animals: int


def closest_pairs(distances: Array) -> list[tuple[int, int]]:
    """Pair as many rows with columns as NaNs allow, at the least total distance."""
    from scipy.optimize import linear_sum_assignment  # slow to import

    is_allowed = np.isfinite(distances)
    rows, columns = linear_sum_assignment(np.where(is_allowed, distances, distances[is_allowed].sum() + 1))
    return [(row, column) for row, column in zip(rows, columns, strict=True) if is_allowed[row, column]]


def count_identities(frames: Iterable[TrackedFrame]) -> IdentityCounts:
    """Score the frames of one video, in order."""
    last_match: dict[Hashable, Hashable] = {}
    together: Counter[tuple[Hashable, Hashable]] = Counter()
    switches = animals = 0
    for true_ids, ids, distances in frames:
        animals += len(true_ids) + len(ids)
        open_pairs = distances.copy()
        for row, column in np.argwhere(np.isfinite(distances)):
            together[true_ids[row], ids[column]] += 1
            # A match that still holds is kept, even if another is closer now.
            if last_match.get(true_ids[row]) == ids[column] and np.isfinite(open_pairs[row, column]):
                open_pairs[row] = open_pairs[:, column] = np.nan
        for row, column in closest_pairs(open_pairs):
            switches += last_match.get(true_ids[row], ids[column]) != ids[column]
            last_match[true_ids[row]] = ids[column]
    true_tracks, tracks = ({pair[side]: None for pair in together} for side in (0, 1))
    shared = np.array([[together[true, each] for each in tracks] for true in true_tracks], float, ndmin=2)
    right = sum(shared[pair] for pair in closest_pairs(shared.max(initial=0) - shared))
    return IdentityCounts(int(switches), int(right), animals)
