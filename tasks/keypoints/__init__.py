"""Landmarks, contours and lengths from heatmaps."""

from taskzoo.tasks.keypoints.prediction import Curve, KeypointPrediction
from taskzoo.tasks.keypoints.task import Keypoints

__all__ = ["Curve", "KeypointPrediction", "Keypoints"]
