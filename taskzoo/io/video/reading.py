"""Decodes a video's frames as upright H x W x 3 pixels, one after another or by number."""

import contextlib
import os
from collections import deque
from collections.abc import Generator, Iterator
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING, Any

import cv2
import numpy as np

from taskzoo.errors import DataError
from taskzoo.io.images import Pixels
from taskzoo.io.images.orientation import upright
from taskzoo.io.video.opening import damaged, decode, opened
from taskzoo.io.video.probing import VideoInfo, probe_video

if TYPE_CHECKING:
    from av import VideoFrame
    from av.video.reformatter import VideoReformatter

#: How many videos each process keeps open.
OPEN_VIDEOS = 4
#: How many decoded frames of each are kept, so that overlapping pairs are decoded once.
KEPT_FRAMES = 4


def read_frames(path: str | Path) -> Iterator[Pixels]:
    """Yield every frame in order, holding only one at a time."""
    info = probe_video(path)
    converter = _new_converter()
    for number, frame in enumerate(_decode(path, info, 0)):
        yield _pixels(path, info, number, frame, converter)


def read_frame(path: str | Path, number: int, reach: int = 0, guess_matrix: bool = True) -> Pixels:
    """Return the frame with this `number`, counted from 0.

    Decoding goes on from the last call if `number` is ahead of it, or behind it by a few frames or by `reach`.
    Otherwise it starts at the keyframe before `number`. `guess_matrix=False` reads all untagged video as BT.601,
    which runs that began with that rule need to resume on the same pixels.
    """
    info = probe_video(path)
    if not 0 <= number < info.frames:
        raise DataError(
            f"{path}: it has {info.frames:,} frames, counted from 0, so there is no frame {number}."
        )
    # A forked worker must not move its parent's place in the file.
    key = (os.getpid(), info, guess_matrix)
    cursor = _cursors.pop(key, None)
    if cursor is None or not cursor.is_near(number):
        cursor = _Cursor(path, info, number, max(KEPT_FRAMES, reach + 1), guess_matrix)
    pixels = cursor.pixels(number)
    _cursors[key] = cursor  # only now, so that no other thread moves it meanwhile
    for oldest in list(_cursors)[:-OPEN_VIDEOS]:
        _cursors.pop(oldest, None)
    return pixels.copy()  # the caller may draw on it


class _Cursor:
    """An open video, and how far it has been decoded."""

    def __init__(self, path: str | Path, info: VideoInfo, number: int, keep: int, guess_matrix: bool) -> None:
        self.path = path
        self.info = info
        self.keep = keep
        self.guess_matrix = guess_matrix
        self.next = _keyframe_before(info, number)
        self.coming = _decode_from(path, info, self.next)
        self.converter = _new_converter()
        #: Converting costs more than decoding, so a frame is converted when it is first asked for.
        self.kept: deque[VideoFrame | Pixels] = deque(maxlen=keep)

    def is_near(self, number: int) -> bool:
        is_kept_or_coming = number >= self.next - len(self.kept)
        return is_kept_or_coming and _keyframe_before(self.info, number) <= self.next + self.keep

    def pixels(self, number: int) -> Pixels:
        while self.next <= number:
            self.kept.append(next(self.coming))
            self.next += 1
        frame = self.kept[number - self.next]
        if not isinstance(frame, np.ndarray):
            frame = self.kept[number - self.next] = _pixels(
                self.path, self.info, number, frame, self.converter, self.guess_matrix
            )
        return frame


_cursors: dict[tuple[int, VideoInfo, bool], _Cursor] = {}


def _keyframe_before(info: VideoInfo, number: int) -> int:
    return int(info.keyframes[np.searchsorted(info.keyframes, number, side="right") - 1])


def _decode_from(path: str | Path, info: VideoInfo, number: int) -> Generator["VideoFrame"]:
    """Yield the frames from the keyframe `number` on. Only a decoding from the start shows a video to be damaged."""
    if number:
        with contextlib.suppress(DataError):  # an index may be wrong, or name frames that need earlier ones
            for frame in _decode(path, info, number):
                yield frame
                number += 1
            return
    yield from islice(_decode(path, info, 0), number, None)


def _decode(path: str | Path, info: VideoInfo, number: int) -> Generator["VideoFrame"]:
    """A lost frame raises, since it would renumber the rest."""
    from av.video.frame import PictureType

    with opened(path) as (container, stream):
        stamps = info.stamps
        sought = number or None
        if stamps is not None and sought:
            if not stream.codec_context.codec.intra_only:
                # The first packet may name the encoder's version, whose known bugs the decoder then works around.
                next(container.demux(stream)).decode()
            container.seek(int(stamps[number]), stream=stream)
        for frame in decode(container, stream):
            if stamps is not None and frame.pts is not None and frame.pts < stamps[number]:
                continue  # seeking may land on an earlier keyframe
            if frame.is_corrupt or (stamps is not None and frame.pts != stamps[number]):
                break
            if number == sought and frame.pict_type in (PictureType.P, PictureType.B):
                break  # the index is wrong, and the decoder has made up what this frame builds on
            yield frame
            number += 1
            if number == info.frames:
                return
    raise damaged(path, f"frame {number:,} cannot be decoded")


def _new_converter() -> "VideoReformatter":
    """Frames share one, as each would otherwise set FFmpeg's scaler up anew."""
    from av.video.reformatter import VideoReformatter

    return VideoReformatter()


def _pixels(
    path: str | Path,
    info: VideoInfo,
    number: int,
    frame: "VideoFrame",
    converter: "VideoReformatter",
    guess_matrix: bool = True,
) -> Pixels:
    from av.video.reformatter import Interpolation

    if guess_matrix:
        frame.colorspace = info.colours.matrix
    # The default conversion is quicker, but darkens every frame by about one level.
    exact = Interpolation.BICUBIC | Interpolation.ACCURATE_RND | Interpolation.FULL_CHR_H_INT
    if info.dtype == np.uint8:  # planes have the values of rgb24, and FFmpeg makes them twice as fast
        planes: Any = converter.reformat(frame, format="gbrp", interpolation=exact, threads=1).planes
        green, blue, red = (
            np.frombuffer(each, np.uint8).reshape(each.height, -1)[:, : each.width] for each in planes
        )
        stored = cv2.merge([red, green, blue])
    else:
        stored = converter.reformat(frame, format="rgb48le", interpolation=exact, threads=1).to_ndarray()
    pixels = upright(stored, info.orientation)
    if pixels.shape[:2] != (info.height, info.width):
        raise DataError(
            f"{path}: frame {number:,} is {pixels.shape[1]} x {pixels.shape[0]}, but the first is "
            f"{info.width} x {info.height}. Cut the video where its size changes."
        )
    return pixels if pixels.flags.owndata else pixels.copy()  # the caller may draw on it
