"""Low- and high-resolution image pairs."""

from taskzoo.datamodules.sr.module import SuperResolutionData

__all__ = ["SuperResolutionData"]
