"""GAN inversion: an encoder into the W+ space of a frozen StyleGAN2."""

from taskzoo.tasks.inversion.task import Inversion

__all__ = ["Inversion"]
