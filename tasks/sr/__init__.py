"""Single-image super-resolution."""

from taskzoo.tasks.sr.task import SuperResolution
from taskzoo.tasks.sr.writer import Upscaled, UpscaledVideos

__all__ = ["SuperResolution", "Upscaled", "UpscaledVideos"]
