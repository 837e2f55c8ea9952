"""The UNet of DDPM, and the published files that hold one."""

from taskzoo.models.unet.network import UNet

__all__ = ["UNet"]
