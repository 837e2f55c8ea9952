"""The RAFT network."""

from collections.abc import Mapping, Sequence
from typing import Annotated, Literal, Self

import torch
from pydantic import Field
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm
from torchvision.models.optical_flow.raft import FlowHead, MotionEncoder

from taskzoo.core.arguments import RemembersArguments
from taskzoo.core.bounds import MAX_STAGES, BelowOne, Width, bounded
from taskzoo.errors import UserError, check_at_least
from taskzoo.models.flow_output import FlowOutput
from taskzoo.models.raft import pretrained, sizes
from taskzoo.models.raft.encoder import build_encoder, encoder_blocks
from taskzoo.models.raft.padding import EvenPadding
from taskzoo.models.raft.update import ConvexUpsampler, ConvGRU, Correlation, Update, gru_conv, upsample
from taskzoo.models.stems import adapt_stems

Kernel = Annotated[Sequence[Annotated[int, Field(ge=1, le=63)]], Field(min_length=2, max_length=2)]


class RAFT(nn.Module, RemembersArguments):
    """Flow in pixels (x, then y) from `first` to `second`, which are in 0..1 and of any size.

    The defaults are the full-size network.

    Args:
        channels: The channels of each frame.
        centre_input: Whether frames are mapped to -1..1. WindFlow's weights expect that they are not.
        stride: How many times smaller than the frames the features are: 4 or 8.
        encoder_block: The encoders' block, `residual` or `bottleneck`.
        encoder_widths: The channels of each encoder's stem and three layers. The first two must be equal.
        context_norm: The context encoder's norm: `batch`, `instance` or `none`.
        feature_width: The channels of the features that are correlated.
        context_width: The channels of the first frame's context.
        hidden_width: The channels of the state that each iteration updates.
        levels: The number of scales at which the correlation is looked up.
        radius: How many cells a look-up reaches to each side.
        correlation_widths: The channels of the one or two layers that encode a look-up.
        flow_widths: The channels of the two layers that encode the flow so far.
        motion_width: The channels of those two encodings joined, the flow's own two included.
        gru_kernels: The kernel height and width of each GRU in an iteration.
        head_width: The hidden channels of the head that gives the change of flow.
        mask_width: The hidden channels of the learned upsampler. None upsamples bilinearly, as in RAFT-small.
        matching_skip: Whether each iteration starts from the correlation's soft maximum and learns only a
            correction. The authors do not do this; a small network then learns to match in about 100 steps.
        dropout: The chance that training drops a channel of the encoders' outputs.
        freeze_batch_norm: Whether BatchNorm keeps its statistics in training.
    """

    @bounded("model")
    def __init__(
        self,
        channels: Width = 3,
        centre_input: bool = True,
        stride: Literal[4, 8] = 8,
        encoder_block: Literal["residual", "bottleneck"] = "residual",
        encoder_widths: Sequence[Width] = (64, 64, 96, 128),
        context_norm: Literal["instance", "batch", "none"] = "batch",
        feature_width: Width = 256,
        context_width: Width = 128,
        hidden_width: Width = 128,
        levels: sizes.Levels = 4,
        radius: sizes.Radius = 4,
        correlation_widths: sizes.CorrelationWidths = (256, 192),
        flow_widths: sizes.FlowWidths = (128, 64),
        motion_width: sizes.MotionWidth = 128,
        gru_kernels: Annotated[Sequence[Kernel], Field(min_length=1, max_length=MAX_STAGES)] = (
            (1, 5),
            (5, 1),
        ),
        head_width: Width = 256,
        mask_width: sizes.MaskWidth = 256,
        matching_skip: bool = False,
        dropout: BelowOne = 0.0,
        freeze_batch_norm: bool = False,
    ) -> None:
        super().__init__()
        sizes.check_encoder_widths(encoder_widths)
        if encoder_block == "bottleneck":  # which narrows to a quarter
            check_at_least("model.encoder_widths", min(encoder_widths), 4)
        if not all(side % 2 for kernel in gru_kernels for side in kernel):
            raise UserError(f"model.gru_kernels={list(gru_kernels)} must have odd sides, as in [[3,3]].")
        self.channels = channels
        self.centre_input = centre_input
        self.stride = stride
        self.levels = levels
        self.radius = radius
        self.freeze_batch_norm = freeze_batch_norm
        self.context_split = [hidden_width, context_width]

        self.feature_encoder = build_encoder(
            channels, encoder_block, [*encoder_widths, feature_width], "instance", stride
        )
        self.context_encoder = build_encoder(
            channels, encoder_block, [*encoder_widths, hidden_width + context_width], context_norm, stride
        )
        self.dropout = nn.Dropout2d(dropout)
        gru_inputs = hidden_width + context_width + motion_width
        self.context_shares = nn.ModuleList(
            gru_conv(context_width, outputs, kernel, gru_inputs, bias=True)
            for kernel in gru_kernels
            for outputs in (2 * hidden_width, hidden_width)
        )
        self.update_block = Update(
            MotionEncoder(
                in_channels_corr=levels * (2 * radius + 1) ** 2,
                corr_layers=correlation_widths,
                flow_layers=flow_widths,
                out_channels=motion_width,
            ),
            [ConvGRU(hidden_width, motion_width, context_width, kernel) for kernel in gru_kernels],
            FlowHead(in_channels=hidden_width, hidden_size=head_width),
        )
        self.upsampler = ConvexUpsampler(hidden_width, mask_width, stride) if mask_width else None
        self.matching_skip = matching_skip
        if matching_skip:
            # The correction starts small. If it began as noise, training would remove it by driving the
            # head's ReLUs to zero, from which they do not recover.
            for parameter in self.update_block.flow_head.conv2.parameters():
                parameter.detach().mul_(0.01)
        self.train()

    def train(self, mode: bool = True) -> Self:
        super().train(mode)
        for module in self.modules():
            if self.freeze_batch_norm and isinstance(module, _BatchNorm):
                module.eval()
        return self

    def idle_arguments(self) -> dict[str, str]:
        if not self.freeze_batch_norm or any(isinstance(module, _BatchNorm) for module in self.modules()):
            return {}
        return {"freeze_batch_norm": "There is no BatchNorm without model.context_norm=batch. Leave it out."}

    def blocks(self) -> list[nn.Module]:
        units = encoder_blocks(self.feature_encoder) + encoder_blocks(self.context_encoder)
        return [*units, self.update_block, *([self.upsampler] if self.upsampler else [])]

    def adapt_weights(self, state: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """Fit weights that were trained on another number of channels to this model's."""
        return adapt_stems(state, [pretrained.FEATURE_STEM, pretrained.CONTEXT_STEM], self.channels)

    def iterated_flow(self, first: Tensor, second: Tensor, iterations: int) -> FlowOutput:
        """Return the final flow with the flow after each iteration."""
        flows = self(first, second, iterations, all_outputs=True)
        return FlowOutput(flows[-1], flows)

    def forward(
        self, first: Tensor, second: Tensor, iterations: int = 12, all_outputs: bool = False
    ) -> Tensor | list[Tensor]:
        """Return the final flow or, with `all_outputs`, the flow after each iteration."""
        check_at_least("iterations", iterations)
        padding = EvenPadding(first, self.stride, self.levels)
        images = padding.add(torch.cat([first, second]))
        images = (2 * images - 1 if self.centre_input else images).to(memory_format=torch.channels_last)

        batch = first.shape[0]
        features = self.dropout(self.feature_encoder(images))
        features = _unit_features(features) if self.matching_skip else features
        correlation = Correlation(features[:batch], features[batch:], self.levels, self.radius)
        hidden, context = self.dropout(self.context_encoder(images[:batch])).split(self.context_split, 1)
        hidden = hidden.tanh()
        context = context.relu()
        context_shares = [conv(context) for conv in self.context_shares]

        flow = correlation.pixels.new_zeros(batch, *features.shape[2:], 2).permute(0, 3, 1, 2)
        outputs = []
        for iteration in range(iterations):
            flow = flow.detach().contiguous(memory_format=torch.channels_last)
            similarities = correlation.look_up(flow).contiguous(memory_format=torch.channels_last)
            hidden, change = self.update_block(hidden, flow, similarities, *context_shares)
            flow = flow + change
            if self.matching_skip:
                flow = flow + correlation.soft_maximum(similarities)
            if all_outputs or iteration == iterations - 1:
                outputs.append(
                    padding.remove(upsample(self.stride * flow, hidden, self.upsampler, self.stride))
                )
        return outputs if all_outputs else outputs[0]


def _unit_features(features: Tensor) -> Tensor:
    """Centre each pair's features and give all one length, so that a correlation peaks at the best match."""
    pair_means = features.float().mean((2, 3)).view(2, -1, features.shape[1], 1, 1).mean(0)
    centred = features - torch.cat([pair_means, pair_means])
    return centred * torch.rsqrt(centred.square().mean(1, keepdim=True) + 1e-6)
