# mypy: allow-untyped-defs, allow-incomplete-defs, allow-untyped-decorators
"""Triton kernels for a whole Swin block: one forward and three backward. Triton reads annotations as its own types.

The weights stay on the chip, so a block's cost is its memory traffic. It reads and writes its tokens once, and
keeps only its two normalised inputs, from which the backward pass recomputes the rest.

`swin_block.Weights` describes the padding. `d_x` is the gradient of `x`. Each program sums its own share of the
weights' gradients, so nothing is added atomically and results repeat exactly.
"""

import triton
import triton.language as tl

from taskzoo.models.cuda import swin_block

WINDOW = tl.constexpr(swin_block.WINDOW)
TOKENS = tl.constexpr(swin_block.WINDOW**2)
WIDTH = tl.constexpr(swin_block.WIDTH)
DEPTH = tl.constexpr(swin_block.DEPTH)
HIDDEN = tl.constexpr(swin_block.HIDDEN)


@triton.jit
def _tile(ROWS: tl.constexpr, COLUMNS: tl.constexpr):
    """Return the offsets of a contiguous matrix."""
    return tl.arange(0, ROWS)[:, None] * COLUMNS + tl.arange(0, COLUMNS)[None, :]


@triton.jit
def _places(rows, STRIDE: tl.constexpr, COLUMNS: tl.constexpr):
    """Return the offsets of the first columns of some rows of a matrix."""
    return rows[:, None] * STRIDE + tl.arange(0, COLUMNS)[None, :]


@triton.jit
def _rows(tile, ROWS: tl.constexpr):
    """Return a run of tokens' rows. They have 64 bits, as offsets pass 2**31 from 7 megapixels on."""
    return tl.cast(tile, tl.int64) * ROWS + tl.arange(0, ROWS)


@triton.jit
def _window(index, height, width, SHIFT: tl.constexpr):
    """Return a window's image, its tokens' rows in 64 bits, and across which of the map's edges each has wrapped."""
    across = width // WINDOW
    per_image = height // WINDOW * across
    image = index // per_image
    token = tl.arange(0, TOKENS)
    y = index % per_image // across * WINDOW + token // WINDOW + SHIFT
    x = index % across * WINDOW + token % WINDOW + SHIFT
    region = 2 * (y >= height).to(tl.int32) + (x >= width).to(tl.int32)
    y, x = tl.where(y >= height, y - height, y), tl.where(x >= width, x - width, x)
    return image, (image.to(tl.int64) * height + y) * width + x, region


@triton.jit
def _dot(left, right):
    """Three TF32 products are about as exact as float32, and run on the matrix units. Half precision needs one."""
    return tl.dot(left, right, input_precision="tf32x3")


@triton.jit
def _linear(inputs, weight):
    return _dot(inputs, tl.trans(weight))


@triton.jit
def _normalise(x, CHANNELS: tl.constexpr):
    """Return LayerNorm without its scale and shift, with 1 in the first padding channel; and 1 / its deviation."""
    channel = tl.arange(0, WIDTH)[None, :]
    centred = tl.where(channel < CHANNELS, x - tl.sum(x, 1)[:, None] / CHANNELS, 0.0)
    rstd = tl.rsqrt(tl.sum(centred * centred, 1) / CHANNELS + 1e-5)
    return tl.where(channel == CHANNELS, 1.0, centred * rstd[:, None]), rstd


@triton.jit
def _normalise_backward(d_normed, normed, rstd, CHANNELS: tl.constexpr):
    is_real = tl.arange(0, WIDTH)[None, :] < CHANNELS
    normed, d_normed = normed.to(tl.float32), tl.where(is_real, d_normed, 0.0)
    through_statistics = tl.sum(d_normed, 1)[:, None] + normed * tl.sum(d_normed * normed, 1)[:, None]
    return tl.where(is_real, rstd[:, None] * (d_normed - through_statistics / CHANNELS), 0.0)


@triton.jit
def _gelu(x, UNITS: tl.constexpr):
    """Return GELU, with 1 in the first padding unit; and its slope."""
    cdf = 0.5 * (1 + tl.erf(x * 0.7071067811865476))
    density = tl.exp(-0.5 * x * x) * 0.3989422804014327
    return tl.where(tl.arange(0, HIDDEN)[None, :] == UNITS, 1.0, x * cdf), cdf + x * density


@triton.jit
def _head_places(head, HEADS: tl.constexpr):
    """Return the offsets of a head's query, key and value weights, its columns of `proj`, and its position bias."""
    query = 3 * head * DEPTH * WIDTH + _tile(DEPTH, WIDTH)
    proj = head * DEPTH + _places(tl.arange(0, WIDTH), HEADS * DEPTH, DEPTH)
    bias = head * TOKENS * TOKENS + _tile(TOKENS, TOKENS)
    return query, query + DEPTH * WIDTH, query + 2 * DEPTH * WIDTH, proj, bias


