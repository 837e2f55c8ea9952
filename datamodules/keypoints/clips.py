"""Reads a stretch of a video for `predict`, a few frames at a time."""

import math
from collections import deque
from collections.abc import Iterator
from typing import Any

import torch

from taskzoo.core.loading import collate
from taskzoo.datamodules.keypoints import media
from taskzoo.datamodules.keypoints.batch import KeypointClips, KeypointInput
from taskzoo.datamodules.keypoints.framing import Framer
from taskzoo.datamodules.keypoints.labels import KeypointItem
from taskzoo.datamodules.keypoints.samples import upright_scene
from taskzoo.io.images import Pixels


class ClipReader:
    """The `Frames` of an item. It is no dataclass, as Lightning would search one for tensors.

    Args:
        item: it names the video and the stretch.
        framer: brings each frame to the network.
        neighbour_offset: the task's.
        batch_size: how many frames the network gets at once.
    """

    def __init__(self, item: KeypointItem, framer: Framer, neighbour_offset: int, batch_size: int) -> None:
        self.item = item
        self.framer = framer
        self.neighbour_offset = neighbour_offset
        self.batch_size = batch_size

    def as_sample(self, seed: int) -> KeypointClips:
        item = self.item
        spacing = torch.tensor(item.spacing or (math.nan, math.nan))
        fields: list[Any] = [item.name, seed, self, spacing, item.files[0], item.origin, item.regions]
        return KeypointClips(*fields)

    def batches(self) -> Iterator[KeypointInput]:
        samples = []
        for pixels, frames in self._windows():
            scene = upright_scene(self.item, (pixels.shape[0], pixels.shape[1]), 1, "upright")
            samples.append(self.framer.whole_input(self.item, 0, frames, scene))
            if len(samples) == self.batch_size:
                yield collate(samples)
                samples = []
        if samples:
            yield collate(samples)

    def _windows(self) -> Iterator[tuple[Pixels, list[Pixels | None]]]:
        """Yield each frame, and the frames that the network sees for it. The file is read once, in order."""
        file = self.item.files[0]
        seconds = media.probe(file).seconds
        assert self.item.origin is not None and self.item.origin.frames is not None and seconds is not None
        first, stop = self.item.origin.frames
        offset = self.neighbour_offset
        held: deque[Pixels | None] = deque(maxlen=2 * offset + 1)
        for number in range(first - offset, stop + offset):
            held.append(media.read(file, number).pixels if 0 <= number < len(seconds) else None)
            if number >= first + offset and (middle := held[offset]) is not None:
                yield middle, [held[0], middle, held[-1]] if offset else [middle]
