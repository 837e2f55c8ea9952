"""Images for diffusion: folders, torchvision's data sets and the bundled digits."""

from taskzoo.datamodules.diffusion.batch import DiffusionBatch, EditRequest, SampleRequest
from taskzoo.datamodules.diffusion.module import DiffusionData

__all__ = ["DiffusionBatch", "DiffusionData", "EditRequest", "SampleRequest"]