@triton.jit
def _attention(query, key, bias, region, SHIFT: tl.constexpr):
    logits = _linear(query, key) + bias
    if SHIFT:
        logits = tl.where(region[:, None] == region[None, :], logits, -float("inf"))
    weights = tl.exp(logits - tl.max(logits, 1)[:, None])
    return weights * (1 / tl.sum(weights, 1))[:, None]


# Triton would compile again for sizes that are 1 or a multiple of 16, and for each alignment of `keep`.
@triton.jit(do_not_specialize=["keep", "batch", "height", "width"])
def forward(
    tokens, qkv, proj, bias, fc1, fc2, keep, output, normed1, normed2, rstd1, rstd2, batch, height, width,
    CHANNELS: tl.constexpr, HEADS: tl.constexpr, UNITS: tl.constexpr, SHIFT: tl.constexpr, SAVE: tl.constexpr,
):  # fmt: skip
    """A program takes one window through the block."""
    narrow = qkv.dtype.element_ty
    image, rows, region = _window(tl.program_id(0), height, width, SHIFT)
    places = _places(rows, WIDTH, WIDTH)
    x = tl.load(tokens + places)

    normed, rstd = _normalise(x, CHANNELS)
    normed = normed.to(narrow)
    if SAVE:
        tl.store(normed1 + places, normed)
        tl.store(rstd1 + rows, rstd)
    branch = tl.zeros((TOKENS, WIDTH), tl.float32)
    for head in range(HEADS):
        at_query, at_key, at_value, at_proj, at_bias = _head_places(head, HEADS)
        query = _linear(normed, tl.load(qkv + at_query)).to(narrow)
        key = _linear(normed, tl.load(qkv + at_key)).to(narrow)
        value = _linear(normed, tl.load(qkv + at_value)).to(narrow)
        weights = _attention(query, key, tl.load(bias + at_bias), region, SHIFT)
        branch += _linear(_dot(weights.to(narrow), value).to(narrow), tl.load(proj + at_proj))
    x += tl.load(keep + image) * branch

    normed, rstd = _normalise(x, CHANNELS)
    normed = normed.to(narrow)
    if SAVE:
        tl.store(normed2 + places, normed)
        tl.store(rstd2 + rows, rstd)
    hidden, _ = _gelu(_linear(normed, tl.load(fc1 + _tile(HIDDEN, WIDTH))), UNITS)
    branch = _linear(hidden.to(narrow), tl.load(fc2 + _tile(WIDTH, HIDDEN)))
    tl.store(output + places, x + tl.load(keep + batch + image) * branch)


@triton.jit(do_not_specialize=["keep", "batch", "tiles"])
def mlp_backward(
    d_output, normed2, rstd2, fc1, fc2, keep, d_tokens, d_attended, d_fc1, d_fc2, batch, tiles,
    SHARE: tl.constexpr, CHANNELS: tl.constexpr, UNITS: tl.constexpr, ROWS: tl.constexpr,
):  # fmt: skip
    """Writes the gradients of the tokens between the two branches, and of the attention's result."""
    narrow = fc1.dtype.element_ty
    to_hidden, from_hidden = tl.load(fc1 + _tile(HIDDEN, WIDTH)), tl.load(fc2 + _tile(WIDTH, HIDDEN))
    d_to_hidden, d_from_hidden = tl.zeros((WIDTH, HIDDEN), tl.float32), tl.zeros((WIDTH, HIDDEN), tl.float32)
    for tile in range(tl.program_id(0), tiles, tl.num_programs(0)):
        if narrow == tl.float32:  # shared memory cannot hold them all along
            to_hidden = tl.load(fc1 + _tile(HIDDEN, WIDTH))
            from_hidden = tl.load(fc2 + _tile(WIDTH, HIDDEN))
        rows = _rows(tile, ROWS)
        places = _places(rows, WIDTH, WIDTH)
        image = tile // (tiles // batch)
        normed, d_x = tl.load(normed2 + places), tl.load(d_output + places)
        hidden, slope = _gelu(_linear(normed, to_hidden), UNITS)

        d_branch = (d_x * tl.load(keep + batch + image)).to(narrow)
        d_hidden = (_dot(d_branch, from_hidden) * slope).to(narrow)
        d_from_hidden += _dot(tl.trans(d_branch), hidden.to(narrow))
        d_to_hidden += _dot(tl.trans(normed), d_hidden)
        d_x += _normalise_backward(_dot(d_hidden, to_hidden), normed, tl.load(rstd2 + rows), CHANNELS)
        tl.store(d_tokens + places, d_x)
        tl.store(d_attended + places, (d_x * tl.load(keep + image)).to(narrow))
    share = tl.program_id(0) * SHARE
    tl.store(d_fc1 + share + _tile(HIDDEN, WIDTH), tl.trans(d_to_hidden))
    tl.store(d_fc2 + share + _tile(WIDTH, HIDDEN), d_from_hidden)


