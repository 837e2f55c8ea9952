"""Writes an H.264 video frame by frame, with the timing and sound of the video that it was made from."""

import contextlib
from collections.abc import Iterable, Iterator
from fractions import Fraction
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from taskzoo.errors import import_extra
from taskzoo.io.files import atomic_write
from taskzoo.io.images import Pixels, with_channels
from taskzoo.io.video.probing import opened, probe_video

if TYPE_CHECKING:
    from av import AudioStream, VideoStream
    from av.container import OutputContainer

_TICK = Fraction(1, 90_000)
#: Sound in these codecs is copied as it is. Any other becomes AAC, which every player of MP4 knows.
_COPIED_SOUND = ("aac", "mp3", "mp3float", "ac3", "eac3", "alac")


class VideoWriter:
    """Writes frames (H x W x 1 or 3, of 8 or 16 bits) as an MP4 file, which is whole or absent.

    Args:
        source: A video whose times, pixel aspect and sound are kept.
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
        self._count = 0
        self._sound: _SoundTracks | None = None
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
        frame = self._converter.reformat(
            frame, format=self._stream.pix_fmt, dst_colorspace="ITU709", dst_color_range="MPEG", threads=1
        )
        frame.pts = round(seconds / _TICK)
        frame.time_base = _TICK
        self._output.mux(self._stream.encode(frame))
        if self._sound:
            self._sound.copy_until(seconds)

    def _add_streams(self, first: Pixels) -> None:
        self._stream = _add_pictures(self._output, first, self._rate, self._crf)
        if self._source and self._info:
            self._stream.codec_context.sample_aspect_ratio = self._info.pixel_aspect
            self._sound = _SoundTracks(self._source, self._output, self._numbers)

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


def _add_pictures(output: "OutputContainer", first: Pixels, rate: Fraction, crf: int) -> "VideoStream":
    # Without B-frames the file's duration is right for uneven times too.
    stream: Any = output.add_stream("libx264", rate, {"crf": str(crf), "preset": "veryfast", "bf": "0"})
    stream.height, stream.width = first.shape[:2]
    # 4:2:0 plays everywhere, but needs even sides.
    chroma = "yuv444p" if stream.height % 2 or stream.width % 2 else "yuv420p"
    stream.pix_fmt = chroma if first.dtype == np.uint8 else f"{chroma}10le"
    stream.codec_context.time_base = _TICK
    stream.codec_context.colorspace = 1  # BT.709
    stream.codec_context.color_range = 1  # limited
    stream.thread_count = 1  # the file is then the same on any machine
    return stream  # type: ignore[no-any-return]


class _SoundTracks:
    """Carries a source's sound over in step with the pictures, so that the muxer holds little of either."""

    def __init__(self, source: str | Path, output: "OutputContainer", numbers: range) -> None:
        self.output = output
        info = probe_video(source)
        skipped = float(info.seconds[numbers[0]])
        after = numbers[-1] + numbers.step
        self.start = info.start + skipped
        # The sound of a part of the video is cut to that part.
        self.earliest = 0 if skipped else -np.inf
        self.end = float(info.seconds[after]) - skipped if after < info.frames else np.inf
        self.copied: dict[int, AudioStream] = {}
        self.encoded: dict[int, AudioStream] = {}
        with opened(source) as (container, _):
            for track in container.streams.audio:
                if track.codec_context.name in _COPIED_SOUND and container.format.name != "avi":
                    self.copied[track.index] = output.add_stream_from_template(track)
                else:
                    layout = {1: "mono", 2: "stereo"}.get(track.layout.nb_channels, track.layout.name)
                    self.encoded[track.index] = output.add_stream("aac", 48_000, layout=layout)
        self.coming = self._read(source) if self.copied or self.encoded else iter(())
        self.reached = -np.inf

    def _read(self, source: str | Path) -> Iterator[tuple[int, Any]]:
        """Yield each track's number with a packet to copy or a frame to encode, timed from the first picture."""
        start = self.start
        positions: dict[int, int] = {}
        with opened(source) as (container, _):
            for packet in container.demux(*container.streams.audio):
                track = packet.stream.index
                if track in self.encoded:
                    # Counting samples keeps the sound even where its stamps are coarse.
                    for frame in packet.stream.decode(packet):  # type: ignore[attr-defined]
                        begins = round(((frame.time or 0) - start) * frame.sample_rate)
                        frame.pts = positions.setdefault(track, begins)
                        frame.time_base = Fraction(1, frame.sample_rate)
                        positions[track] += frame.samples
                        yield track, frame
                elif packet.size and packet.pts is not None:
                    packet.pts -= round(start / packet.time_base)
                    packet.dts = packet.pts
                    yield track, packet

    def copy_until(self, seconds: float) -> None:
        while self.reached < seconds and (coming := next(self.coming, None)):
            track, piece = coming
            self.reached = float(piece.pts * piece.time_base)
            if self.reached < self.earliest:
                continue
            if track in self.encoded:
                self.output.mux(self.encoded[track].encode(piece))
            else:
                piece.stream = self.copied[track]
                self.output.mux(piece)

    def finish(self) -> None:
        self.copy_until(self.end)
        for track in self.encoded.values():
            self.output.mux(track.encode())
