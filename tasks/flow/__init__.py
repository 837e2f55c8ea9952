"""Optical flow, and winds from pairs of humidity images."""

from taskzoo.tasks.flow.task import OpticalFlow

__all__ = ["OpticalFlow"]
