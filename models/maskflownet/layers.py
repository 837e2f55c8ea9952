"""What MaskFlowNet adds to PWC-Net's layers."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from taskzoo.models.warping import destinations, sample


class WarpingConv(nn.Module):
    """A 3 x 3 convolution whose window follows a flow: a deformable one with the same offset for every tap.

    `torchvision.ops.deform_conv2d` gives the same, but has no ONNX export and no deterministic backward pass.
    """

    def __init__(self, width: int) -> None:
        super().__init__()
        self.conv = nn.Conv2d(width, width, 3, stride=3)

    def forward(self, features: Tensor, flow: Tensor) -> Tensor:
        # The windows are laid side by side, in an image of three times the size.
        count, _, height, width = flow.shape
        x, y = destinations(flow)[:, :, :, None, :, None].unbind(1)
        taps = torch.arange(-1, 2, device=flow.device)
        positions = torch.stack(torch.broadcast_tensors(x + taps, y + taps[:, None, None]), 1)
        convolved: Tensor = self.conv(sample(features, positions.reshape(count, 2, 3 * height, 3 * width)))
        return convolved


def stretch(maps: Tensor, factor: int) -> Tensor:
    """Enlarge linearly so that pixel i lands on `factor` i, which is where a strided convolution read it."""
    height, width = (factor * side for side in maps.shape[2:])
    extended = functional.pad(maps, (0, 1, 0, 1), mode="replicate")
    larger = functional.interpolate(extended, (height + 1, width + 1), mode="bilinear", align_corners=True)
    return larger.narrow(2, 0, height).narrow(3, 0, width)
