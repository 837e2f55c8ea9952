"""The SEA-RAFT network."""

import logging
from collections.abc import Mapping, Sequence
from typing import Annotated

import torch
from pydantic import Field
from torch import Tensor, nn
from torchvision.models.optical_flow.raft import FlowHead, MotionEncoder

from taskzoo.core.arguments import RemembersArguments
from taskzoo.core.bounds import Depth, Width, bounded
from taskzoo.errors import UserError, check_at_least
from taskzoo.models.flow_output import FlowOutput
from taskzoo.models.raft import sizes
from taskzoo.models.raft.encoder import build_encoder, encoder_blocks
from taskzoo.models.raft.padding import EvenPadding
from taskzoo.models.raft.update import ConvexUpsampler, Correlation, upsample
from taskzoo.models.sea_raft.pretrained import RESNET_WIDTHS, RESNETS, adapt, load_imagenet
from taskzoo.models.sea_raft.update import Update

log = logging.getLogger(__name__)

STRIDE = 8
#: The head gives a change of flow, and two logits and two log scales of its error. The last scale is fixed at 1.
HEAD_OUTPUTS = 6
MAX_LOG_SCALE = 10


class SEARAFT(nn.Module, RemembersArguments):
    """Flow in pixels (x, then y) from `first` to `second`, which are in 0..1 and of any size.

    The defaults are SEA-RAFT S.

    Args:
        encoder_depths: The residual blocks in each of the encoders' three layers.
        refiners: The ConvNeXt blocks in an iteration.
        pretrained: Whether a new run's encoders start from ImageNet's weights, which need the `timm` extra and a
            download. None does so if they have the size of ResNet-18 or 34.
        channels, encoder_widths, feature_width, context_width, hidden_width, levels, radius: As for RAFT.
        correlation_widths, flow_widths, motion_width, head_width, mask_width: As for RAFT.
    """

    usual_iterations = 4

    @bounded("model")
    def __init__(
        self,
        channels: Width = 3,
        encoder_depths: Annotated[Sequence[Depth], Field(min_length=3, max_length=3)] = (2, 2, 2),
        encoder_widths: Sequence[Width] = RESNET_WIDTHS,
        feature_width: Width = 256,
        context_width: Width = 128,
        hidden_width: Width = 128,
        levels: sizes.Levels = 4,
        radius: sizes.Radius = 4,
        correlation_widths: sizes.CorrelationWidths = (256, 192),
        flow_widths: sizes.FlowWidths = (128, 64),
        motion_width: sizes.MotionWidth = 128,
        refiners: Depth = 2,
        head_width: Width = 256,
        mask_width: sizes.MaskWidth = 256,
        pretrained: bool | None = None,
    ) -> None:
        super().__init__()
        sizes.check_encoder_widths(encoder_widths)
        self.resnet = RESNETS.get(tuple(encoder_depths)) if tuple(encoder_widths) == RESNET_WIDTHS else None
        if pretrained and self.resnet is None:
            raise UserError(
                "model.pretrained=true needs the model.encoder_depths and model.encoder_widths of ResNet-18 or 34. "
                "Leave them as they are, or set model.pretrained=false."
            )
        self.channels = channels
        self.levels = levels
        self.radius = radius
        self.pretrained = pretrained
        self.context_split = [hidden_width, context_width]
        state_width = hidden_width + context_width

        self.feature_encoder = build_encoder(
            channels, "residual", [*encoder_widths, feature_width], "batch", STRIDE, encoder_depths
        )
        self.context_encoder = build_encoder(
            2 * channels, "residual", [*encoder_widths, state_width], "batch", STRIDE, encoder_depths
        )
        self.init_conv = nn.Conv2d(state_width, state_width, 3, padding=1)
        motion_encoder = MotionEncoder(
            in_channels_corr=levels * (2 * radius + 1) ** 2,
            corr_layers=correlation_widths,
            flow_layers=flow_widths,
            out_channels=motion_width,
        )
        self.update_block = Update(motion_encoder, state_width + motion_width, hidden_width, refiners)
        self.flow_head = FlowHead(in_channels=hidden_width, hidden_size=head_width)
        self.flow_head.conv2 = nn.Conv2d(head_width, HEAD_OUTPUTS, 3, padding=1)
        self.upsampler = ConvexUpsampler(hidden_width, mask_width, STRIDE) if mask_width else None

    def load_pretrained(self) -> None:
        if self.pretrained is False:
            return
        if self.resnet is None:
            log.info("The encoders start from random weights, since no pretrained ResNet has their size.")
        else:
            load_imagenet(self, self.resnet, self.channels)

    def blocks(self) -> list[nn.Module]:
        units = encoder_blocks(self.feature_encoder) + encoder_blocks(self.context_encoder)
        return [*units, self.update_block, *([self.upsampler] if self.upsampler else [])]

    def adapt_weights(self, state: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """Fit weights that were trained on another number of channels to this model's."""
        return adapt(state, self.channels)

    def iterated_flow(self, first: Tensor, second: Tensor, iterations: int) -> FlowOutput:
        """Return the final flow, with the first guess and the flow after each iteration.

        Its uncertainty is the share of the error's wide component times the log of that component's scale.
        """
        estimates = self(first, second, iterations, all_outputs=True)
        flows = [estimate[:, :2] for estimate in estimates]
        mixtures = [torch.cat([each[:, 2:3], each[:, 3:].clamp(0, MAX_LOG_SCALE)], 1) for each in estimates]
        odds, log_scale = mixtures[-1].detach().split(1, 1)
        return FlowOutput(
            flows[-1], flows, extras={"uncertainty": odds.sigmoid() * log_scale}, mixtures=mixtures
        )

    def forward(
        self, first: Tensor, second: Tensor, iterations: int = 4, all_outputs: bool = False
    ) -> Tensor | list[Tensor]:
        """Return the final flow or, with `all_outputs`, every estimate, followed by its two channels of mixture."""
        check_at_least("iterations", iterations)
        padding = EvenPadding(first, STRIDE, self.levels)
        # Padded as one tensor, or an export would not know that the frames have one size.
        pair = 2 * padding.add(torch.cat([first, second], 1)) - 1
        frames = [frame.contiguous(memory_format=torch.channels_last) for frame in pair.chunk(2, 1)]
        # Each frame has its own batch statistics, as the published weights had.
        own, other = map(self.feature_encoder, frames)
        correlation = Correlation(own, other, self.levels, self.radius)
        state = self.init_conv(self.context_encoder(pair.to(memory_format=torch.channels_last)))
        hidden, context = state.split(self.context_split, 1)

        flow = torch.zeros_like(hidden[:, :2], dtype=torch.float32)
        outputs = []
        for iteration in range(iterations + 1):
            if iteration:
                flow = flow.detach().contiguous(memory_format=torch.channels_last)
                similarities = correlation.look_up(flow).contiguous(memory_format=torch.channels_last)
                hidden = self.update_block(hidden, context, flow, similarities)
            change, wide, narrow, log_scale, _ = self.flow_head(hidden).float().split([2, 1, 1, 1, 1], 1)
            flow = flow + change
            if all_outputs:
                coarse = torch.cat([STRIDE * flow, wide - narrow, log_scale], 1)
                outputs.append(padding.remove(upsample(coarse, hidden, self.upsampler, STRIDE)))
        if all_outputs:
            return outputs
        return padding.remove(upsample(STRIDE * flow, hidden, self.upsampler, STRIDE))
