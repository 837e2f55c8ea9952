"""Landmarks, contours and lengths from heatmaps."""

from taskzoo.tasks.keypoints.task import Keypoints

__all__ = ["Keypoints"]
