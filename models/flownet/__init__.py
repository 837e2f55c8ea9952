"""FlowNetS (Dosovitskiy et al., ICCV 2015)."""

from taskzoo.models.flownet.network import FlowNetS

__all__ = ["FlowNetS"]
