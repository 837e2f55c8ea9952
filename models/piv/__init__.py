"""Particle image velocimetry: a network, and the classical method that it has to beat."""

from taskzoo.models.piv.cross_correlation import CrossCorrelation
from taskzoo.models.piv.network import PIVNet

__all__ = ["CrossCorrelation", "PIVNet"]
