"""Writes an H.264 video frame by frame, with the timing and sound of the video that it was made from."""

import itertools
from collections.abc import Iterable, Iterator
from fractions import Fraction
from pathlib import Path
from typing import TYPE_CHECKING, Any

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


def write_video(
    path: str | Path,
    frames: Iterable[Pixels],
    source: str | Path | None = None,
    rate: float | Fraction = 25,
    crf: int = 17,
) -> None:
    """Write `frames` (H x W x 1 or 3, of 8 or 16 bits) as an MP4 file, which is whole or absent.

    Args:
        source: A video with as many frames, whose times, pixel aspect and sound are kept.
        rate: Frames a second, if there is no `source`.
        crf: x264's loss of quality, from 0 for none. At 17 it is hard to see.
    """
    av = import_extra("av", "video", f"Writing {path}")
    info = probe_video(source) if source else None
    rate = info.rate if info else Fraction(rate).limit_denominator(1001)
    frames = iter(frames)
    first = next(frames)
    with (
        atomic_write(path, durable=False) as temporary,
        temporary.open("wb") as file,
        av.open(file, "w", format="mp4") as output,
    ):
        stream = _add_pictures(output, first, rate, crf)
        if info:
            stream.codec_context.sample_aspect_ratio = info.pixel_aspect
        tracks = _SoundTracks(source, output) if source else None
        for number, pixels in enumerate(itertools.chain([first], frames)):
            seconds = float(info.seconds[number] if info else number / rate)
            layout = "rgb24" if pixels.dtype == np.uint8 else "rgb48le"
            frame = av.VideoFrame.from_ndarray(np.ascontiguousarray(with_channels(pixels, 3)), layout)
            frame = frame.reformat(
                format=stream.pix_fmt, dst_colorspace="ITU709", dst_color_range="MPEG", threads=1
            )
            frame.pts = round(seconds / _TICK)
            frame.time_base = _TICK
            output.mux(stream.encode(frame))
            if tracks:
                tracks.copy_until(seconds)
        output.mux(stream.encode())
        if tracks:
            tracks.finish()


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

    def __init__(self, source: str | Path, output: "OutputContainer") -> None:
        self.output = output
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
        start = probe_video(source).start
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
            if track in self.encoded:
                self.output.mux(self.encoded[track].encode(piece))
            else:
                piece.stream = self.copied[track]
                self.output.mux(piece)

    def finish(self) -> None:
        self.copy_until(np.inf)
        for track in self.encoded.values():
            self.output.mux(track.encode())
