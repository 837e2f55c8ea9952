"""What optical flow asks of a model. Only `FlowModel` is required.

`staged_flow` and `iterated_flow` should do their work by calling the model, as in `self(first, second, ...)`.
DeepSpeed's stage 3, `compile` and `activation_checkpointing` act on a module only when it is called.
"""

from collections.abc import Mapping, Sequence
from typing import Any, Protocol

from torch import Tensor

from taskzoo.core.protocols import offers, require
from taskzoo.core.tracing import is_exporting
from taskzoo.errors import UserError
from taskzoo.losses.flow import SCALE_WEIGHTS
from taskzoo.models.flow_output import FlowOutput


class FlowModel(Protocol):
    def forward(self, first: Tensor, second: Tensor) -> Tensor:
        """Return the N x 2 x H x W flow in pixels, x then y, for N x C x H x W frames in 0..1 of any size."""


class Staged(Protocol):
    """A model whose earlier estimates are trained too."""

    def staged_flow(self, first: Tensor, second: Tensor) -> FlowOutput:
        """Return the final flow with the estimates that led to it."""


class Iterative(Protocol):
    """A model that refines its flow as often as `task.iterations` and `task.train_iterations` say."""

    def forward(self, first: Tensor, second: Tensor, iterations: int) -> Tensor:
        """Return the flow after the last iteration."""

    def iterated_flow(self, first: Tensor, second: Tensor, iterations: int) -> FlowOutput:
        """Return the final flow with the flow after each iteration."""


class UsualIterations(Protocol):
    """An `Iterative` model that says what `task.iterations=null` means for it."""

    usual_iterations: int


class FixedChannels(Protocol):
    """A model that says how many channels its frames have."""

    channels: int


class AdaptsWeights(Protocol):
    """A model that can start from weights that were trained on another number of channels."""

    def adapt_weights(self, state: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """Return `state` with its tensors changed to fit this model."""


def channels_for(model: object, channels: int | None) -> int:
    """Return `task.channels`, which a model that names its own must agree with."""
    if not offers(model, FixedChannels):
        return 3 if channels is None else channels
    if channels not in (None, model.channels):
        name = type(model).__name__
        raise UserError(
            f"task.channels={channels}, but {name}.channels is {model.channels}. Make them equal."
        )
    return model.channels


def opts_into(model: object, protocol: Any, method: str) -> bool:
    """Whether `model` has `method`. One that does must meet all of `protocol`, so that no slip goes unseen."""
    if not hasattr(model, method):
        return False
    require(model, protocol, f"training with {method}()")
    return True


def checked_flow(model: object, frames: Tensor, flow: object, role: str = "its flow") -> Tensor:
    """Return what `model` made of `frames`, or say how it differs from a flow of their size."""
    name = type(model).__name__
    if not isinstance(flow, Tensor):
        raise UserError(f"model: {name} must give one tensor as {role}, not a {type(flow).__name__}.")
    count, _, height, width = frames.shape
    wanted = (count, 2, height, width)
    # An export's sizes are symbols, and comparing them would constrain the graph.
    if not is_exporting() and flow.shape != wanted:
        raise UserError(
            f"model: {name} gave {tuple(flow.shape)} as {role}, but frames of {tuple(frames.shape)} need "
            f"{wanted}: x and y for every pixel."
        )
    return flow


def checked_output(model: object, frames: Tensor, output: object) -> FlowOutput:
    """Return what `model` made of `frames`, or say why the loss cannot read it."""
    name = type(model).__name__
    if not isinstance(output, FlowOutput):
        raise UserError(
            f"model: {name} must give its stages as a taskzoo.models.flow_output.FlowOutput, "
            f"not a {type(output).__name__}."
        )
    checked_flow(model, frames, output.flow)
    if len(output.stages) == 0:
        raise UserError(
            f"model: {name} gave no stages, so there is nothing to train. Give at least its flow."
        )
    if len(output.mixtures) not in (0, len(output.stages)):
        raise UserError(f"model: {name} must give one mixture for each stage, or none.")
    for mixture in output.mixtures:
        checked_flow(model, frames, mixture, "a mixture")
    if output.pyramid_stride is None:
        for stage in output.stages:
            checked_flow(model, frames, stage, "a stage without pyramid_stride")
    elif not _is_pyramid_over(frames, output.stages, output.pyramid_stride):
        raise UserError(
            f"model: {name} must give a pyramid of {len(SCALE_WEIGHTS)} N x 2 x h x w stages, coarsest first, "
            f"whose last covers frames of {tuple(frames.shape)} at pyramid_stride={output.pyramid_stride}."
        )
    return output


def _is_pyramid_over(frames: Tensor, stages: Sequence[Tensor], stride: int) -> bool:
    count, _, height, width = frames.shape
    are_flows = all(isinstance(each, Tensor) and each.shape[:-2] == (count, 2) for each in stages)
    if not are_flows or len(stages) != len(SCALE_WEIGHTS):
        return False
    rows, columns = stages[-1].shape[2:]
    return stride * rows >= height and stride * columns >= width
