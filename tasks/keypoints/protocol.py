"""What the keypoints task asks of a model. Only `HeatmapModel` is required."""

from collections.abc import Mapping, Sequence
from typing import Protocol

from torch import Tensor


class HeatmapModel(Protocol):
    """Any module that turns images into one heatmap for each keypoint."""

    def forward(self, image: Tensor) -> Tensor | Sequence[Tensor]:
        """Map N x C x H x W in -0.5..0.5, with sides that are multiples of 32, to heatmaps in 0..1.

        Return N x K x H/4 x W/4, or N x K x H/2 x W/2, or both in that order. For others, see `StatesStrides`.
        """


class StatesStrides(Protocol):
    """Lets a model have any one or two strides from 1 to 32, such as (8,) or (3.5,). The coarsest comes first."""

    heatmap_strides: Sequence[float]


class PlacesCells(Protocol):
    """For a model whose cell i does not lie at position stride * i."""

    def cell_grid(self, side: int, cells: int) -> tuple[float, float]:
        """Return the first cell's position along a side of the input, and the step to the next."""


class StatesInputSize(Protocol):
    """For a model that may take one height and width only. None means any."""

    fixed_input_size: tuple[int, int] | None


class StatesOutputRange(Protocol):
    """For a model that may end without a sigmoid, so that its heatmaps can leave 0..1."""

    has_linear_output: bool


class StatesKeypointCount(Protocol):
    """Lets the task number keypoints that have no names, and check the names before any image is run."""

    keypoint_count: int


class StatesInputChannels(Protocol):
    """Lets the task check `neighbour_offset` before any image is run."""

    in_channels: int


class AdaptsKeypoints(Protocol):
    """Lets fine-tuning keep each keypoint's weights by its name."""

    def adapt_keypoints(
        self, state: Mapping[str, Tensor], old: Sequence[str], new: Sequence[str]
    ) -> dict[str, Tensor]:
        """Fit `state`, which learnt the keypoints `old`, to `new`. A tensor that is left out starts afresh."""


class FindsCentres(Protocol):
    """Required under `task.animals`. The model's usual heatmaps are then those of the animal in a crop's middle."""

    #: The height and width of those crops.
    crop_size: tuple[int, int]
    #: If false, frames are run in tiles of 128 px, the size of the crops that the centres are learnt from.
    centres_take_any_size: bool

    def forward(self, image: Tensor, centres: bool) -> Tensor | Sequence[Tensor]:
        """With `centres=True`, return one heatmap at the usual strides, which has a peak for each animal."""
