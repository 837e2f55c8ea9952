"""Single-image super-resolution."""

from taskzoo.tasks.sr.noise2void import Noise2Void
from taskzoo.tasks.sr.task import SuperResolution
from taskzoo.tasks.sr.writer import UpscaledVideos

__all__ = ["Noise2Void", "SuperResolution", "UpscaledVideos"]
