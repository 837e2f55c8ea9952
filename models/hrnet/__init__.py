"""The Unity project's HRNet, and its published checkpoints."""

from taskzoo.models.hrnet.network import HRNet

__all__ = ["HRNet"]
