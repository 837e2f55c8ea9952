"""One refinement of RAFT: look up the correlation, update the hidden state, upsample the flow."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional
from torchvision.models.optical_flow.raft import FlowHead, MaskPredictor, MotionEncoder

from taskzoo.models.deterministic import gather_windows, needs_stand_in


class Correlation:
    """The all-pairs similarity of two feature maps at several scales, in float32 under autocast too."""

    def __init__(self, first: Tensor, second: Tensor, levels: int, radius: int) -> None:
        _, channels, height, width = first.shape
        device = first.device
        steps = torch.arange(-radius, radius + 1, device=device, dtype=torch.float32)
        # Published weights expect the x offset as the slow index.
        window = torch.stack(torch.meshgrid(steps, steps, indexing="ij"), -1)
        rows, columns = torch.meshgrid(
            torch.arange(height, device=device), torch.arange(width, device=device), indexing="ij"
        )
        self.pixels = torch.stack([columns, rows], -1).float()
        self.radius = radius
        self.offsets = window.flatten(0, 1)
        self.levels: list[tuple[Tensor, Tensor, Tensor]] = []
        queries = first.float().flatten(2).mT / math.sqrt(channels)
        keys = second.float()
        for level in range(levels):
            # Pooling the features equals pooling the volume, which is far larger.
            keys = functional.avg_pool2d(keys, 2) if level else keys
            with torch.autocast(device.type, enabled=False):
                volume = (queries @ keys.flatten(2)).view(-1, 1, *keys.shape[2:])
            # grid_sample's coordinates run from -1 to 1 between the outer edges.
            step = 2 / torch.stack([steps.new_full((), keys.shape[axis]) for axis in (3, 2)])
            self.levels.append((volume, step / 2**level, (window + 0.5) * step - 1))

    def look_up(self, flow: Tensor) -> Tensor:
        """Return the similarities in a window around where `flow` leads each pixel."""
        batch, _, height, width = flow.shape
        targets = (self.pixels + flow.permute(0, 2, 3, 1)).reshape(-1, 1, 1, 2)
        windows = []
        for level, (volume, scale, window) in enumerate(self.levels):
            if needs_stand_in(volume):
                found = gather_windows(volume[:, 0], targets[:, 0, 0] / 2**level, self.radius)
            else:
                found = functional.grid_sample(volume, targets * scale + window, align_corners=False)
            windows.append(found.flatten(1))
        return torch.cat(windows, 1).view(batch, height, width, -1).permute(0, 3, 1, 2)

    def soft_maximum(self, similarities: Tensor) -> Tensor:
        """Return the expected offset of the match within `look_up`'s finest window."""
        weights = similarities.permute(0, 2, 3, 1)[..., : len(self.offsets)].softmax(-1)
        with torch.autocast(weights.device.type, enabled=False):
            return (weights @ self.offsets).permute(0, 3, 1, 2)


def gru_conv(inputs: int, outputs: int, kernel: Sequence[int], whole_inputs: int, bias: bool) -> nn.Conv2d:
    """Return some input channels of a convolution over `whole_inputs`, initialised as the whole would be."""
    rows, columns = kernel
    conv = nn.Conv2d(inputs, outputs, (rows, columns), padding=(rows // 2, columns // 2), bias=bias)
    bound = 1 / math.sqrt(whole_inputs * rows * columns)
    for parameter in conv.parameters():
        nn.init.uniform_(parameter, -bound, bound)
    return conv


class ConvGRU(nn.Module):
    """A convolutional GRU.

    The context is the same in every iteration, so its share of the gates is computed once and passed in.
    """

    def __init__(self, hidden: int, motion: int, context: int, kernel: Sequence[int]) -> None:
        super().__init__()
        self.gates = gru_conv(hidden + motion, 2 * hidden, kernel, hidden + motion + context, bias=False)
        self.candidate = gru_conv(hidden + motion, hidden, kernel, hidden + motion + context, bias=False)

    def forward(self, hidden: Tensor, motion: Tensor, to_gates: Tensor, to_candidate: Tensor) -> Tensor:
        update, reset = (self.gates(torch.cat([hidden, motion], 1)) + to_gates).sigmoid_().chunk(2, 1)
        candidate = (self.candidate(torch.cat([reset * hidden, motion], 1)) + to_candidate).tanh_()
        return torch.addcmul(hidden, update, candidate - hidden)


class Update(nn.Module):
    """Gives the next hidden state and the change of flow."""

    def __init__(self, motion_encoder: MotionEncoder, grus: Sequence[ConvGRU], flow_head: FlowHead) -> None:
        super().__init__()
        self.motion_encoder = motion_encoder
        self.grus = nn.ModuleList(grus)
        self.flow_head = flow_head

    def forward(
        self, hidden: Tensor, flow: Tensor, similarities: Tensor, *context_shares: Tensor
    ) -> tuple[Tensor, Tensor]:
        # Under autocast a float32 flow would widen every tensor that it is joined to.
        motion = self.motion_encoder(flow.to(hidden.dtype), similarities)
        for index, gru in enumerate(self.grus):
            hidden = gru(hidden, motion, *context_shares[2 * index : 2 * index + 2])
        return hidden, self.flow_head(hidden)


class ConvexUpsampler(nn.Module):
    """Makes each fine pixel a learned convex combination of its 3 x 3 coarse neighbours."""

    def __init__(self, hidden: int, width: int, stride: int) -> None:
        super().__init__()
        self.stride = stride
        self.mask_predictor = MaskPredictor(in_channels=hidden, hidden_size=width)
        self.mask_predictor.conv = nn.Conv2d(width, 9 * stride**2, 1)

    def forward(self, coarse: Tensor, hidden: Tensor) -> Tensor:
        batch, channels, height, width = coarse.shape
        stride = self.stride
        logits = self.mask_predictor(hidden).permute(0, 2, 3, 1).reshape(batch, height, width, 9, -1)
        centre = coarse.permute(0, 2, 3, 1)
        padded = functional.pad(centre, (0, 0, 1, 1, 1, 1))
        shifted = [padded[:, y : y + height, x : x + width] for y in range(3) for x in range(3)]
        # Mixing differences keeps long flow accurate where matrix products are rounded, as with TF32.
        differences = torch.stack(shifted, 4) - centre[..., None]
        with torch.autocast(coarse.device.type, enabled=False):
            fine: Tensor = differences @ logits.float().softmax(3) + centre[..., None]
        fine = fine.view(batch, height, width, channels, stride, stride).permute(0, 3, 1, 4, 2, 5)
        return fine.reshape(batch, channels, height * stride, width * stride)


def upsample(coarse: Tensor, hidden: Tensor, upsampler: ConvexUpsampler | None, stride: int) -> Tensor:
    """Enlarge maps `stride` times, bilinearly where there is no learned `upsampler`. Values keep their scale."""
    if upsampler is not None:
        fine: Tensor = upsampler(coarse, hidden)
        return fine
    size = [stride * side for side in coarse.shape[2:]]
    return functional.interpolate(coarse.contiguous(), size, mode="bilinear", align_corners=True)
