"""Checks and reads the samples whose frames are image files, or come from a video."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from taskzoo.core.outputs import PredictOptions
from taskzoo.datamodules.flow.augment import Size
from taskzoo.datamodules.flow.batch import FlowItem, Pair
from taskzoo.datamodules.flow.formats import probe_flow, read_flow
from taskzoo.datamodules.flow.frame_sequences import step_of
from taskzoo.errors import DataError, Report
from taskzoo.io.images import ImageInfo, Pixels, read_image, to_tensor, with_channels
from taskzoo.io.images.kept import read_kept
from taskzoo.io.video import probe_video, read_frame


@dataclass(frozen=True, slots=True)
class VideoPair(FlowItem):
    """The frame `number` of the one file, and the next of those that are read."""

    number: int
    guess_matrix: bool  # as for `read_frame`


def video_pairs(
    name: str, file: Path, pairing: str, report: Report, options: PredictOptions, guess_matrix: bool
) -> list[FlowItem]:
    """List a video's pairs, each named by its first frame's number below `name`."""
    try:
        frames = options.frames_of(file, probe_video(file).frames)
    except DataError as problem:
        report(problem)
        return []
    if len(frames) < 2:
        chosen = " among those chosen" if options.frames or options.frame_step > 1 else ""
        report(DataError(f"{file} has only one frame{chosen}. Flow needs two or more."))
    numbers = frames[: -1 : step_of(pairing)]
    return [
        VideoPair(f"{name}/{number:06}", name, (file,), "frames", number, guess_matrix) for number in numbers
    ]


def probe_size(item: FlowItem, probe: Callable[[Path], ImageInfo]) -> Size:
    """Return the size of the frames from their headers, and make sure that all of the item's files agree."""
    if isinstance(item, VideoPair):
        video = probe_video(item.files[0])
        return video.height, video.width
    sizes = [(info.height, info.width) for info in map(probe, item.files[:2])]
    for height, width in map(probe_flow, item.files[2:]):
        step = _truth_step(item, (height, width), sizes[0])
        sizes.append((height // step, width // step))
    _check_sizes(item, sizes)
    return sizes[0]


def read_frames(item: FlowItem, channels: int, frame_step: int = 1, keep: bool = False) -> list[Pixels]:
    """Return both frames in their own depth. With `keep`, large images go through the cache."""
    if isinstance(item, VideoPair):
        frames = [
            read_frame(item.files[0], item.number + offset, guess_matrix=item.guess_matrix)
            for offset in (0, frame_step)
        ]
    else:
        frames = [(read_kept if keep else read_image)(file).pixels for file in item.files[:2]]
    return [with_channels(frame, channels) for frame in frames]


def read_pair(item: FlowItem, channels: int, keep: bool = False) -> Pair:
    first, second = read_frames(item, channels, keep=keep)
    if first.dtype != second.dtype:
        first, second = (to_tensor(frame).permute(1, 2, 0).numpy() for frame in (first, second))
    if len(item.files) > 2:
        flow = read_flow(item.files[2])
        step = _truth_step(item, flow.shape[:2], first.shape[:2])
        flow = flow[::step, ::step]
    else:
        flow = np.full((*first.shape[:2], 2), np.nan, np.float32)
    pair = Pair(first, second, flow)
    _check_sizes(item, [array.shape[:2] for array in pair])
    return pair


def _truth_step(item: FlowItem, truth: Sequence[int], frame: Sequence[int]) -> int:
    """Spring has four vectors for each pixel, in the frames' own units. As in its loader, the first is used."""
    return 2 if item.format == "spring" and list(truth) == [2 * side for side in frame] else 1


def _check_sizes(item: FlowItem, sizes: Sequence[tuple[int, ...]]) -> None:
    height, width = sizes[0]
    for file, size in zip(item.files, sizes, strict=False):
        if size != sizes[0]:
            raise DataError(
                f"{file} is {size[1]} x {size[0]}, but {item.files[0].name} is {width} x {height}. "
                "The frames of a pair and their flow must have one size."
            )
