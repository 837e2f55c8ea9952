"""Finds a video's size and colours, and the time of each frame."""

import functools
import logging
from dataclasses import dataclass
from fractions import Fraction
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from taskzoo.errors import DataError
from taskzoo.io.files import file_version
from taskzoo.io.images.orientation import TURNS
from taskzoo.io.kinds import VIDEO_SUFFIXES
from taskzoo.io.video.cuts import whole_packets
from taskzoo.io.video.opening import RAW_STREAMS, damaged, decode, is_cover, opened

if TYPE_CHECKING:
    from av import VideoFrame, VideoStream
    from av.container import InputContainer

log = logging.getLogger(__name__)

#: The colour tags' numbers, from ITU-T H.273.
BT709, UNSPECIFIED, BT601, BT2020 = 1, 2, 6, 9
#: The matrices that FFmpeg converts. It lacks YCgCo, ICtCp and those of constant luminance.
_MATRICES = (BT709, 4, 5, BT601, 7, BT2020)
_NO_MATRIX = (0, UNSPECIFIED, 3)

#: The warnings that `_remark` has given.
_remarked: set[str] = set()


class Colours(NamedTuple):
    """What a video's values mean."""

    #: From Y'CbCr to RGB. An untagged video has the one that players assume.
    matrix: int = BT709
    primaries: int = UNSPECIFIED
    curve: int = UNSPECIFIED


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
    colours: Colours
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


def probe_video(path: str | Path) -> VideoInfo:
    """Return a video's size and times. It reads the whole file once, but decodes little of most."""
    return _probe(str(path), file_version(path))


@functools.lru_cache(maxsize=4096)
def _probe(path: str, _version: tuple[int, ...]) -> VideoInfo:
    with opened(path) as (container, stream):
        first = next(decode(container, stream), None)
        if first is None:
            raise damaged(path, "it has no frame")
        tick = float(stream.time_base or 0)
        rate = _rate(path, container, stream)
        first_stamp = stream.start_time or 0
        pixel_aspect = Fraction(stream.sample_aspect_ratio or 1)
        if sum(not is_cover(each) for each in container.streams.video) > 1:
            _remark(path, "it has several video tracks, and only the main one is read")
    if first.interlaced_frame:
        _remark(path, "it is interlaced, so whatever moves is combed. Deinterlace it first")
    count, stamps, keyframes = _list_frames(path, first)
    orientation = _orientation(first)
    is_turned = TURNS[orientation][2]
    return VideoInfo(
        height=first.width if is_turned else first.height,
        width=first.height if is_turned else first.width,
        rate=rate,
        seconds=np.arange(count) / float(rate) if stamps is None else (stamps - stamps[0]) * tick,
        start=(first_stamp if stamps is None else int(stamps[0])) * tick,
        pixel_aspect=1 / pixel_aspect if is_turned else pixel_aspect,
        dtype=np.dtype(np.uint16 if first.format.components[0].bits > 8 else np.uint8),
        colours=_colours(path, first),
        orientation=orientation,
        stamps=stamps,
        keyframes=np.union1d([0], keyframes).astype(np.int64),
    )


def _remark(path: str, text: str) -> None:
    """Warn of the first video alone, since one camera's files are all alike."""
    if text not in _remarked:
        _remarked.add(text)
        log.warning("%s: %s. Further such videos are not named.", path, text)


def _rate(path: str, container: "InputContainer", stream: "VideoStream") -> Fraction:
    if container.format.name == "dv":  # FFmpeg gives its clock's rate as the average
        return Fraction(stream.guessed_rate or 25)
    if container.format.name not in RAW_STREAMS:
        return Fraction(stream.average_rate or stream.guessed_rate or 25)
    # The stream's own average is FFmpeg's default, whatever the codec states.
    rate = Fraction(stream.codec_context.framerate or 25)
    if rate == 25 and container.format.name != "mpegvideo":
        _remark(path, "a raw stream may not state its rate, so check that 25 frames a second is right")
    return rate


def _colours(path: str, frame: "VideoFrame") -> Colours:
    matrix = frame.colorspace
    if matrix in _NO_MATRIX:
        matrix = BT709 if frame.width >= 1280 or frame.height > 576 else BT601
    if matrix not in _MATRICES:
        raise DataError(f"{path}: FFmpeg does not convert its colour matrix ({matrix}). Export it as BT.709.")
    tags = (UNSPECIFIED if tag in (0, 3) else tag for tag in (frame.color_primaries, frame.color_trc))
    return Colours(matrix, *tags)


def _list_frames(path: str, first: "VideoFrame") -> tuple[int, NDArray[np.int64] | None, NDArray[np.intp]]:
    """Return how many frames are shown, their time stamps in order, and the numbers of the keyframes."""
    with opened(path) as (container, stream):
        packets = whole_packets(path, container, stream)
        form, codec = container.format.name, stream.codec_context.name
        # These formats' time stamps follow the order of storage, or are missing from some frames.
        is_untimed = form in ("mpeg", *RAW_STREAMS) or (form in ("avi", "asf") and stream.has_b_frames)
    stamps = [packet.stamp for packet in packets]
    # A packet may be half a frame, VP8's hidden frame, or MPEG-4's note that nothing has changed.
    has_other_packets = (
        form == "mpegts"
        or codec == "vp8"
        or (codec == "h264" and first.interlaced_frame)
        or (codec == "mpeg4" and any(packet.size <= 8 for packet in packets))
    )
    if is_untimed or has_other_packets or first.pts is None or not _are_distinct(stamps):
        stamps = _decoded_stamps(path)
        if is_untimed or not _are_distinct(stamps) or stamps != sorted(stamps):
            return len(stamps), None, np.zeros(0, np.intp)
    shown = np.sort(np.array(stamps, np.int64))
    shown = shown[shown >= (first.pts or 0)]  # frames before the first keyframe cannot be decoded
    if not len(shown):
        raise damaged(path, "it has no frame")
    # Seeking in FLV and MPEG-TS can overshoot, so they are always decoded from the start.
    keys = [packet.stamp for packet in packets if packet.is_keyframe and form not in ("flv", "mpegts")]
    return len(shown), shown, np.flatnonzero(np.isin(shown, keys))


def _are_distinct(stamps: list[Any]) -> bool:
    return len(set(stamps) - {None}) == len(stamps)


def _decoded_stamps(path: str) -> list[Any]:
    stamps: list[int | None] = []
    with opened(path) as (container, stream):
        for frame in decode(container, stream):
            if frame.is_corrupt:
                raise damaged(path, f"frame {len(stamps):,} cannot be decoded")
            stamps.append(frame.pts)
    return stamps


def _orientation(frame: "VideoFrame") -> int:
    """Return the EXIF orientation that a frame's display matrix amounts to."""
    matrix = frame.side_data.get("DISPLAYMATRIX")
    if matrix is None:
        return 1
    # A stored point (x, y) is shown at (a x + c y, b x + d y).
    a, b, _, c, d = np.frombuffer(bytes(matrix), np.int32)[:5].tolist()
    turn = (b < 0, c < 0, True) if abs(b) > abs(a) else (a < 0, d < 0, False)
    return next(orientation for orientation, known in TURNS.items() if known == turn)
