"""Writes small videos with PyAV alone, as cameras and editors do."""

from fractions import Fraction

import av
import numpy as np


def moving_frames(count=30, height=32, width=48):
    """Smooth frames, each far from every other: a bright square moves over a colour that changes."""
    frames = np.empty((count, height, width, 3), np.uint8)
    for number, frame in enumerate(frames):
        frame[:] = (40 + number * 5 % 170, 200 - number * 3 % 150, 90)
        left = number % (width - 8)
        frame[4:12, left : left + 8] = 230
    return frames


def save_video(
    path,
    frames,
    codec="libx264",
    layout="yuv420p",
    rate=10,
    ticks=None,
    sound=None,
    options=None,
    codec_options=None,
    sound_form=(48_000, "mono"),
    **settings,
):
    """`ticks` are the frames' times in 1/rate s, `sound` is a codec, and `settings` go to `set_display_rotation`."""
    with open(path, "wb") as file, av.open(file, "w", options=options) as output:
        stream = output.add_stream(codec, rate, codec_options)
        stream.height, stream.width = frames[0].shape[:2]
        stream.pix_fmt = layout
        stream.thread_count = 1
        stream.gop_size = 7
        stream.bit_rate = 2_000_000
        if codec.startswith("mpeg"):
            stream.max_b_frames = 2
        if codec == "libx264":  # or the file can differ from run to run on AVX-512
            stream.options = {"x264-params": "cpu-independent=1", **stream.options}
        if codec == "libx265":  # the assembly code of its cutree writes past the buffers of so small a frame
            stream.options = {"x265-params": "cutree=0:log-level=error"}
        if settings:
            stream.set_display_rotation(**settings)
        track = output.add_stream(sound, sound_form[0], layout=sound_form[1]) if sound else None
        for number, pixels in enumerate(frames):
            frame = av.VideoFrame.from_ndarray(pixels, "rgb24" if pixels.dtype == np.uint8 else "rgb48le")
            frame.pts = number if ticks is None else ticks[number]
            frame.time_base = 1 / Fraction(rate)
            output.mux(stream.encode(frame))
        output.mux(stream.encode())
        if track:
            tone = np.sin(np.arange(int(48_000 * len(frames) / rate)) * 2 * np.pi * 440 / 48_000) / 2
            wave = av.AudioFrame.from_ndarray(tone[None].astype(np.float32), "fltp", "mono")
            wave.sample_rate = 48_000
            wave.pts = 0
            output.mux(track.encode(wave) + track.encode())
    return path
