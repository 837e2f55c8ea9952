"""Low- and high-resolution image pairs."""

from taskzoo.datamodules.sr.batch import SharpenedBatch, SuperResolutionBatch, UpscaleBatch
from taskzoo.datamodules.sr.module import SuperResolutionData

__all__ = ["SharpenedBatch", "SuperResolutionBatch", "SuperResolutionData", "UpscaleBatch"]
