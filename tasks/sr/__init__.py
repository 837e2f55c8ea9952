"""Single-image super-resolution."""

from taskzoo.tasks.sr.task import SuperResolution
from taskzoo.tasks.sr.writer import Upscaled

__all__ = ["SuperResolution", "Upscaled"]
