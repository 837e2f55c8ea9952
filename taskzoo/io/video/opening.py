"""Opens a video with FFmpeg and decodes it, and turns FFmpeg's failures into messages that name the cause."""

import contextlib
import errno
import os
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

from taskzoo.errors import DataError, import_extra
from taskzoo.io.files import name_impostor, unreadable
from taskzoo.io.kinds import START_BYTES, name_format
from taskzoo.io.limits import check_pixels

if TYPE_CHECKING:
    from av import VideoFrame, VideoStream
    from av.container import InputContainer

#: FFmpeg's names for frames without a container, which have neither time stamps nor a stated length.
RAW_STREAMS = ("h264", "hevc", "vvc", "h263", "m4v", "mpegvideo", "mjpeg", "obu", "av1", "vc1")
# FFmpeg goes by a file's contents, and a playlist under any name would have it open other files or addresses.
_FORMATS = (
    *("mov", "matroska", "avi", "mpeg", "mpegts", "asf", "flv", "ogg", "yuv4mpegpipe"),
    *("mxf", "nut", "ivf", "dv", "rm", "wtv", "dhav", "cine", "ser", "mpjpeg", *RAW_STREAMS),
)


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
    kind = name_format(start)
    # Motion JPEG begins as a single JPEG image does, so only the suffix tells them apart.
    form = "mjpeg" if kind == "a JPEG image" and str(path).lower().endswith((".mjpeg", ".mjpg")) else None
    try:
        options = {"format_whitelist": ",".join(_FORMATS)}
        container = av.open(f"file:{os.path.abspath(path)}", "r", form, options, metadata_errors="replace")
    except av.FFmpegError as error:
        if kind and "video" not in kind:
            raise DataError(f"{path}: it is {kind}, not a video. Correct its name.") from None
        if error.errno == errno.EINVAL and kind != "a video":  # it is not among the formats
            raise DataError(
                f"{path}: it is a playlist or a format that is not read. Export it as MP4."
            ) from None
        raise damaged(path, error.strerror) from None
    with container:
        stream = container.streams.best("video")
        if stream is None or is_cover(stream):
            raise DataError(f"{path}: it holds no moving picture. Name a file that does.")
        if stream.codec_context is None:
            raise DataError(f"{path}: FFmpeg has no decoder for its codec. Export it as H.264.")
        check_pixels(path, stream.height, stream.width)
        stream.thread_count = 1  # loader workers are the parallelism, and threads do not survive their fork
        try:
            yield container, stream
        except av.error.PatchWelcomeError:
            raise DataError(f"{path}: FFmpeg lacks a feature of its codec. Export it as H.264.") from None
        except av.FFmpegError as error:
            raise damaged(path, error.strerror) from None


def is_cover(stream: "VideoStream") -> bool:
    """Tell whether a track is a still that stands for the file."""
    return bool(stream.disposition & type(stream.disposition).attached_pic)


def decode(container: "InputContainer", stream: "VideoStream") -> Iterator["VideoFrame"]:
    """Yield the frames as a player shows them: a recording that joined a stream begins at its first keyframe."""
    from av import FFmpegError

    has_begun = False
    for packet in container.demux(stream):
        has_begun = has_begun or packet.is_keyframe
        try:
            frames = stream.decode(packet)
        except FFmpegError:
            if has_begun:
                raise
        else:
            has_begun = has_begun or bool(frames)
            yield from frames
