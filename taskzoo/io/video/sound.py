"""Carries a video's sound into an MP4 file: copied, converted, or else left out with a warning."""

import contextlib
import io
import logging
import math
from collections.abc import Iterator
from fractions import Fraction
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING, Any

from taskzoo.io.video.opening import opened
from taskzoo.io.video.probing import probe_video

if TYPE_CHECKING:
    from av import AudioStream
    from av.container import OutputContainer

log = logging.getLogger(__name__)

#: Sound in these codecs is copied as it is. Any other becomes AAC, which every player of MP4 knows.
_COPIED = ("aac", "mp3", "mp3float", "ac3", "eac3", "alac")
_TRIED_PACKETS = 4


class _Track:
    """One track of the output, timed from `start`. It is AAC in this `layout` of channels, or without one a copy."""

    def __init__(
        self, output: "OutputContainer", source: "AudioStream", layout: str | None, start: float
    ) -> None:
        self.output = output
        self.is_copy = layout is None
        self.stream: Any = (
            output.add_stream("aac", 48_000, layout=layout)
            if layout
            else output.add_stream_from_template(source)
        )
        self.start = start
        self.position: int | None = None

    def carry(self, packet: Any, earliest: float = -math.inf) -> float:
        """Write what a packet holds from the second `earliest` on, and return the time that it has reached."""
        seconds = -math.inf
        for piece in self._copied(packet) if self.is_copy else self._decoded(packet):
            seconds = float(piece.pts * piece.time_base)
            if seconds >= earliest:
                self.output.mux(piece if self.is_copy else self.stream.encode(piece))
        return seconds

    def _copied(self, packet: Any) -> Iterator[Any]:
        if packet.size and packet.pts is not None:
            packet.pts = packet.dts = packet.pts - round(self.start / packet.time_base)
            packet.stream = self.stream
            yield packet

    def _decoded(self, packet: Any) -> Iterator[Any]:
        # Counting samples keeps the sound even where its stamps are coarse.
        for frame in packet.decode():
            if self.position is None:
                self.position = round(((frame.time or 0) - self.start) * frame.sample_rate)
            frame.pts = self.position
            frame.time_base = Fraction(1, frame.sample_rate)
            self.position += frame.samples
            yield frame

    def finish(self) -> None:
        if not self.is_copy:
            self.output.mux(self.stream.encode())


class SoundTracks:
    """Writes a source's sound in step with the frames `numbers`, so that the muxer holds little of either."""

    def __init__(self, source: str | Path, output: "OutputContainer", numbers: range) -> None:
        self.source = source
        info = probe_video(source)
        skipped = float(info.seconds[numbers[0]])
        after = numbers[-1] + numbers.step
        # The sound of a part of the video is cut to that part.
        self.earliest = 0 if skipped else -math.inf
        self.end = float(info.seconds[after]) - skipped if after < info.frames else math.inf
        self.tracks: dict[int, _Track] = {}
        with opened(source) as (container, _):
            for track in container.streams.audio:
                for layout in _layouts(track, container.format.name):
                    if _works(source, track.index, layout):
                        self.tracks[track.index] = _Track(output, track, layout, info.start + skipped)
                        break
                else:
                    log.warning(
                        "%s: FFmpeg cannot convert its sound track %d, which is left out.",
                        source,
                        track.index,
                    )
        self.coming = self._carry() if self.tracks else iter(())
        self.reached = -math.inf

    def _carry(self) -> Iterator[float]:
        """Write one packet after another, and yield the time of each."""
        from av import FFmpegError

        going = dict(self.tracks)
        with opened(self.source) as (container, _):
            for packet in container.demux(*(container.streams[index] for index in going)):
                if (index := packet.stream.index) not in going:
                    continue
                try:
                    yield going[index].carry(packet, self.earliest)
                except (FFmpegError, ValueError):
                    del going[index]
                    log.warning(
                        "%s: its sound track %d is damaged or changes its form after %.1f seconds, and ends there.",
                        *(self.source, index, max(self.reached, 0)),
                    )

    def copy_until(self, seconds: float) -> None:
        while self.reached < seconds and (reached := next(self.coming, None)) is not None:
            self.reached = max(self.reached, reached)

    def finish(self) -> None:
        self.copy_until(self.end)
        for track in self.tracks.values():
            track.finish()


def _layouts(track: "AudioStream", form: str) -> list[str | None]:
    """Return the ways to carry a track, the most faithful first. `6c` is the usual layout of six channels."""
    if track.codec_context is None:
        return []
    copy = [None] if track.codec_context.name in _COPIED and form != "avi" else []
    return [*copy, track.layout.name, f"{track.layout.nb_channels}c", "stereo"]


def _works(source: str | Path, index: int, layout: str | None) -> bool:
    """Try a track's start in memory, since a track that MP4 or AAC refuses would spoil the whole file."""
    import av

    with (
        opened(source) as (container, _),
        contextlib.suppress(av.FFmpegError, ValueError),
        av.open(io.BytesIO(), "w", format="mp4") as output,
    ):
        stream: Any = container.streams[index]
        track = _Track(output, stream, layout, 0)
        output.start_encoding()
        for packet in islice(container.demux(stream), _TRIED_PACKETS):
            track.carry(packet)
        track.finish()
        return True
    return False
