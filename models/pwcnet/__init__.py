"""PWC-Net (Sun et al., CVPR 2018)."""

from taskzoo.models.pwcnet.network import PWCNet

__all__ = ["PWCNet"]
