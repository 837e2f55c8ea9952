"""Reads a video's frames, upright and by number, and writes videos as their frames come. It needs the `video` extra."""

from taskzoo.io.kinds import VIDEO_SUFFIXES
from taskzoo.io.video.probing import VideoInfo, is_video, probe_video
from taskzoo.io.video.reading import read_frame, read_frames
from taskzoo.io.video.writing import VideoWriter, write_video

__all__ = [
    "VIDEO_SUFFIXES",
    "VideoInfo",
    "VideoWriter",
    "is_video",
    "probe_video",
    "read_frame",
    "read_frames",
    "write_video",
]
