"""Image generation by denoising diffusion."""

from taskzoo.tasks.diffusion.task import Diffusion

__all__ = ["Diffusion"]
