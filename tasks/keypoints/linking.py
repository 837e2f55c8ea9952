"""Gives the animals of a video their identities, frame by frame."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from taskzoo.datamodules.keypoints.labels import Array
from taskzoo.metrics.keypoints_tracks import closest_pairs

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

    def ahead(self, frame: int) -> Array:
        """Return how far it has come by `frame`, if it has kept its course."""
        return np.zeros(2) if self.velocity is None else self.velocity * (frame - self.frame)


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
        if self.settings.count is None:
            self.tracks = {key: track for key, track in self.tracks.items() if self._is_recent(track, frame)}
        ids = np.full(len(poses), -1)
        reach = self.settings.reach
        # Those that are where a track expects them come first, and then those that can have walked there unseen.
        self._assign(ids, poses, frame, lambda track: reach if self._is_recent(track, frame) else 0, reach)
        self._assign(ids, poses, frame, lambda track: reach + float(np.hypot(*track.ahead(frame))))
        for row in np.flatnonzero(ids < 0):
            if self._next_id != self.settings.count:
                ids[row] = self._next_id
                self._next_id += 1
        # Once all have been seen, an animal is one of the missing, however far it is from where that vanished.
        self._assign(ids, poses, frame, lambda _: np.inf)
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

    def _assign(
        self, ids: Ids, poses: Array, frame: int, reach_of: Callable[[Track], float], unpaired: float = np.nan
    ) -> None:
        """Give free identities to the animals that have none yet.

        `unpaired` is what it costs to leave an animal without. By default, as many get one as are within reach.
        """
        rows = np.flatnonzero(ids < 0)
        free = {key: track for key, track in self.tracks.items() if key not in ids} if len(rows) else {}
        if not free:
            return
        costs = np.stack([self._costs(track, frame, poses[rows]) for track in free.values()], 1)
        is_near = costs <= list(map(reach_of, free.values()))
        keys = list(free)
        for row, column in closest_pairs(np.where(is_near, costs, unpaired)):
            if is_near[row, column]:
                ids[rows[row]] = keys[column]

    def _costs(self, track: Track, frame: int, poses: Array) -> Array:
        costs = pose_distances(poses, track.pose + track.ahead(frame))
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
