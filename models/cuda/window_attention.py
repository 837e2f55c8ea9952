"""Window attention for blocks too wide to fuse whole, as an operator that autograd and `torch.compile` know."""

import math
from typing import Any

import torch
from torch import Tensor

from taskzoo.models.cuda.launching import launch

#: A window's logits and a head's channels must fit in registers.
MAX_TOKENS = 64
MAX_DEPTH = 64
WINDOWS_PER_PROGRAM = 8
#: Triton's matrix product takes no shorter side.
SMALLEST_BLOCK = 16


def _block(length: int) -> int:
    return max(SMALLEST_BLOCK, 1 << (length - 1).bit_length())


def _programs(qkv: Tensor) -> int:
    return -(-len(qkv) // WINDOWS_PER_PROGRAM)


def _launch(name: str, qkv: Tensor, bias: Tensor, mask: Tensor | None, *tensors: Tensor) -> None:
    count, tokens, _, heads, depth = qkv.shape
    inputs = (qkv.contiguous(), bias.contiguous(), bias if mask is None else mask.contiguous())
    numbers = (count, 1 if mask is None else len(mask), depth**-0.5)
    shape = {"HEADS": heads, "DEPTH": depth, "SIDE": math.isqrt(tokens), "SHIFTED": mask is not None}
    blocks = {"BLOCK": _block(tokens), "BLOCK_DEPTH": _block(depth), "WINDOWS": WINDOWS_PER_PROGRAM}
    launch(f"window_kernels.{name}", (_programs(qkv), heads), *inputs, *tensors, *numbers, **shape, **blocks)


@torch.library.custom_op("taskzoo::window_attention", mutates_args=())
def attend(qkv: Tensor, bias: Tensor, mask: Tensor | None) -> Tensor:
    """Return windows x tokens x channels.

    Args:
        qkv: windows x tokens x 3 x heads x depth.
        bias: heads x tokens x tokens.
        mask: `shift_mask` of one image, if its windows are shifted.
    """
    output = _new_output(qkv)
    _launch("forward", qkv, bias, mask, output)
    return output


@attend.register_fake
def _output_like(qkv: Tensor, bias: Tensor, mask: Tensor | None) -> Tensor:
    return _new_output(qkv)


def _new_output(qkv: Tensor) -> Tensor:
    count, tokens, _, heads, depth = qkv.shape
    return qkv.new_empty(count, tokens, heads * depth)


@torch.library.custom_op("taskzoo::window_attention_backward", mutates_args=())
def _gradients(qkv: Tensor, bias: Tensor, mask: Tensor | None, d_output: Tensor) -> tuple[Tensor, Tensor]:
    d_qkv = qkv.new_empty(qkv.shape)
    shares = bias.new_empty(_programs(qkv), *bias.shape, dtype=torch.float32)
    _launch("backward", qkv, bias, mask, d_output.contiguous(), d_qkv, shares)
    return d_qkv, shares.sum(0).to(bias.dtype)


@_gradients.register_fake
def _gradients_like(
    qkv: Tensor, bias: Tensor, mask: Tensor | None, d_output: Tensor
) -> tuple[Tensor, Tensor]:
    return qkv.new_empty(qkv.shape), bias.new_empty(bias.shape)


def _keep_inputs(ctx: Any, inputs: tuple[Tensor, ...], output: Tensor) -> None:
    ctx.save_for_backward(*inputs)


def _backward(ctx: Any, d_output: Tensor) -> tuple[Tensor, Tensor, None]:
    d_qkv, d_bias = _gradients(*ctx.saved_tensors, d_output)
    return d_qkv, d_bias, None


attend.register_autograd(_backward, setup_context=_keep_inputs)
