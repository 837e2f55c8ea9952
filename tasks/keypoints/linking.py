"""Gives the animals of a video their identities, frame by frame."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from taskzoo.datamodules.keypoints.labels import Array

Ids = NDArray[np.int64]

#: The share of a track's velocity that its latest move makes up.
VELOCITY_UPDATE = 0.5
#: What a track that was out of sight adds to its distances, as a share of the reach. Those in sight choose first.
HIDDEN_COST = 0.1


@dataclass(frozen=True)
class Linking:
    """How animals are followed.

    Args:
        count: how many animals there are, or None if that is unknown.
        reach: how many pixels an animal may be from where its track expects it.
        min_confidence: points below it are not compared.
        gap: without a count, a track ends once it has been out of sight for more frames than this.
    """

    count: int | None
    reach: float
    min_confidence: float
    gap: int = 50

    def start(self) -> "Linker":
        return Linker(self)

    @staticmethod
    def name(individual: int) -> str:
        return f"animal_{individual}"


class Track(NamedTuple):
    frame: int  # in which it was last seen
    pose: Array  # K x 2, NaN where unsure
    velocity: Array | None = None  # pixels per frame


class Linker:
    """Follows the animals of one video. It holds only the last pose of each track that has not ended."""

    def __init__(self, settings: Linking) -> None:
        self.settings = settings
        self.tracks: dict[int, Track] = {}
        self._next_id = 0
        self._last_frame = -1

    def link(self, frame: int, peaks: NDArray[np.floating], given: Ids | None = None) -> Ids:
        """Return the identity of each animal in `peaks`, which is a x K x (x, y, confidence).

        Call it for each frame in order. Identities that another tracker has `given`, from 0 up, are kept.
        """
        if given is not None and len(given) and min(given) >= 0:
            return np.asarray(given, np.int64)
        poses = self._sure_points(peaks)
        recent = [key for key, track in self.tracks.items() if self._is_recent(track, frame)]
        if self.settings.count is None:
            self.tracks = {key: self.tracks[key] for key in recent}
        ids = np.full(len(poses), -1)
        self._assign(ids, poses, frame, recent, self.settings.reach)
        self._assign(ids, poses, frame, list(self.tracks), self.settings.reach)
        for row in np.flatnonzero(ids < 0):
            if self._next_id != self.settings.count:
                ids[row] = self._next_id
                self._next_id += 1
        # Once all have been seen, an animal is one of the missing, however far it is from where that vanished.
        self._assign(ids, poses, frame, list(self.tracks), np.inf)
        if (ids < 0).any():
            raise ValueError(f"Frame {frame} has {len(ids)} animals, but the count is {self.settings.count}.")
        for key, pose in zip(ids.tolist(), poses, strict=True):
            self.tracks[key] = self._moved(self.tracks.get(key), frame, pose)
        self._last_frame = frame
        return ids

    def _sure_points(self, peaks: NDArray[np.floating]) -> Array:
        is_sure = peaks[..., 2:] >= self.settings.min_confidence
        return np.where(is_sure | ~is_sure.any(1, keepdims=True), peaks[..., :2].astype(float), np.nan)

    def _is_recent(self, track: Track, frame: int) -> bool:
        return track.frame == self._last_frame or frame - track.frame <= self.settings.gap + 1

    def _assign(self, ids: Ids, poses: Array, frame: int, keys: list[int], reach: float) -> None:
        """Give the animals that have no identity yet those of `keys` that are free."""
        rows = np.flatnonzero(ids < 0)
        free = [key for key in keys if key not in ids]
        if len(rows) and free:
            costs = np.stack([self._costs(self.tracks[key], frame, poses[rows]) for key in free], 1)
            for row, column in pair_up(costs, reach):
                ids[rows[row]] = free[column]

    def _costs(self, track: Track, frame: int, poses: Array) -> Array:
        ahead = 0 if track.velocity is None else track.velocity * (frame - track.frame)
        costs = pose_distances(poses, track.pose + ahead)
        if track.frame == self._last_frame:
            return costs
        # Out of sight, it may have gone on, or have turned back to where it vanished.
        return np.minimum(costs, pose_distances(poses, track.pose)) + HIDDEN_COST * self.settings.reach

    def _moved(self, track: Track | None, frame: int, pose: Array) -> Track:
        if track is None or pose_distances(pose, track.pose) > self.settings.reach:  # a leap is no speed
            return Track(frame, pose)
        offsets = _offsets(pose, track.pose)
        velocity = np.median(offsets[~np.isnan(offsets[:, 0])], 0) / (frame - track.frame)
        if track.velocity is not None:
            velocity = track.velocity + VELOCITY_UPDATE * (velocity - track.velocity)
        return Track(frame, pose, velocity)


def _offsets(first: Array, second: Array) -> Array:
    """Subtract poses of K x 2 point by point. Two that share no point are compared by their middles."""
    offsets = first - second
    is_apart = np.isnan(offsets).all((-2, -1), keepdims=True)
    if not is_apart.any():
        return offsets
    return np.where(
        is_apart, np.nanmean(first, -2, keepdims=True) - np.nanmean(second, -2, keepdims=True), offsets
    )


def pose_distances(first: Array, second: Array) -> Array:
    """Return the median distance between the like points of poses, which broadcast and may have NaNs."""
    # np.nanmedian is ten times as slow on so few values. Sorting puts the NaNs last.
    distances = np.sort(np.linalg.norm(_offsets(first, second), axis=-1))
    count = (~np.isnan(distances)).sum(-1, keepdims=True)
    middle = np.concatenate([(count - 1) // 2, count // 2], -1)
    return np.asarray(np.take_along_axis(distances, middle, -1).mean(-1))


def pair_up(costs: Array, limit: float) -> list[tuple[int, int]]:
    """Pair rows with columns at the least total cost. No pair costs more than `limit`, which is what none costs."""
    from scipy.optimize import linear_sum_assignment  # slow to import

    costs = np.nan_to_num(costs, nan=np.finfo(np.float32).max)
    rows, columns = linear_sum_assignment(np.minimum(costs, limit))
    return [(row, column) for row, column in zip(rows, columns, strict=True) if costs[row, column] <= limit]
