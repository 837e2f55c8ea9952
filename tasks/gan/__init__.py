"""Training a StyleGAN2 generator from a folder of images."""

from taskzoo.tasks.gan.task import GAN

__all__ = ["GAN"]
