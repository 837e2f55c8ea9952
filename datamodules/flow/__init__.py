"""Frame pairs with optical flow: the standard benchmarks, and winds on a latitude-longitude grid."""

from taskzoo.datamodules.flow.module import FlowData
from taskzoo.datamodules.flow.winds import equalise

__all__ = ["FlowData", "equalise"]
