"""Low- and high-resolution image pairs."""

from taskzoo.datamodules.sr.module import SuperResolutionBatch, SuperResolutionData, UpscaleBatch

__all__ = ["SuperResolutionBatch", "SuperResolutionData", "UpscaleBatch"]
