"""Gets heatmaps from a model, whole or in tiles, and reads their strides off their shapes."""

from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.nn import functional

from taskzoo.core.tiling import run_tiled
from taskzoo.models.outputs import shape_in_words, wrong_output

#: N x K x h x w maps by their stride, the coarsest first. Cell i at stride s is position s * i.
Heatmaps = dict[int, Tensor]

STRIDE_CHOICES = ((4, 2), (4,), (2,))
COARSEST = 4


def run_model(model: nn.Module, image: Tensor, keypoint_count: int) -> Heatmaps:
    """Return the model's heatmaps in float32, or say what is wrong with its output."""
    output = model(image)
    parts = output if isinstance(output, tuple | list) else [output]
    shapes = [part.shape if isinstance(part, Tensor) else None for part in parts]
    count, _, height, width = image.shape
    wanted = {stride: (count, keypoint_count, height // stride, width // stride) for stride in (4, 2)}
    for strides in STRIDE_CHOICES:
        if shapes == [wanted[stride] for stride in strides]:
            return {stride: part.float() for stride, part in zip(strides, parts, strict=True)}
    raise wrong_output(
        model,
        output,
        f"heatmaps of {shape_in_words(wanted[4])} (stride 4), of {shape_in_words(wanted[2])} (stride 2), "
        f"or both in that order, for {keypoint_count} keypoints in images of {shape_in_words(image.shape)}",
    )


def run_in_tiles(run: Callable[[Tensor], Heatmaps], image: Tensor, tile: int) -> Heatmaps:
    """Return `run(image)`, blended from overlapping tiles if the image is larger than `tile`."""
    if max(image.shape[-2:]) <= tile:
        return run(image)
    channels: dict[int, int] = {}

    # Tiling takes one size in and out, so the image and the finer maps are folded into channels at stride 4.
    def run_folded(folded_image: Tensor) -> Tensor:
        heatmaps = run(functional.pixel_shuffle(folded_image, COARSEST))
        folded = {
            stride: functional.pixel_unshuffle(maps, COARSEST // stride) for stride, maps in heatmaps.items()
        }
        channels.update({stride: maps.shape[1] for stride, maps in folded.items()})
        return torch.cat(list(folded.values()), 1)

    side = tile // COARSEST
    joined = run_tiled(run_folded, [functional.pixel_unshuffle(image, COARSEST)], side, side // 4)
    parts = zip(channels, joined.split(list(channels.values()), 1), strict=True)
    return {stride: functional.pixel_shuffle(maps, COARSEST // stride) for stride, maps in parts}


def by_stride(heatmaps: tuple[Tensor, ...], image: Tensor) -> Heatmaps:
    """Return a prediction's heatmaps for `image` with their strides."""
    return {image.shape[-1] // maps.shape[-1]: maps for maps in heatmaps}
