"""Opens a video, and finds its size and the time of each frame from its packets."""

import contextlib
import functools
import os
from collections.abc import Iterator
from dataclasses import dataclass
from fractions import Fraction
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from taskzoo.errors import DataError, import_extra
from taskzoo.io.files import file_version, name_impostor, unreadable
from taskzoo.io.images.orientation import TURNS
from taskzoo.io.kinds import START_BYTES, VIDEO_SUFFIXES, name_format
from taskzoo.io.limits import check_pixels

if TYPE_CHECKING:
    from av import VideoFrame, VideoStream
    from av.container import InputContainer

# FFmpeg goes by a file's contents, and a playlist under any name would have it open other files or addresses.
_CONTAINERS = "mov,matroska,avi,mpeg,mpegvideo,mpegts,asf,flv,ogg,yuv4mpegpipe"


@dataclass(frozen=True, eq=False)
class VideoInfo:
    """A video as it is shown, after any rotation."""

    height: int
    width: int
    #: Frames a second, on average.
    rate: Fraction
    #: When each frame is shown, counted from the first. Phones' frames are not evenly spaced.
    seconds: NDArray[np.float64]
    #: The first frame's time on the file's own clock, which its sound shares.
    start: float
    #: A pixel's width over its height. Frames are read as they are stored, and never stretched.
    pixel_aspect: Fraction
    #: 16 bits for a video of more than 8.
    dtype: np.dtype[np.uint8 | np.uint16]
    #: As in EXIF.
    orientation: int
    #: Each frame's time stamp, or None if the container's cannot be trusted.
    stamps: NDArray[np.int64] | None
    #: The numbers of the frames that decoding can begin at.
    keyframes: NDArray[np.int64]

    @property
    def frames(self) -> int:
        return len(self.seconds)


def is_video(path: str | Path) -> bool:
    """Tell whether a file is named as a video."""
    return str(path).lower().endswith(VIDEO_SUFFIXES)


def damaged(path: str | Path, cause: str) -> DataError:
    """Return the error for a video that cannot be read whole."""
    return DataError(f"{path}: the video is damaged or cut off ({cause}). Copy or export it again.")


@contextlib.contextmanager
def opened(path: str | Path) -> Iterator[tuple["InputContainer", "VideoStream"]]:
    """Yield a video's container and picture stream, and turn FFmpeg's errors into ours."""
    av = import_extra("av", "video", f"Reading {path}")
    try:
        with open(path, "rb") as file:
            start = file.read(START_BYTES)
    except OSError as error:
        raise unreadable(path, error) from None
    if impostor := name_impostor(start):
        raise DataError(f"{path}: {impostor}.")
    try:
        options = {"format_whitelist": _CONTAINERS}
        container = av.open(f"file:{os.path.abspath(path)}", options=options, metadata_errors="replace")
    except av.FFmpegError as error:
        kind = name_format(start)
        if kind and "video" not in kind:
            raise DataError(f"{path}: it is {kind}, not a video. Correct its name.") from None
        raise damaged(path, error.strerror) from None
    with container:
        stream = container.streams.best("video")
        if stream is None or stream.disposition & av.stream.Disposition.attached_pic:
            raise DataError(f"{path}: it holds no moving picture. Name a file that does.")
        if stream.codec_context is None:
            raise DataError(f"{path}: FFmpeg has no decoder for its codec. Export it as H.264.")
        check_pixels(path, stream.height, stream.width)
        stream.thread_count = 1  # loader workers are the parallelism, and threads do not survive their fork
        try:
            yield container, stream
        except av.FFmpegError as error:
            raise damaged(path, error.strerror) from None


def probe_video(path: str | Path) -> VideoInfo:
    """Return a video's size and times. It reads the whole file once, but decodes little of it."""
    return _probe(str(path), file_version(path))


