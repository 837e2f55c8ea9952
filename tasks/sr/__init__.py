"""Single-image super-resolution."""

from taskzoo.tasks.sr.task import SuperResolution
from taskzoo.tasks.sr.writer import UpscaledVideos

__all__ = ["SuperResolution", "UpscaledVideos"]
