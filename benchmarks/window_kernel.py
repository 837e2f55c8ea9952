"""Checks the Triton kernel of window attention against the plain formula, and times it, for `make gpu-report`."""

import torch
from torch import Tensor
from torch.utils.benchmark import Timer

from taskzoo.models.cuda.window_attention import attend
from taskzoo.models.swinir.attention import WindowAttention
from taskzoo.models.swinir.windows import shift_mask

TOLERANCES = {torch.float32: 1e-5, torch.float16: 2e-3, torch.bfloat16: 2e-2}


def plain_attention(qkv: Tensor, bias: Tensor, mask: Tensor | None) -> Tensor:
    query, key, value = qkv.permute(2, 0, 3, 1, 4)
    logits = query @ key.mT * qkv.shape[-1] ** -0.5 + bias
    if mask is not None:
        logits = logits + mask.repeat(len(qkv) // len(mask), 1, 1, 1)
    return torch.matmul(logits.softmax(-1), value).transpose(1, 2).flatten(2)


def largest_error(
    window: int, heads: int, depth: int, shifted: bool, dtype: torch.dtype, device: str
) -> float:
    """Return the largest error of the output and of both gradients against float64, over their largest value."""
    torch.manual_seed(0)
    tokens = window**2
    # Two images of six windows: more than one program takes, and fewer than two do.
    qkv = torch.randn(12, tokens, 3, heads, depth, device=device).to(dtype)
    bias = torch.randn(heads, tokens, tokens, device=device)
    above = torch.randn(12, tokens, heads * depth, device=device).to(dtype)
    mask = shift_mask(2 * window, 3 * window, window, qkv.device) if shifted else None
    results = []
    for function, inputs in ((attend, (qkv, bias)), (plain_attention, (qkv.double(), bias.double()))):
        leaves = [each.clone().requires_grad_() for each in inputs]
        output = function(leaves[0], leaves[1], mask)
        results.append([output.detach(), *torch.autograd.grad(output, leaves, above.to(output.dtype))])
    errors = [(ours - exact).abs().max() / exact.abs().max() for ours, exact in zip(*results, strict=True)]
    return float(torch.stack(errors).max())


def milliseconds(dtype: torch.dtype) -> tuple[float, float]:
    """Time a shifted layer of light SwinIR on 16 crops of 64 px: with our kernel, and with torch's."""
    layer = WindowAttention(width=60, heads=6, window=8).cuda()
    windows = torch.randn(16 * 64, 64, 60, device="cuda", requires_grad=True)
    mask = shift_mask(64, 64, 8, windows.device)

    def step(method: str) -> None:
        with torch.autocast("cuda", dtype):
            output = getattr(layer, method)(windows, mask)
        output.sum().backward()

    def timed(method: str) -> float:
        step(method)  # the first call compiles
        return (
            1000 * Timer("step(method)", globals={"step": step, "method": method}).blocked_autorange().median
        )

    return timed("triton"), timed("fused")
