# mypy: allow-untyped-defs, allow-incomplete-defs, allow-untyped-decorators
"""Triton kernels for attention within windows of up to 64 tokens. Triton reads annotations as its own types.

A program takes one head of several windows, so it loads that head's bias once and sums its gradient in registers.
Heads are padded to a power of two in registers too, and never in memory. `d_x` is the gradient of `x`.
"""

import triton
import triton.language as tl


@triton.jit
def _dot(left, right):
    return tl.dot(left, right, input_precision="ieee")


@triton.jit
def _bias_places(index, SIDE: tl.constexpr, BLOCK: tl.constexpr):
    """Return the offsets of one of a stack of tokens x tokens matrices, and which of them are not padding."""
    row, column = tl.arange(0, BLOCK)[:, None], tl.arange(0, BLOCK)[None, :]
    return (index * SIDE * SIDE + row) * SIDE * SIDE + column, (row < SIDE * SIDE) & (column < SIDE * SIDE)


@triton.jit
def _load_bias(bias, head, SIDE: tl.constexpr, BLOCK: tl.constexpr):
    places, is_real = _bias_places(head, SIDE, BLOCK)
    values = tl.load(bias + places, is_real, 0.0).to(tl.float32)
    return tl.where(tl.arange(0, BLOCK)[None, :] < SIDE * SIDE, values, -float("inf"))


@triton.jit
def _head_places(
    window, head, count,
    HEADS: tl.constexpr, DEPTH: tl.constexpr, SIDE: tl.constexpr, BLOCK: tl.constexpr, BLOCK_DEPTH: tl.constexpr,
):  # fmt: skip
    """Return the offsets of a head's queries in `qkv` and of its outputs, and which of them are not padding."""
    token, channel = tl.arange(0, BLOCK)[:, None], tl.arange(0, BLOCK_DEPTH)[None, :]
    row = window * SIDE * SIDE + token
    is_real = (token < SIDE * SIDE) & (channel < DEPTH) & (window < count)
    return (row * 3 * HEADS + head) * DEPTH + channel, (row * HEADS + head) * DEPTH + channel, is_real


@triton.jit
def _load_qkv(queries, is_real, WIDTH: tl.constexpr):
    query, key = tl.load(queries, is_real, 0.0), tl.load(queries + WIDTH, is_real, 0.0)
    return query, key, tl.load(queries + 2 * WIDTH, is_real, 0.0)


@triton.jit
def _weights(
    query, key, bias, mask, window, masks, scale, SIDE: tl.constexpr, BLOCK: tl.constexpr, SHIFTED: tl.constexpr
):  # fmt: skip
    """Return the softmax of one window's logits."""
    logits = _dot(query, tl.trans(key)) * scale + bias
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
    qkv, bias, mask, output, count, masks, scale,
    HEADS: tl.constexpr, DEPTH: tl.constexpr, SIDE: tl.constexpr, BLOCK: tl.constexpr, BLOCK_DEPTH: tl.constexpr,
    WINDOWS: tl.constexpr, SHIFTED: tl.constexpr,
):  # fmt: skip
    head = tl.program_id(1)
    head_bias = _load_bias(bias, head, SIDE, BLOCK)
    for offset in range(WINDOWS):
        window = tl.program_id(0).to(tl.int64) * WINDOWS + offset
        at_query, at_output, is_real = _head_places(
            window, head, count, HEADS, DEPTH, SIDE, BLOCK, BLOCK_DEPTH
        )
        query, key, value = _load_qkv(qkv + at_query, is_real, HEADS * DEPTH)
        weights = _weights(query, key, head_bias, mask, window, masks, scale, SIDE, BLOCK, SHIFTED)
        tl.store(output + at_output, _dot(weights.to(value.dtype), value).to(value.dtype), is_real)


@triton.jit
def backward(
    qkv, bias, mask, d_output, d_qkv, d_bias, count, masks, scale,
    HEADS: tl.constexpr, DEPTH: tl.constexpr, SIDE: tl.constexpr, BLOCK: tl.constexpr, BLOCK_DEPTH: tl.constexpr,
    WINDOWS: tl.constexpr, SHIFTED: tl.constexpr,
):  # fmt: skip
    """Each program writes its own share of the bias's gradient. With no atomic addition, the sum repeats exactly."""
    narrow = qkv.dtype.element_ty
    head = tl.program_id(1)
    head_bias = _load_bias(bias, head, SIDE, BLOCK)
    d_head_bias = tl.zeros((BLOCK, BLOCK), tl.float32)
    for offset in range(WINDOWS):
        window = tl.program_id(0).to(tl.int64) * WINDOWS + offset
        at_query, at_output, is_real = _head_places(
            window, head, count, HEADS, DEPTH, SIDE, BLOCK, BLOCK_DEPTH
        )
        query, key, value = _load_qkv(qkv + at_query, is_real, HEADS * DEPTH)
        d_mixed = tl.load(d_output + at_output, is_real, 0.0)
        weights = _weights(query, key, head_bias, mask, window, masks, scale, SIDE, BLOCK, SHIFTED)
        d_weights = _dot(d_mixed, tl.trans(value))
        d_logits = weights * (d_weights - tl.sum(weights * d_weights, 1)[:, None])
        d_head_bias += d_logits
        weights, d_logits = weights.to(narrow), d_logits.to(narrow)
        # A store between the products would need more shared memory than some GPUs have, in float32.
        d_query = _dot(d_logits, key) * scale
        d_key = _dot(tl.trans(d_logits), query) * scale
        d_value = _dot(tl.trans(weights), d_mixed)
        tl.store(d_qkv + at_query, d_query.to(narrow), is_real)
        tl.store(d_qkv + at_query + HEADS * DEPTH, d_key.to(narrow), is_real)
        tl.store(d_qkv + at_query + 2 * HEADS * DEPTH, d_value.to(narrow), is_real)
    at_share, is_in_share = _bias_places(tl.program_id(0).to(tl.int64) * HEADS + head, SIDE, BLOCK)
    tl.store(d_bias + at_share, d_head_bias, is_in_share)
