"""A user's encoder, with no average code and no attribute that states its shape."""

from torch import nn


class OwnModel(nn.Module):
    def __init__(self, n_styles, style_dim):
        super().__init__()
        self.look = nn.Conv2d(3, 12, 4, stride=4)
        self.guess = nn.Sequential(
            nn.Linear(12, n_styles * style_dim), nn.Unflatten(1, (n_styles, style_dim))
        )

    def forward(self, image):
        return self.guess(self.look(image).relu().mean((2, 3)))
