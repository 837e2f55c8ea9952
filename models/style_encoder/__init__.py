"""The encoders pSp, e4e and ReStyle, their published checkpoints, and the pretrained trunks that they start from."""

from taskzoo.models.style_encoder.e4e import E4E
from taskzoo.models.style_encoder.network import StyleEncoder
from taskzoo.models.style_encoder.restyle import ReStyle

__all__ = ["E4E", "ReStyle", "StyleEncoder"]
