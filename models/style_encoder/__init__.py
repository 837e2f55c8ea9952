"""pSp's encoder, its published checkpoints, and the pretrained trunks that it can start from."""

from taskzoo.models.style_encoder.network import StyleEncoder

__all__ = ["StyleEncoder"]
