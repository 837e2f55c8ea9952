"""What super-resolution asks of a model. Only `Upscaler` is required."""

from typing import Protocol

from torch import Tensor

from taskzoo.core.tracing import is_exporting
from taskzoo.errors import UserError


class Upscaler(Protocol):
    def forward(self, image: Tensor) -> Tensor:
        """Enlarge N x C x H x W images in 0..1, of any size, by `task.scale`."""


class Windowed(Protocol):
    """A model that works in square windows. `task.padding=paper` pads to a multiple of their side."""

    window: int


class TakesNeighbours(Protocol):
    """A model for `task.neighbours`, whose input has so many planes from either side after the plane's own."""

    neighbours: int


class Staged(Protocol):
    """A model with something to do before it is used, such as freezing parameters that get no gradient."""

    def prepare_for(self, stage: str) -> None:
        """Called once before each of `fit`, `validate` and `predict`. An ONNX export counts as the last."""


def checked_output(model: object, image: Tensor, output: object, scale: int, channels: int) -> Tensor:
    """Return what `model` made of `image`, or say how it differs from an enlargement by `scale`."""
    name = type(model).__name__
    if not isinstance(output, Tensor):
        raise UserError(f"model: {name} must return one tensor of images, not a {type(output).__name__}.")
    count, _, height, width = image.shape
    wanted = (count, channels, scale * height, scale * width)
    # An export's sizes are symbols, and comparing them would constrain the graph.
    if not is_exporting() and output.shape != wanted:
        raise UserError(
            f"model: {name} turned {tuple(image.shape)} into {tuple(output.shape)}, but task.scale={scale} "
            f"needs {wanted}. Give the model the task's scale and channels, and crop any padding that it adds."
        )
    return output