@triton.jit(do_not_specialize=["windows", "height", "width"])
def attention_backward(
    d_attended, normed1, qkv, proj, bias, d_heads, d_qkv, d_proj, d_bias, windows, height, width,
    SHARE: tl.constexpr, HEADS: tl.constexpr, SHIFT: tl.constexpr,
):  # fmt: skip
    """A program takes one head of many windows. A window's heads run side by side, so its tokens stay cached."""
    narrow = qkv.dtype.element_ty
    head = tl.program_id(0)
    at_query, at_key, at_value, at_proj, at_bias = _head_places(head, HEADS)
    to_query, to_key, to_value = tl.load(qkv + at_query), tl.load(qkv + at_key), tl.load(qkv + at_value)
    from_head, head_bias = tl.load(proj + at_proj), tl.load(bias + at_bias)
    # The sums have the long side first, which suits the matrix units.
    d_to_query, d_to_key = tl.zeros((WIDTH, DEPTH), tl.float32), tl.zeros((WIDTH, DEPTH), tl.float32)
    d_to_value, d_from_head = tl.zeros((WIDTH, DEPTH), tl.float32), tl.zeros((WIDTH, DEPTH), tl.float32)
    d_head_bias = tl.zeros((TOKENS, TOKENS), tl.float32)
    for index in range(tl.program_id(1), windows, tl.num_programs(1)):
        _, rows, region = _window(index, height, width, SHIFT)
        places = _places(rows, WIDTH, WIDTH)
        normed, d_branch = tl.load(normed1 + places), tl.load(d_attended + places)
        query = _linear(normed, to_query).to(narrow)
        key = _linear(normed, to_key).to(narrow)
        value = _linear(normed, to_value).to(narrow)
        weights = _attention(query, key, head_bias, region, SHIFT)

        d_mixed = _dot(d_branch, from_head).to(narrow)
        d_weights = _linear(d_mixed, value)
        d_logits = weights * (d_weights - tl.sum(weights * d_weights, 1)[:, None])
        d_head_bias += d_logits
        weights, d_logits = weights.to(narrow), d_logits.to(narrow)
        d_from_head += _dot(tl.trans(d_branch), _dot(weights, value).to(narrow))
        d_query = _dot(d_logits, key).to(narrow)
        d_key = _dot(tl.trans(d_logits), query).to(narrow)
        d_value = _dot(tl.trans(weights), d_mixed).to(narrow)
        d_to_query += _dot(tl.trans(normed), d_query)
        d_to_key += _dot(tl.trans(normed), d_key)
        d_to_value += _dot(tl.trans(normed), d_value)
        d_head = d_heads + 3 * head * DEPTH + _places(rows, 3 * HEADS * DEPTH, DEPTH)
        tl.store(d_head, d_query)
        tl.store(d_head + DEPTH, d_key)
        tl.store(d_head + 2 * DEPTH, d_value)
    share = tl.program_id(1) * SHARE
    tl.store(d_qkv + share + at_query, tl.trans(d_to_query))
    tl.store(d_qkv + share + at_key, tl.trans(d_to_key))
    tl.store(d_qkv + share + at_value, tl.trans(d_to_value))
    tl.store(d_proj + share + at_proj, d_from_head)
    tl.store(d_bias + share + at_bias, d_head_bias)


@triton.jit
def input_backward(
    d_heads, normed1, rstd1, qkv, d_tokens, CHANNELS: tl.constexpr, HEADS: tl.constexpr, ROWS: tl.constexpr
):
    """Adds the gradient that went through the attention to the one that passed it by."""
    STEP: tl.constexpr = DEPTH if HEADS % 2 else 2 * DEPTH
    rows = _rows(tl.program_id(0), ROWS)
    d_normed = tl.zeros((ROWS, WIDTH), tl.float32)
    for start in range(0, 3 * HEADS * DEPTH, STEP):
        d_part = tl.load(d_heads + start + _places(rows, 3 * HEADS * DEPTH, STEP))
        d_normed += _dot(d_part, tl.load(qkv + start * WIDTH + _tile(STEP, WIDTH)))
    places = _places(rows, WIDTH, WIDTH)
    d_x = _normalise_backward(d_normed, tl.load(normed1 + places), tl.load(rstd1 + rows), CHANNELS)
    tl.store(d_tokens + places, tl.load(d_tokens + places) + d_x)
