"""A user's denoiser, with or without classes."""

from torch import nn


class OwnModel(nn.Module):
    def __init__(self, channels, num_classes=0):
        super().__init__()
        self.look = nn.Conv2d(channels, 12, 3, padding=1)
        self.hint = nn.Embedding(num_classes + 1, 12) if num_classes else None
        self.guess = nn.Conv2d(12, channels, 3, padding=1)

    def forward(self, noisy, time, labels=None):
        features = self.look(noisy) + time.view(noisy.shape[0], 1, 1, 1) / 1000
        if labels is not None:
            features = features + self.hint(labels)[:, :, None, None]
        return self.guess(features.relu())
