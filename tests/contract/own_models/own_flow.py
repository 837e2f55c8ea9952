"""A flow model with nothing but `forward`."""

import torch
from torch import nn


class OwnModel(nn.Module):
    def __init__(self, channels=3):
        super().__init__()
        self.layers = nn.Sequential(
            nn.Conv2d(2 * channels, 8, 3, padding=1), nn.ReLU(), nn.Conv2d(8, 2, 3, padding=1)
        )

    def forward(self, first, second):
        return self.layers(torch.cat([first, second], 1))
