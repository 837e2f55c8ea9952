"""Images with landmark and contour labels, as the usual annotation tools save them."""

from taskzoo.datamodules.keypoints.module import KeypointData

__all__ = ["KeypointData"]
