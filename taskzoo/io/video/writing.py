"""Writes an H.264 video frame by frame, with the timing, colours and sound of the video that it was made from."""

import contextlib
from collections.abc import Iterable
from fractions import Fraction
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from taskzoo.errors import import_extra
from taskzoo.io.files import atomic_write
from taskzoo.io.images import Pixels, with_channels
from taskzoo.io.video.probing import BT709, BT2020, Colours, probe_video
from taskzoo.io.video.sound import SoundTracks

if TYPE_CHECKING:
    from av import VideoStream
    from av.container import OutputContainer

_TICK = Fraction(1, 90_000)


class VideoWriter:
    """Writes frames (H x W x 1 or 3, of 8 or 16 bits) as an MP4 file, which is whole or absent.

    Args:
        source: A video whose times, colours, pixel aspect and sound are kept.
        rate: Frames a second, if there is no `source`.
        crf: x264's loss of quality, from 0 for none. At 17 it is hard to see.
        numbers: The frames of `source` that will be written. None is all.
    """

    def __init__(
        self,
        path: str | Path,
        source: str | Path | None = None,
        rate: float | Fraction = 25,
        crf: int = 17,
        numbers: range | None = None,
    ) -> None:
        self._av = import_extra("av", "video", f"Writing {path}")
        self._source = source
        self._info = probe_video(source) if source else None
        self._numbers = numbers or range(self._info.frames if self._info else 0)
        self._rate = (
            self._info.rate / self._numbers.step if self._info else Fraction(rate).limit_denominator(1001)
        )
        self._crf = crf
        colours = self._info.colours if self._info else Colours()
        # BT.601 becomes BT.709, which players that ignore the tags assume once a small video is enlarged.
        self._colours = colours._replace(matrix=BT2020 if colours.matrix == BT2020 else BT709)
        self._count = 0
        self._sound: SoundTracks | None = None
        self._converter = self._av.video.reformatter.VideoReformatter()
        with contextlib.ExitStack() as files:
            temporary = files.enter_context(atomic_write(path, durable=False))
            file = files.enter_context(temporary.open("wb"))
            self._output = files.enter_context(self._av.open(file, "w", format="mp4"))
            self._files = files.pop_all()

    def write(self, pixels: Pixels) -> None:
        if not self._count:
            self._add_streams(pixels)
        if self._info:
            seconds = float(
                self._info.seconds[self._numbers[self._count]] - self._info.seconds[self._numbers[0]]
            )
        else:
            seconds = float(self._count / self._rate)
        self._count += 1
        layout = "rgb24" if pixels.dtype == np.uint8 else "rgb48le"
        frame = self._av.VideoFrame.from_ndarray(np.ascontiguousarray(with_channels(pixels, 3)), layout)
        matrix = "BT2020" if self._colours.matrix == BT2020 else "ITU709"
        frame = self._converter.reformat(
            frame, format=self._stream.pix_fmt, dst_colorspace=matrix, dst_color_range="MPEG", threads=1
        )
        frame.pts = round(seconds / _TICK)
        frame.time_base = _TICK
        self._output.mux(self._stream.encode(frame))
        if self._sound:
            self._sound.copy_until(seconds)

    def _add_streams(self, first: Pixels) -> None:
        self._stream = _add_pictures(self._output, first, self._rate, self._crf, self._colours)
        if self._source and self._info:
            self._stream.codec_context.sample_aspect_ratio = self._info.pixel_aspect
            self._sound = SoundTracks(self._source, self._output, self._numbers)

    def finish(self) -> None:
        """Give the file its name."""
        with self._files:
            self._output.mux(self._stream.encode())
            if self._sound:
                self._sound.finish()

    def discard(self) -> None:
        """Remove the unfinished file, which `atomic_write` does at an error."""
        with contextlib.suppress(OSError), self._files:
            raise InterruptedError

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error: object, *_: object) -> None:
        if error:
            self.discard()
        else:
            self.finish()


def write_video(path: str | Path, frames: Iterable[Pixels], *arguments: Any, **keywords: Any) -> None:
    """Write all `frames` with a `VideoWriter` of these arguments."""
    with VideoWriter(path, *arguments, **keywords) as video:
        for pixels in frames:
            video.write(pixels)


def _add_pictures(
    output: "OutputContainer", first: Pixels, rate: Fraction, crf: int, colours: Colours
) -> "VideoStream":
    # Without B-frames the file's duration is right for uneven times too.
    options = {"crf": str(crf), "preset": "veryfast", "bf": "0"}
    # x264's rate control for AVX-512 depends on what the memory held before, so that two runs would differ.
    stream: Any = output.add_stream("libx264", rate, options | {"x264-params": "cpu-independent=1"})
    stream.height, stream.width = first.shape[:2]
    # 4:2:0 plays everywhere, but needs even sides.
    chroma = "yuv444p" if stream.height % 2 or stream.width % 2 else "yuv420p"
    stream.pix_fmt = chroma if first.dtype == np.uint8 else f"{chroma}10le"
    stream.codec_context.time_base = _TICK
    stream.codec_context.colorspace = colours.matrix
    stream.codec_context.color_primaries = colours.primaries
    stream.codec_context.color_trc = colours.curve
    stream.codec_context.color_range = 1  # limited
    stream.thread_count = 1  # the file is then the same on any machine
    return stream  # type: ignore[no-any-return]
