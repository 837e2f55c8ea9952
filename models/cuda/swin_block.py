"""A whole Swin block by the kernels of `block_kernels`, as an operator that autograd and `torch.compile` know."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from taskzoo.models.cuda.launching import launch

WINDOW = 8
#: The sizes that the matrix units take, to which a token, a head and the MLP are padded.
WIDTH = 64
DEPTH = 16
HIDDEN = 128
#: Each kernel's warps, and how many loads it keeps in flight. Chosen to spare registers, and not by timing.
TUNING = {"forward": (4, 2), "mlp_backward": (8, 2), "attention_backward": (4, 2), "input_backward": (4, 3)}
#: How many tokens `mlp_backward` and `input_backward` take at once. Both divide a window's.
MLP_ROWS = 32
INPUT_ROWS = 64
ATTENTION_PROGRAMS_PER_PROCESSOR = 4


class Weights(NamedTuple):
    """A block's matrices as outputs x inputs, padded with zeros, in the dtype of their products.

    The first padding channel of each matrix's input holds 1, so its bias is one more column. The kernels' norms
    have no scale or shift, which `qkv` and `fc1` must include.
    """

    qkv: Tensor  # heads x 3 x DEPTH x WIDTH, with scaled queries
    proj: Tensor  # WIDTH x heads x DEPTH
    bias: Tensor  # heads x tokens x tokens, by relative position
    fc1: Tensor  # HIDDEN x WIDTH
    fc2: Tensor  # WIDTH x HIDDEN


def run(tokens: Tensor, weights: Weights, keep: Tensor, channels: int, units: int, shift: int) -> Tensor:
    """Return the block's output.

    Args:
        tokens: N x H x W x `WIDTH` in float32, of whole windows, with zeros in the padding channels.
        keep: 2 x N factors of the two branches, for stochastic depth.
        channels, units: The widths of a token and of the MLP before padding.
        shift: How many pixels down and to the right the windows begin.
    """
    save = torch.is_grad_enabled() and any(each.requires_grad for each in (tokens, *weights))
    inputs = [each.contiguous() for each in (tokens, *weights, keep)]
    output: Tensor = _forward(*inputs, channels, units, shift, save)[0]
    return output


def _launch(kernel: str, grid: tuple[int, ...], dtype: torch.dtype, *arguments: Any) -> None:
    warps, stages = TUNING[kernel]
    if dtype == torch.float32:  # twice the bytes leave no shared memory for loading ahead
        stages = 1
    launch(f"block_kernels.{kernel}", grid, *arguments, num_warps=warps, num_stages=stages)


@torch.library.custom_op("taskzoo::swin_block", mutates_args=())
def _forward(
    tokens: Tensor, qkv: Tensor, proj: Tensor, bias: Tensor, fc1: Tensor, fc2: Tensor, keep: Tensor,
    channels: int, units: int, shift: int, save: bool,
) -> tuple[Tensor, Tensor, Tensor]:  # fmt: skip
    """Return the output and, if asked to `save` them, both norms' results and their reciprocal deviations."""
    batch, height, width, _ = tokens.shape
    output, normed, rstd = _new_outputs(tokens, qkv, save)
    _launch(
        "forward", (batch * height * width // WINDOW**2,), qkv.dtype,
        tokens, qkv, proj, bias, fc1, fc2, keep, output, *normed, *rstd, batch, height, width,
        channels, len(qkv), units, shift, save,
    )  # fmt: skip
    return output, normed, rstd


@_forward.register_fake
def _outputs_like(tokens: Tensor, qkv: Tensor, *others: Any) -> tuple[Tensor, Tensor, Tensor]:
    return _new_outputs(tokens, qkv, save=others[-1])


def _new_outputs(tokens: Tensor, qkv: Tensor, save: bool) -> tuple[Tensor, Tensor, Tensor]:
    saved = tokens.numel() // WIDTH if save else 0
    return tokens.new_empty(tokens.shape), qkv.new_empty(2, saved, WIDTH), tokens.new_empty(2, saved)


@torch.library.custom_op("taskzoo::swin_block_backward", mutates_args=())
def _gradients(
    d_output: Tensor, qkv: Tensor, proj: Tensor, bias: Tensor, fc1: Tensor, fc2: Tensor, keep: Tensor,
    normed: Tensor, rstd: Tensor, channels: int, units: int, shift: int,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    """Return the gradient of the tokens, and those of all weights in one vector."""
    batch, height, width, _ = d_output.shape
    count, heads, dtype = batch * height * width, len(qkv), qkv.dtype
    processors = torch.cuda.get_device_properties(qkv.device).multi_processor_count if qkv.is_cuda else 3
    d_tokens = d_output.new_empty(d_output.shape)
    d_attended = qkv.new_empty(count, WIDTH)
    d_heads = qkv.new_empty(count, heads, 3, DEPTH)

    tiles = count // MLP_ROWS
    of_mlp, parts = _new_shares(min(tiles, processors), fc1, fc2)
    _launch(
        "mlp_backward", (len(of_mlp),), dtype,
        d_output, normed[1], rstd[1], fc1, fc2, keep, d_tokens, d_attended, *parts, batch, tiles,
        of_mlp.stride(0), channels, units, MLP_ROWS,
    )  # fmt: skip

    windows = count // WINDOW**2
    programs = -(-ATTENTION_PROGRAMS_PER_PROCESSOR * processors // heads)
    of_attention, parts = _new_shares(min(windows, programs), qkv, proj, bias)
    _launch(
        "attention_backward", (heads, len(of_attention)), dtype,
        d_attended, normed[0], qkv, proj, bias, d_heads, *parts, windows, height, width,
        of_attention.stride(0), heads, shift,
    )  # fmt: skip

    _launch(
        "input_backward", (count // INPUT_ROWS,), dtype,
        d_heads, normed[0], rstd[0], qkv, d_tokens, channels, heads, INPUT_ROWS,
    )  # fmt: skip
    return d_tokens, torch.cat([of_attention.sum(0), of_mlp.sum(0)]).to(dtype)


@_gradients.register_fake
def _gradients_like(d_output: Tensor, *others: Any) -> tuple[Tensor, Tensor]:
    weights = Weights(*others[: len(Weights._fields)])
    return d_output.new_empty(d_output.shape), weights.qkv.new_empty(sum(_sizes(weights)))


def _new_shares(programs: int, *weights: Tensor) -> tuple[Tensor, Sequence[Tensor]]:
    """Return a row for each program's share of these weights' gradients, and the columns of each weight."""
    shares = weights[0].new_empty(programs, sum(_sizes(weights)), dtype=torch.float32)
    return shares, shares.split(_sizes(weights), 1)


def _sizes(weights: Sequence[Tensor]) -> list[int]:
    return [each.numel() for each in weights]


def _keep_for_backward(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    _tokens, *weights, keep, channels, units, shift, _save = inputs
    ctx.save_for_backward(*weights, keep, *output[1:])
    ctx.numbers = channels, units, shift
    ctx.mark_non_differentiable(*output[1:])
    ctx.set_materialize_grads(False)  # or autograd would write zeros as large as the saved outputs


def _backward(ctx: Any, d_output: Tensor, *_: None) -> tuple[Tensor | None, ...]:
    *weights, keep, normed, rstd = ctx.saved_tensors
    d_tokens, joined = _gradients(d_output.contiguous(), *weights, keep, normed, rstd, *ctx.numbers)
    d_weights = map(Tensor.view_as, joined.split(_sizes(weights)), weights)
    return d_tokens, *d_weights, None, None, None, None, None


_forward.register_autograd(_backward, setup_context=_keep_for_backward)
