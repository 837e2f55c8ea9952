"""Distances between images in the features of a frozen network."""

import torch
from torch import Tensor, nn


class FeatureDistance(nn.Module):
    """Gives one distance for each pair of RGB images in -1..1. No gradient reaches the target."""

    def extract(self, image: Tensor) -> list[Tensor]:
        """Return what is compared, so that a target that stays the same is run only once."""
        raise NotImplementedError

    def compare(self, features: list[Tensor], wanted: list[Tensor]) -> Tensor:
        """Return 1 minus the cosine, for networks that give one unit vector."""
        return 1 - (features[0] * wanted[0]).sum(1)

    def forward(self, prediction: Tensor, target: Tensor) -> Tensor:
        with torch.no_grad():
            wanted = self.extract(target)
        return self.compare(self.extract(prediction), wanted)
