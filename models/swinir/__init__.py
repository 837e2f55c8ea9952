"""SwinIR (Liang et al. 2021)."""

from taskzoo.models.swinir.network import SwinIR

__all__ = ["SwinIR"]
