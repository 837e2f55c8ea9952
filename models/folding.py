"""Folds a frozen BatchNorm into the convolution before it, which saves a pass over the activations."""

from typing import cast

import torch
from torch import Tensor, nn
from torch.nn import functional


def conv_norm(layer: nn.Module, norm: nn.Module, x: Tensor) -> Tensor:
    """Return `norm(layer(x))`, as one convolution where that is the same function and costs less.

    The folded weights are made in each call, so they cannot go stale and the state dict never changes.
    """
    conv = cast(nn.Conv2d, layer)  # or a LoRA layer around one, which has its attributes
    if not _worth_folding(conv, norm, x):
        output: Tensor = norm(conv(x))
        return output
    assert isinstance(norm, nn.BatchNorm2d | nn.SyncBatchNorm)
    assert norm.running_mean is not None and norm.running_var is not None
    scale = norm.weight * torch.rsqrt(norm.running_var + norm.eps)
    mean = norm.running_mean if conv.bias is None else norm.running_mean - conv.bias
    weight = conv.weight * scale.view(-1, 1, 1, 1)
    bias = torch.addcmul(norm.bias, mean, scale, value=-1)
    return functional.conv2d(x, weight, bias, conv.stride, conv.padding, conv.dilation, conv.groups)


def _worth_folding(conv: nn.Conv2d, norm: nn.Module, x: Tensor) -> bool:
    # Compilers and ONNX runtimes fuse the two themselves.
    if norm.training or torch.compiler.is_compiling() or conv.padding_mode != "zeros":
        return False
    if not (isinstance(norm, nn.BatchNorm2d | nn.SyncBatchNorm) and norm.affine and norm.track_running_stats):
        return False
    if torch.is_grad_enabled() and (conv.weight.requires_grad or norm.weight.requires_grad):
        return False
    outputs_per_channel = x.numel() // (conv.in_channels * conv.stride[0] * conv.stride[1])
    return outputs_per_channel > conv.weight.numel() // conv.out_channels
