"""Images for diffusion: folders, torchvision's data sets and the bundled digits."""

from taskzoo.datamodules.diffusion.module import DiffusionData

__all__ = ["DiffusionData"]
