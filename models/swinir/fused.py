"""Runs light SwinIR's residual groups on padded tokens, with each block as one fused kernel.

The kernels read padded copies of the weights, which each call makes anew. Autograd differentiates that copying,
so the parameters, and with them the state dict, stay as they are.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.modules.module import _global_forward_hooks, _global_forward_pre_hooks

from taskzoo.models.cuda import swin_block
from taskzoo.models.cuda.swin_block import DEPTH, HIDDEN, WIDTH, WINDOW, Weights
from taskzoo.models.swinir.blocks import SwinBlock


class FusedGroups:
    """Stands in for a network's `ResidualGroup`s, for as long as they are what they were when it was made."""

    def __init__(self, groups: nn.ModuleList) -> None:
        self.groups: list[Any] = list(groups)
        self.blocks: list[SwinBlock] = [each for group in self.groups for each in group.residual_group.blocks]
        self.layers = [(layer, type(layer)) for layer in groups.modules()]
        self.fit = bool(self.blocks) and _fits_kernels(self.blocks[0])

    def stand_for(self, groups: nn.ModuleList) -> bool:
        """Whether no layer has been replaced, as by LoRA, or hooked. The kernels would pass over that."""
        layers = list(groups.modules())
        if len(layers) != len(self.layers) or _global_forward_hooks or _global_forward_pre_hooks:
            return False
        return all(
            layer is built and type(layer) is kind and not _is_hooked(layer)
            for layer, (built, kind) in zip(layers, self.layers, strict=True)
        )

    def __call__(self, tokens: Tensor, keeps: Sequence[Tensor | None]) -> Tensor:
        """Take N x H x W x C `tokens` through all groups. `keeps` has each block's factors for stochastic depth."""
        device, channels = tokens.device.type, tokens.shape[3]
        dtype = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else torch.float32
        units = self.blocks[0].mlp.fc1.out_features
        ones = tokens.new_ones(2, tokens.shape[0])
        inputs = zip(_padded_weights(self.blocks, dtype), keeps, strict=True)
        tokens = _padded(tokens, WIDTH)
        for group in self.groups:
            branch = tokens
            for index in range(len(group.residual_group.blocks)):
                weights, keep = next(inputs)
                keep = ones if keep is None else keep.flatten(1)
                branch = swin_block.run(branch, weights, keep, channels, units, index % 2 * WINDOW // 2)
            tokens = tokens + _convolved(group.conv, branch, channels)
        return tokens[..., :channels]


def _fits_kernels(block: SwinBlock) -> bool:
    """Each size must leave one padding channel, for the bias."""
    channels, units = block.mlp.fc1.in_features, block.mlp.fc1.out_features
    depth = channels // block.attn.heads
    return block.window == WINDOW and channels < WIDTH and depth < DEPTH and units < HIDDEN


def _is_hooked(layer: nn.Module) -> bool:
    if layer._forward_hooks or layer._forward_pre_hooks or layer._backward_hooks or layer._backward_pre_hooks:
        return True
    # The engine compiles and checkpoints a block by a partial. A fused block has no use for either.
    is_wrapped = isinstance(layer, SwinBlock) and isinstance(layer.forward, partial)
    return "forward" in vars(layer) and not is_wrapped


def _padded(tensor: Tensor, *sizes: int) -> Tensor:
    """Pad the last axes with zeros, up to these sizes."""
    pairs = zip(reversed(sizes), reversed(tensor.shape), strict=False)
    return functional.pad(tensor, [each for wanted, size in pairs for each in (0, wanted - size)])


def _convolved(conv: nn.Module, tokens: Tensor, channels: int) -> Tensor:
    """Apply what ends a group to padded tokens. Given 60 channels, cuDNN would pad each tensor itself."""
    maps = tokens.permute(0, 3, 1, 2)
    if not isinstance(conv, nn.Conv2d) or conv.bias is None:
        return _padded(conv(maps[:, :channels]).permute(0, 2, 3, 1), WIDTH)
    weight = _padded(conv.weight, WIDTH, WIDTH, *conv.kernel_size)
    return functional.conv2d(maps, weight, _padded(conv.bias, WIDTH), padding=1).permute(0, 2, 3, 1)


def _padded_weights(blocks: Sequence[SwinBlock], dtype: torch.dtype) -> list[Weights]:
    """Pad the weights of all blocks at once, since the launches would otherwise outnumber the kernels'."""
    first = blocks[0].attn
    heads, channels = first.heads, first.proj.in_features
    depth = channels // heads

    qkv = _after_norm([each.norm1 for each in blocks], [each.attn.qkv for each in blocks])
    query, key, value = qkv.unflatten(1, (3, heads, depth)).unbind(1)
    qkv = _padded(torch.stack([query * depth**-0.5, key, value], 2), DEPTH, WIDTH)

    weight, bias = _stacked([each.attn.proj for each in blocks])
    proj = _padded(weight.unflatten(2, (heads, depth)), WIDTH, heads, DEPTH)
    # A padding channel of the first head's values holds 1. So does their weighted mean, which the bias multiplies.
    qkv[:, 0, 2, depth, channels].fill_(1)
    proj[:, :channels, 0, depth] = bias

    tables = torch.stack([each.attn.relative_position_bias_table for each in blocks])
    by_position = tables.mT.index_select(2, first.positions).unflatten(2, (WINDOW**2, WINDOW**2))

    fc1 = _after_norm([each.norm2 for each in blocks], [each.mlp.fc1 for each in blocks])
    fc2 = _with_bias(*_stacked([each.mlp.fc2 for each in blocks]))
    stacks = qkv, proj, by_position, _padded(fc1, HIDDEN, WIDTH), _padded(fc2, WIDTH, HIDDEN)
    return [Weights(*each) for each in zip(*(stack.to(dtype).unbind(0) for stack in stacks), strict=True)]


def _stacked(layers: Sequence[nn.Linear | nn.LayerNorm]) -> tuple[Tensor, Tensor]:
    return torch.stack([each.weight for each in layers]), torch.stack([each.bias for each in layers])


def _with_bias(weight: Tensor, bias: Tensor) -> Tensor:
    return torch.cat([weight, bias[..., None]], 2)


def _after_norm(norms: Sequence[nn.LayerNorm], layers: Sequence[nn.Linear]) -> Tensor:
    """Return the matrices of `layers`, with the scale and shift of the norm before each folded in."""
    (scale, shift), (weight, bias) = _stacked(norms), _stacked(layers)
    return _with_bias(weight * scale[:, None], bias + (weight * shift[:, None]).sum(2))
