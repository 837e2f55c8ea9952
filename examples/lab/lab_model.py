"""A lab's own upscaler and loss. Neither knows of taskzoo."""

from torch import Tensor, nn


class SubPixelNet(nn.Module):
    def __init__(self, scale: int, width: int, activation: nn.Module) -> None:
        super().__init__()
        self.scale = scale
        self.body = nn.Sequential(
            nn.Conv2d(3, width, 3, padding=1), activation, nn.Conv2d(width, width, 3, padding=1), activation
        )
        self.head = nn.Sequential(nn.Conv2d(width, 3 * scale**2, 3, padding=1), nn.PixelShuffle(scale))

    def forward(self, image: Tensor) -> Tensor:
        smooth: Tensor = nn.functional.interpolate(image, scale_factor=self.scale, mode="bilinear")
        return smooth + self.head(self.body(image))


def edge_loss(prediction: Tensor, target: Tensor) -> Tensor:
    """The mean error of the differences between neighbouring pixels."""
    error = prediction - target
    return error.diff(dim=-1).abs().mean() + error.diff(dim=-2).abs().mean()
