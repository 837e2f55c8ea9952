"""A user's generator, with two styles and no noise."""

import torch
from torch import nn


class OwnModel(nn.Module):
    style_dim = 6
    n_styles = 2

    def __init__(self, image_size):
        super().__init__()
        self.mapping = nn.Linear(6, 6)
        self.paint = nn.Sequential(
            nn.Flatten(), nn.Linear(12, 3 * image_size**2), nn.Unflatten(1, (3, image_size, image_size))
        )
        self.register_buffer("latent_avg", torch.zeros(6))

    def map(self, z):
        return self.mapping(z).relu()

    def forward(self, codes):
        return self.paint(codes).tanh()
