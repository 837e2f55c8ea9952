"""Images with landmark and contour labels, in Unity's and COCO's formats."""

from taskzoo.datamodules.keypoints.module import KeypointData

__all__ = ["KeypointData"]
