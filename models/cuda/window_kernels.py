# mypy: allow-untyped-defs, allow-incomplete-defs, allow-untyped-decorators
"""Triton kernels for attention within windows of up to 64 tokens. Triton reads annotations as its own types.

A program takes one head of several windows, so it loads that head's bias once and sums its gradient in registers.
Heads are padded to a power of two in registers too, and never in memory.
"""

import triton
import triton.language as tl


@triton.jit
def _load_bias(bias, head, SIDE: tl.constexpr, BLOCK: tl.constexpr):
    token = tl.arange(0, BLOCK)
    is_real = token < SIDE * SIDE
    places = (head * SIDE * SIDE + token[:, None]) * SIDE * SIDE + token[None, :]
    values = tl.load(bias + places, is_real[:, None] & is_real[None, :], 0.0).to(tl.float32)
    return tl.where(is_real[None, :], values, -float("inf"))


@triton.jit
def _weights(
    query,
    key,
    bias,
    mask,
    window,
    masks,
    scale,
    SIDE: tl.constexpr,
    BLOCK: tl.constexpr,
    SHIFTED: tl.constexpr,
):
    """Return the softmax of one window's logits."""
    logits = tl.dot(query, tl.trans(key), input_precision="ieee") * scale + bias
    if SHIFTED:
        # A window's first row and column never wrap, so two entries of the mask tell a token's region.
        token = tl.arange(0, BLOCK)
        is_real = token < SIDE * SIDE
        row = mask + ((window % masks) * SIDE * SIDE + token) * SIDE * SIDE
        wraps_down = tl.load(row + token % SIDE, is_real, 0.0) != 0
        wraps_across = tl.load(row + token // SIDE * SIDE, is_real, 0.0) != 0
        region = 2 * wraps_down.to(tl.int32) + wraps_across.to(tl.int32)
        logits = tl.where(region[:, None] == region[None, :], logits, -float("inf"))
    weights = tl.exp(logits - tl.max(logits, 1)[:, None])
    return weights / tl.sum(weights, 1)[:, None]


@triton.jit
def forward(
    qkv,
    bias,
    mask,
    output,
    count,
    masks,
    scale,
    HEADS: tl.constexpr,
    DEPTH: tl.constexpr,
    SIDE: tl.constexpr,
    BLOCK: tl.constexpr,
    BLOCK_DEPTH: tl.constexpr,
    WINDOWS: tl.constexpr,
    SHIFTED: tl.constexpr,
):
    head = tl.program_id(1)
    token = tl.arange(0, BLOCK)[:, None]
    channel = tl.arange(0, BLOCK_DEPTH)[None, :]
    head_bias = _load_bias(bias, head, SIDE, BLOCK)
    for offset in range(WINDOWS):
        window = tl.program_id(0).to(tl.int64) * WINDOWS + offset
        is_real = (token < SIDE * SIDE) & (channel < DEPTH) & (window < count)
        row = window * SIDE * SIDE + token
        place = (row * 3 * HEADS + head) * DEPTH + channel
        query = tl.load(qkv + place, is_real, 0.0)
        key = tl.load(qkv + place + HEADS * DEPTH, is_real, 0.0)
        value = tl.load(qkv + place + 2 * HEADS * DEPTH, is_real, 0.0)
        weights = _weights(query, key, head_bias, mask, window, masks, scale, SIDE, BLOCK, SHIFTED)
        mixed = tl.dot(weights.to(value.dtype), value, input_precision="ieee")
        tl.store(output + (row * HEADS + head) * DEPTH + channel, mixed.to(value.dtype), is_real)


@triton.jit
def backward(
    qkv,
    bias,
    mask,
    output_gradient,
    qkv_gradient,
    bias_gradients,
    count,
    masks,
    scale,
    HEADS: tl.constexpr,
    DEPTH: tl.constexpr,
    SIDE: tl.constexpr,
    BLOCK: tl.constexpr,
    BLOCK_DEPTH: tl.constexpr,
    WINDOWS: tl.constexpr,
    SHIFTED: tl.constexpr,
):
    """Each program writes its own share of the bias's gradient. With no atomic addition, the sum repeats exactly."""
    head = tl.program_id(1)
    token = tl.arange(0, BLOCK)[:, None]
    channel = tl.arange(0, BLOCK_DEPTH)[None, :]
    head_bias = _load_bias(bias, head, SIDE, BLOCK)
    bias_gradient = tl.zeros((BLOCK, BLOCK), tl.float32)
    for offset in range(WINDOWS):
        window = tl.program_id(0).to(tl.int64) * WINDOWS + offset
        is_real = (token < SIDE * SIDE) & (channel < DEPTH) & (window < count)
        row = window * SIDE * SIDE + token
        place = (row * 3 * HEADS + head) * DEPTH + channel
        query = tl.load(qkv + place, is_real, 0.0)
        key = tl.load(qkv + place + HEADS * DEPTH, is_real, 0.0)
        value = tl.load(qkv + place + 2 * HEADS * DEPTH, is_real, 0.0)
        above = tl.load(output_gradient + (row * HEADS + head) * DEPTH + channel, is_real, 0.0)
        weights = _weights(query, key, head_bias, mask, window, masks, scale, SIDE, BLOCK, SHIFTED)
        of_weights = tl.dot(above, tl.trans(value), input_precision="ieee")
        of_logits = weights * (of_weights - tl.sum(weights * of_weights, 1)[:, None])
        bias_gradient += of_logits
        narrow = of_logits.to(query.dtype)
        of_query = tl.dot(narrow, key, input_precision="ieee") * scale
        of_key = tl.dot(tl.trans(narrow), query, input_precision="ieee") * scale
        of_value = tl.dot(tl.trans(weights.to(query.dtype)), above, input_precision="ieee")
        tl.store(qkv_gradient + place, of_query.to(query.dtype), is_real)
        tl.store(qkv_gradient + place + HEADS * DEPTH, of_key.to(query.dtype), is_real)
        tl.store(qkv_gradient + place + 2 * HEADS * DEPTH, of_value.to(query.dtype), is_real)
    other = tl.arange(0, BLOCK)[None, :]
    share = tl.program_id(0).to(tl.int64) * HEADS + head
    places = (share * SIDE * SIDE + token) * SIDE * SIDE + other
    tl.store(bias_gradients + places, bias_gradient, (token < SIDE * SIDE) & (other < SIDE * SIDE))
