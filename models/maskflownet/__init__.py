"""MaskFlowNet (Zhao et al., CVPR 2020)."""

from taskzoo.models.maskflownet.network import MaskFlowNet

__all__ = ["MaskFlowNet"]
