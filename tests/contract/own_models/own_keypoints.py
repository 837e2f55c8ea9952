"""A user's keypoints model, which gives one tensor of heatmaps at stride 4."""

from torch import nn


class OwnModel(nn.Module):
    def __init__(self, keypoint_count, in_channels=3):
        super().__init__()
        self.look = nn.Conv2d(in_channels, 12, 8, stride=4, padding=2)
        self.point = nn.Conv2d(12, keypoint_count, 3, padding=1)

    def forward(self, image):
        return self.point(self.look(image).relu()).sigmoid()