@functools.lru_cache(maxsize=4096)
def _probe(path: str, _version: tuple[int, ...]) -> VideoInfo:
    with opened(path) as (container, stream):
        first = next(container.decode(stream), None)
        if first is None:
            raise damaged(path, "it has no frame")
        tick = float(stream.time_base or 0)
        rate = Fraction(stream.average_rate or stream.guessed_rate or 25)
        first_stamp = stream.start_time or 0
        pixel_aspect = Fraction(stream.sample_aspect_ratio or 1)
    stamps, keyframes = _list_frames(path, first.pts)
    orientation = _orientation(first)
    is_turned = TURNS[orientation][2]
    return VideoInfo(
        height=first.width if is_turned else first.height,
        width=first.height if is_turned else first.width,
        rate=rate,
        seconds=np.arange(_count_frames(path)) / float(rate)
        if stamps is None
        else (stamps - stamps[0]) * tick,
        start=(first_stamp if stamps is None else int(stamps[0])) * tick,
        pixel_aspect=1 / pixel_aspect if is_turned else pixel_aspect,
        dtype=np.dtype(np.uint16 if first.format.components[0].bits > 8 else np.uint8),
        orientation=orientation,
        stamps=stamps,
        keyframes=keyframes,
    )


def _count_frames(path: str) -> int:
    with opened(path) as (container, stream):
        return sum(1 for _ in container.decode(stream))


def _list_frames(path: str, first: int | None) -> tuple[NDArray[np.int64] | None, NDArray[np.int64]]:
    """Return the time stamps of the frames that are shown, in order, and the numbers of the keyframes."""
    stamps: list[int | None] = []
    keys: list[int | None] = []
    stored = 0
    with opened(path) as (container, stream):
        ends: dict[int, float] = {}
        for packet in container.demux():
            if packet.pts is not None:
                end = float((packet.pts + (packet.duration or 0)) * packet.time_base)
                ends[packet.stream_index] = max(end, ends.get(packet.stream_index, end))
            if packet.stream_index != stream.index or not packet.size:
                continue
            if packet.is_corrupt:
                raise damaged(path, f"at frame {stored:,}")
            stored += 1
            if not packet.is_discard:  # a trimmed clip keeps the frames that its first ones are built on
                stamps.append(packet.pts)
                if packet.is_keyframe and container.format.name != "flv":  # its seeking can overshoot
                    keys.append(packet.pts)
        _check_length(path, container, max(ends.values(), default=0.0))
        # These containers stamp the order of storage, or only some frames, or two halves of one.
        is_unreliable = container.format.name in ("mpeg", "mpegvideo", "mpegts") or (
            container.format.name in ("avi", "asf") and stream.has_b_frames
        )
    if is_unreliable or first is None or None in stamps or len(set(stamps)) < len(stamps):
        return None, np.zeros(1, np.int64)
    shown = np.sort(np.array(stamps, np.int64))
    shown = shown[shown >= first]  # frames before the first keyframe cannot be decoded
    if not len(shown):
        raise damaged(path, "it has no frame")
    return shown, np.union1d([0], np.flatnonzero(np.isin(shown, np.array(keys, np.int64))))


def _check_length(path: str, container: "InputContainer", end: float) -> None:
    """Refuse a file that ends well before its header says, as an unfinished copy does."""
    promised = (container.duration or 0) / 1e6
    if end < promised - max(0.25, promised / 100) and container.format.name not in ("mpeg", "mpegvideo"):
        raise damaged(path, f"it ends after {end:.1f} of its {promised:.1f} seconds")


def _orientation(frame: "VideoFrame") -> int:
    """Return the EXIF orientation that a frame's display matrix amounts to."""
    matrix = frame.side_data.get("DISPLAYMATRIX")
    if matrix is None:
        return 1
    # A stored point (x, y) is shown at (a x + c y, b x + d y).
    a, b, _, c, d = np.frombuffer(bytes(matrix), np.int32)[:5].tolist()
    turn = (b < 0, c < 0, True) if abs(b) > abs(a) else (a < 0, d < 0, False)
    return next(orientation for orientation, known in TURNS.items() if known == turn)
