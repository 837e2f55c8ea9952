"""FlowNetS with BatchNorm, under WindFlow's tensor names."""

from collections.abc import Mapping
from typing import Annotated

import torch
from pydantic import Field
from torch import Tensor, nn
from torch.nn import functional

from taskzoo.core.arguments import RemembersArguments
from taskzoo.core.bounds import MAX_WIDTH, Width, bounded
from taskzoo.models.flow_output import FlowOutput
from taskzoo.models.flow_pyramid import cropped, enlarged, padded, pyramid_output
from taskzoo.models.flownet import pretrained
from taskzoo.models.folding import conv_norm
from taskzoo.models.stems import adapt_stems

SLOPE = 0.1
#: Each encoder stage's name, width as a multiple of `width`, kernel and stride.
ENCODER = (
    ("conv1", 1, 7, 2),
    ("conv2", 2, 5, 2),
    ("conv3", 4, 5, 2),
    ("conv3_1", 4, 3, 1),
    ("conv4", 8, 3, 2),
    ("conv4_1", 8, 3, 1),
    ("conv5", 8, 3, 2),
    ("conv5_1", 8, 3, 1),
    ("conv6", 16, 3, 2),
    ("conv6_1", 16, 3, 1),
)
#: Each decoder level, the encoder stage that it joins, and its own width as a multiple of `width`.
DECODER = ((5, "conv5_1", 8), (4, "conv4_1", 4), (3, "conv3_1", 2), (2, "conv2", 1))


class Stage(nn.Sequential):
    """Convolution, BatchNorm and leaky ReLU."""

    def __init__(self, inputs: int, outputs: int, kernel: int, stride: int) -> None:
        conv = nn.Conv2d(inputs, outputs, kernel, stride, padding=kernel // 2, bias=False)
        super().__init__(conv, nn.BatchNorm2d(outputs))

    def forward(self, features: Tensor) -> Tensor:
        conv, norm = self
        return functional.leaky_relu(conv_norm(conv, norm, features), SLOPE, inplace=True)


class FlowNetS(nn.Module, RemembersArguments):
    """Flow in pixels (x, then y) from `first` to `second`, which are in 0..1 and of any size.

    Args:
        channels: The channels of each frame.
        width: The channels of the first convolution. All other widths are multiples of it.
    """

    @bounded("model")
    def __init__(
        self, channels: Width = 3, width: Annotated[int, Field(ge=1, le=MAX_WIDTH // 16)] = 64
    ) -> None:
        super().__init__()
        self.channels = channels
        inputs = 2 * channels
        widths = {}
        for name, multiple, kernel, stride in ENCODER:
            self.add_module(name, Stage(inputs, multiple * width, kernel, stride))
            inputs = multiple * width
            widths[name] = inputs
        self.predict_flow6 = nn.Conv2d(inputs, 2, 3, padding=1)
        for level, skip, multiple in DECODER:
            deconv = nn.ConvTranspose2d(inputs, multiple * width, 4, 2, 1)
            inputs = widths[skip] + multiple * width + 2
            self.add_module(f"deconv{level}", nn.Sequential(deconv, nn.LeakyReLU(SLOPE, inplace=True)))
            self.add_module(_upsampler(level), nn.ConvTranspose2d(2, 2, 4, 2, 1, bias=False))
            self.add_module(f"predict_flow{level}", nn.Conv2d(inputs, 2, 3, padding=1))
        for module in self.modules():
            if isinstance(module, nn.Conv2d | nn.ConvTranspose2d):
                nn.init.xavier_uniform_(module.weight)
                if module.bias is not None:
                    nn.init.uniform_(module.bias)

    def blocks(self) -> list[nn.Module]:
        return [self.get_submodule(name) for name, *_ in ENCODER]

    def adapt_weights(self, state: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """Fit weights that were trained on another number of channels to this model's."""
        return adapt_stems(state, [pretrained.STEM], self.channels, frames=2)

    def staged_flow(self, first: Tensor, second: Tensor) -> FlowOutput:
        """Return the final flow with its five scales."""
        return pyramid_output(self(first, second, all_outputs=True), first)

    def forward(self, first: Tensor, second: Tensor, all_outputs: bool = False) -> Tensor | list[Tensor]:
        """Return the flow or, with `all_outputs`, its five scales, finest first.

        Those cover the input as padded below and to the right, and their values are full-size pixels.
        """
        # To learn, BatchNorm needs more than one value at the coarsest level.
        features = padded(torch.cat([first, second], 1), least_cells=2 if self.training else 1)
        features = features.contiguous(memory_format=torch.channels_last)
        encoded = {}
        for name, *_ in ENCODER:
            features = self.get_submodule(name)(features)
            encoded[name] = features
        flows = [self.predict_flow6(features)]
        for level, skip, _ in DECODER:
            decoded = self.get_submodule(f"deconv{level}")(features)
            features = torch.cat([encoded[skip], decoded, self.get_submodule(_upsampler(level))(flows[0])], 1)
            flows.insert(0, self.get_submodule(f"predict_flow{level}")(features))
        if all_outputs:
            return [flow.float() for flow in flows]
        return cropped(enlarged(flows[0].float()), first)


def _upsampler(level: int) -> str:
    return f"upsampled_flow{level + 1}_to_{level}"
