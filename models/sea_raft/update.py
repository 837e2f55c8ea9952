"""One refinement of SEA-RAFT, which has ConvNeXt blocks in place of RAFT's GRUs."""

import torch
from torch import Tensor, nn
from torch.nn import functional
from torchvision.models.optical_flow.raft import MotionEncoder

#: A block's inner layer is this many times as wide as the hidden state.
EXPANSION = 4


class Refiner(nn.Module):
    """A ConvNeXt block, and a projection to the hidden state. Its layers have the authors' names."""

    def __init__(self, inputs: int, hidden: int) -> None:
        super().__init__()
        self.dwconv = nn.Conv2d(inputs, inputs, 7, padding=3, groups=inputs)
        self.norm = nn.LayerNorm(inputs, eps=1e-6)
        self.pwconv1 = nn.Linear(inputs, EXPANSION * hidden)
        self.pwconv2 = nn.Linear(EXPANSION * hidden, inputs)
        self.gamma = nn.Parameter(torch.full((inputs,), 1e-6))
        self.final = nn.Conv2d(inputs, hidden, 1)

    def forward(self, features: Tensor) -> Tensor:
        mixed = self.norm(self.dwconv(features).permute(0, 2, 3, 1))
        change = self.gamma * self.pwconv2(functional.gelu(self.pwconv1(mixed)))
        hidden: Tensor = self.final(features + change.permute(0, 3, 1, 2))
        return hidden


class Update(nn.Module):
    """Gives the next hidden state. Each refiner reads `inputs` channels: that state, the context and the motion."""

    def __init__(self, motion_encoder: MotionEncoder, inputs: int, hidden: int, refiners: int) -> None:
        super().__init__()
        self.motion_encoder = motion_encoder
        self.refine = nn.ModuleList(Refiner(inputs, hidden) for _ in range(refiners))

    def forward(self, hidden: Tensor, context: Tensor, flow: Tensor, similarities: Tensor) -> Tensor:
        # Under autocast a float32 flow would widen every tensor that it is joined to.
        motion = self.motion_encoder(flow.to(hidden.dtype), similarities)
        for refiner in self.refine:
            hidden = refiner(torch.cat([hidden, context, motion], 1))
        return hidden
