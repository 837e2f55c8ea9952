"""Checks of the task's keys, and of how they suit its model."""

from collections.abc import Mapping, Sequence

from torch import nn

from taskzoo.core.protocols import offers
from taskzoo.core.tiling import MAX_TILE
from taskzoo.datamodules.keypoints.geometry import SIZE_MULTIPLE
from taskzoo.errors import UserError, check_within
from taskzoo.tasks.keypoints import anatomy
from taskzoo.tasks.keypoints.grids import fixed_size
from taskzoo.tasks.keypoints.protocol import StatesInputChannels, StatesOutputRange

#: `pck_threshold` and the sigmas of OKS are shares of an object's size.
SHARE_RANGE = (1e-6, 100)


def has_linear_output(model: nn.Module) -> bool:
    return offers(model, StatesOutputRange) and model.has_linear_output


def check_model(model: nn.Module, neighbour_offset: int, framing: str, losses: Sequence[str]) -> None:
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


def check_thresholds(pck_threshold: float, min_confidence: float, tile: int) -> None:
    check_within("task.pck_threshold", pck_threshold, *SHARE_RANGE)
    check_within("task.min_confidence", min_confidence, 0, 1)
    check_within("task.tile", tile, 4 * SIZE_MULTIPLE, MAX_TILE)
    if tile % (4 * SIZE_MULTIPLE):
        raise UserError(f"task.tile={tile} must be a multiple of {4 * SIZE_MULTIPLE}.")


def parse_sigmas(given: Mapping[str, float] | None, names: Sequence[str]) -> dict[str, float]:
    """Return `task.oks_sigmas` by name."""
    sigmas = {str(name): sigma for name, sigma in (given or {}).items()}
    for name in anatomy.named("task.oks_sigmas", list(sigmas), names):
        check_within(f"task.oks_sigmas.{name}", sigmas[name], *SHARE_RANGE)
    return sigmas
