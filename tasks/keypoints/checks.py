"""Checks that the task's keys suit its model."""

from collections.abc import Sequence

from torch import nn

from taskzoo.core.protocols import offers
from taskzoo.errors import UserError
from taskzoo.tasks.keypoints.grids import fixed_size
from taskzoo.tasks.keypoints.protocol import FindsCentres, StatesInputChannels, StatesOutputRange


def has_linear_output(model: nn.Module) -> bool:
    return offers(model, StatesOutputRange) and model.has_linear_output


def check_model(
    model: nn.Module, neighbour_offset: int, framing: str, losses: Sequence[str], animals: object
) -> None:
    if not animals and offers(model, FindsCentres):
        raise UserError(
            f"model: {type(model).__name__} finds several animals. Set task.animals=auto, or a count."
        )
    if offers(model, StatesInputChannels) and model.in_channels != (9 if neighbour_offset else 3):
        raise UserError(
            f"task.neighbour_offset={neighbour_offset} does not fit a network with {model.in_channels} "
            "input channels: 3 go with 0, and 9 with a count of frames such as 5."
        )
    if framing == "frame" and fixed_size(model):
        raise UserError(
            "task.framing=frame gives the network images of any size, but this one takes a single size. "
            "Set task.framing=fit, or box."
        )
    if "kl" in losses and has_linear_output(model):
        raise UserError(
            "task.losses.kl needs heatmaps above 0, and published HRNet and ViTPose heads end without a sigmoid. "
            "Set task.losses.kl=null task.losses.clamp=1, or use experiment=keypoints_vitpose."
        )
