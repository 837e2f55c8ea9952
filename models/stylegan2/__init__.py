"""StyleGAN2's generator in plain PyTorch, and the files that hold one."""

from taskzoo.models.stylegan2.generator import StyleGAN2

__all__ = ["StyleGAN2"]
