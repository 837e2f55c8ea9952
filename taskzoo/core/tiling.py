"""Runs an image-to-image function over large inputs in bounded memory."""

from collections.abc import Callable, Iterator, Sequence
from itertools import chain

import torch
from torch import Tensor
from torch.nn import functional

from taskzoo.errors import UserError, check_within

MAX_TILE = 65_536

#: A tile's rows and columns.
Window = tuple[slice, slice]
#: A tile's side, or its height and width.
Tile = int | tuple[int, int]


def check_tiling(tile: int | None, overlap: int) -> None:
    """Refuse values of `task.tile` and `task.tile_overlap` that leave no way forward."""
    check_within("task.tile_overlap", overlap, 0, MAX_TILE)
    if tile is None:
        return
    check_within("task.tile", tile, 1, MAX_TILE)
    if overlap >= tile:
        raise UserError(f"task.tile_overlap={overlap} must be from 0 to below task.tile={tile}.")


def tile_starts(length: int, tile: int, overlap: int) -> list[int]:
    """Return where tiles begin along one axis; the last one is flush with the far edge."""
    if length <= tile:
        return [0]
    return [*range(0, length - tile, tile - overlap), length - tile]


def _sides(tile: Tile) -> tuple[int, int]:
    return tile if isinstance(tile, tuple) else (tile, tile)


def _blend_weights(starts: list[int], tile: int, length: int, overlap: int) -> Tensor:
    """Return a row of weights for each tile along one axis. They sum to 1, and vanish smoothly at inner edges."""
    side = min(tile, length)
    distance = torch.minimum(torch.arange(side), torch.arange(side).flip(0)) + 0.5
    ramp = torch.sin((distance / max(overlap, 1)).clamp(max=1) * torch.pi / 2) ** 4
    total = torch.zeros(length)
    for start in starts:
        total[start : start + side] += ramp
    return torch.stack([ramp / total[start : start + side] for start in starts])


def _empty_image(rows: Tensor, height: int, width: int) -> Tensor:
    """Allocate a whole image like `rows`. Integers are interleaved, so that an encoder needs no second copy."""
    if rows.is_floating_point():
        return rows.new_empty(*rows.shape[:-2], height, width)
    return rows.new_empty(*rows.shape[:-3], height, width, rows.shape[-3]).movedim(-1, -3)


def run_tiled(
    function: Callable[..., Tensor],
    inputs: Sequence[Tensor],
    tile: Tile,
    overlap: int,
    scale: int = 1,
    finish: Callable[[Tensor], Tensor] = lambda rows: rows,
    batch_size: int = 1,
) -> Tensor:
    """Apply `function` to overlapping tiles of NCHW `inputs`, and blend its `scale` times larger results.

    Blended rows pass through `finish`, so a result that it narrows is never held whole in float32.
    A call takes the same tile of all N images, and further tiles as long as it stays within `batch_size`.
    """
    count, _, height, width = inputs[0].shape
    high, wide = _sides(tile)
    if height <= high and width <= wide:
        return finish(function(*inputs))

    def run(windows: Sequence[Window]) -> Tensor:
        return function(*(cut_tiles(each, windows) for each in inputs))

    return blend_tiles(run, (height, width), tile, overlap, scale, finish, max(1, batch_size // count))


def cut_tiles(images: Tensor, windows: Sequence[Window]) -> Tensor:
    """Return one batch of these windows of all images, window by window."""
    return torch.cat([images[..., rows, columns] for rows, columns in windows])


def blend_tiles(
    run: Callable[[Sequence[Window]], Tensor],
    size: tuple[int, int],
    tile: Tile,
    overlap: int,
    scale: int = 1,
    finish: Callable[[Tensor], Tensor] = lambda rows: rows,
    windows_per_call: int = 1,
) -> Tensor:
    """Do `run_tiled` for images of `size` that need not exist whole. `run` answers in the order of `cut_tiles`."""
    height, width = size
    high, wide = _sides(tile)
    if not 0 <= overlap < min(high, wide):
        raise ValueError(f"The overlap ({overlap}) must be smaller than the tile ({tile}).")
    tops = tile_starts(height, high, overlap)
    lefts = tile_starts(width, wide, overlap)

    windows = [
        (slice(top, min(top + high, height)), slice(left, min(left + wide, width)))
        for top in tops
        for left in lefts
    ]

    def run_in_batches() -> Iterator[Tensor]:
        for start in range(0, len(windows), windows_per_call):
            batch = windows[start : start + windows_per_call]
            yield from run(batch).float().chunk(len(batch))

    def weights_along(starts: list[int], side: int, length: int) -> Tensor:
        scaled = [start * scale for start in starts]
        weights = _blend_weights(scaled, side * scale, length * scale, overlap * scale)
        return weights.to(band.device, non_blocking=True)

    parts = run_in_batches()
    part = next(parts)
    parts = chain(iter([part]), parts)  # an iterator, which lets go of the tile once it is blended
    band = part.new_zeros(*part.shape[:-1], width * scale)  # the row of tiles being blended
    row_weights = weights_along(tops, high, height)
    column_weights = weights_along(lefts, wide, width)
    result = None  # the finished rows
    for top, next_top, row_weight in zip(tops, [*tops[1:], height], row_weights, strict=True):
        for left, column_weight in zip(lefts, column_weights, strict=True):
            part = next(parts)
            weights = torch.outer(row_weight, column_weight)
            band[..., left * scale : (left + wide) * scale].addcmul_(part, weights)
        settled = (next_top - top) * scale
        rows = finish(band[..., :settled, :])
        if result is None:
            result = _empty_image(rows, height * scale, width * scale)
        result[..., top * scale : next_top * scale, :] = rows
        if next_top < height:
            band = functional.pad(band[..., settled:, :], (0, 0, 0, settled))
    assert result is not None
    return result
