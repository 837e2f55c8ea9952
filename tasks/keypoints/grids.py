"""Brings a model's heatmaps, at whatever strides it has, onto the grids that targets and decoding use.

Those have the strides 4 and 2, and cell i at stride s lies at position s * i of the input.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from taskzoo.core.protocols import offers
from taskzoo.core.published import Signature
from taskzoo.datamodules.keypoints.geometry import SIZE_MULTIPLE, Size
from taskzoo.errors import UserError
from taskzoo.models.outputs import shape_in_words, wrong_output
from taskzoo.tasks.keypoints.heatmaps import Heatmaps
from taskzoo.tasks.keypoints.protocol import PlacesCells, StatesInputSize, StatesStrides

UNSTATED_STRIDES = ((4, 2), (4,), (2,))
OUTPUT_NAMES = {4: "heatmaps_quarter", 2: "heatmaps_half"}


class Axis(NamedTuple):
    """Where a model's cells lie along one side of the input."""

    first: float
    step: float


def fixed_size(model: nn.Module) -> Size | None:
    """Return the only input size that a model takes, if it has one."""
    return model.fixed_input_size if offers(model, StatesInputSize) else None


class ModelGrid:
    """What a model says about its heatmaps. It is asked once, and holds for the model's EMA too."""

    def __init__(self, model: nn.Module, keypoint_count: int) -> None:
        self.keypoint_count = keypoint_count
        self.fixed_size = fixed_size(model)
        self.strides = _stated_strides(model) if offers(model, StatesStrides) else ()
        self.places_cells = offers(model, PlacesCells)

    def run(self, model: nn.Module, image: Tensor, **keywords: Any) -> Heatmaps:
        """Return the model's heatmaps in float32, or say what is wrong with its output."""
        size = (image.shape[2], image.shape[3])
        if self.fixed_size is not None and self.fixed_size != size:
            raise UserError(
                f"model: {type(model).__name__} takes {shape_in_words(self.fixed_size)} px only, but got "
                f"{shape_in_words(size)}. Use task.framing=fit or box with that data.crop_size, and no data.train_size."
            )
        outputs = self._by_stride(model, model(image, **keywords), image.shape)
        ours = (4, 2) if len(outputs) == 2 else (4,) if min(outputs) > 3 else (2,)
        heatmaps = {}
        for target, (stride, maps) in zip(ours, outputs.items(), strict=True):
            rows, columns = self._axes(model, stride, size, maps)
            maps = _resample(maps.float(), columns, target, size[1] // target)
            heatmaps[target] = _resample(maps.mT, rows, target, size[0] // target).mT
        return heatmaps

    def _by_stride(self, model: nn.Module, output: Any, shape: Sequence[int]) -> dict[float, Tensor]:
        parts = output if isinstance(output, tuple | list) else [output]
        is_stated = bool(self.strides)
        choices = [self.strides] if is_stated else UNSTATED_STRIDES

        def wanted(stride: float) -> tuple[int, ...]:
            return shape[0], self.keypoint_count, int(shape[2] / stride), int(shape[3] / stride)

        def fits(part: Any, stride: float) -> bool:
            if not (isinstance(part, Tensor) and part.ndim == 4 and part.shape[:2] == wanted(stride)[:2]):
                return False
            # A backbone whose patches do not divide the input pads it, which adds a few cells.
            most = SIZE_MULTIPLE / stride if is_stated else 1
            return all(0 <= part.shape[axis] - wanted(stride)[axis] < most for axis in (2, 3))

        for strides in choices:
            if len(parts) == len(strides) and all(map(fits, parts, strides)):
                return dict(zip(strides, parts, strict=True))
        named = [f"{shape_in_words(wanted(stride))} (stride {stride:g})" for stride in choices[0]]
        words = " and ".join(named) if is_stated else f"{named[0]}, of {named[1]}, or both in that order"
        advice = "" if is_stated else ". For other strides, give the model an attribute heatmap_strides"
        raise wrong_output(
            model,
            output,
            f"heatmaps of {words}, for {self.keypoint_count} keypoints in images of {shape_in_words(shape)}{advice}",
        )

    def _axes(self, model: Any, stride: float, size: Size, maps: Tensor) -> list[Axis]:
        if not self.places_cells:
            return [Axis(0, stride)] * 2
        return [Axis(*model.cell_grid(side, cells)) for side, cells in zip(size, maps.shape[2:], strict=True)]

    def signature(self, model: nn.Module, image: Tensor, names: Sequence[str]) -> Signature:
        """Describe the model's own outputs, by running it on `image`."""
        size = (image.shape[2], image.shape[3])
        parts = self._by_stride(model, model(image), image.shape)
        outputs = {}
        for number, (stride, maps) in enumerate(parts.items()):
            rows, columns = self._axes(model, stride, size, maps)
            place = f"position {stride:g} i"
            if not rows == columns == (0, stride):
                place = f"x = {columns.first:g} + {columns.step:g} i and y = {rows.first:g} + {rows.step:g} i"
            name = OUTPUT_NAMES[int(stride)] if stride in OUTPUT_NAMES else f"heatmaps_{number}"
            outputs[name] = (
                f"N x K x H/{stride:g} x W/{stride:g} with cell i at {place}, 0..1, channels: {', '.join(names)}"
            )
        inputs = {"image": f"N x {image.shape[1]} x H x W, pixel / 255 - 0.5"}
        return Signature(inputs, outputs, None if self.fixed_size else SIZE_MULTIPLE)


def _stated_strides(model: Any) -> tuple[float, ...]:
    strides = tuple(model.heatmap_strides) if isinstance(model.heatmap_strides, Sequence) else ()
    are_numbers = all(isinstance(each, int | float) and 1 <= each <= SIZE_MULTIPLE for each in strides)
    if not (are_numbers and (len(strides) == 1 or (len(strides) == 2 and strides[0] > strides[1]))):
        raise UserError(
            f"model: {type(model).__name__}.heatmap_strides is {model.heatmap_strides!r}, but must list one or two "
            f"numbers from 1 to {SIZE_MULTIPLE}, the coarsest first, as in (8,)."
        )
    return strides


def _resample(maps: Tensor, axis: Axis, stride: int, count: int) -> Tensor:
    """Interpolate the last dimension linearly. Unlike `grid_sample`, a product has a deterministic gradient."""
    cells = maps.shape[-1]
    if axis == (0, stride) and cells == count:
        return maps
    places = (torch.arange(count, device=maps.device) * stride - axis.first) / axis.step
    distances = torch.arange(cells, device=maps.device)[:, None] - places.clamp(0, cells - 1)
    reach = max(1, round(stride / axis.step))  # finer cells are averaged, so that none is skipped
    weights = (1 - distances.abs() / reach).clamp(min=0)
    with torch.autocast(maps.device.type, enabled=False):
        return maps @ (weights / weights.sum(0))


def with_flip_test(heatmaps: Heatmaps, of_mirrored: Heatmaps, partners: Tensor) -> Heatmaps:
    """Average the maps of an image with those of its mirror image, in which channel k is `partners[k]`."""
    averaged = {}
    for stride, maps in heatmaps.items():
        # Cell i mirrors to cell w - i, so the first column has no counterpart.
        turned = of_mirrored[stride].index_select(1, partners).flip(3)
        averaged[stride] = (maps + torch.cat([maps[..., :1], turned[..., :-1]], 3)) / 2
    return averaged
