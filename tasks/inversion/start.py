"""Gives a new encoder its starting values: a scheme for its weights, a pretrained trunk, the average code."""

import logging
from collections.abc import Mapping
from pathlib import Path
from typing import cast

from torch import Tensor, nn

from taskzoo.core.paths import existing
from taskzoo.core.protocols import offers, require
from taskzoo.models.style_encoder.trunks import WAY_OUT
from taskzoo.tasks.inversion.protocol import (
    HasDeltas,
    Initialises,
    LoadsTrunk,
    StartsFromAverage,
    StatesIfNew,
)

log = logging.getLogger(__name__)


class EncoderStart:
    """The task's arguments on how to start. Building it checks that `model` has the methods that they need."""

    def __init__(
        self,
        model: nn.Module,
        init: str,
        trunk_start: str,
        from_average: bool,
        files: Mapping[str, str | Path | None],
    ) -> None:
        if init != "none":
            require(model, Initialises, f"task.init={init}")
        if trunk_start != "random":
            require(model, LoadsTrunk, f"task.trunk_start={trunk_start}")
        self.init = init
        self.trunk_start = trunk_start
        self.trunk_key = f"{trunk_start}_file"  # the argument that names the trunk's weights
        self.from_average = from_average
        self.files = files

    def apply(self, model: nn.Module, average: Tensor) -> None:
        """Start `model`, unless it holds saved weights. The trunk comes after `init`, which would redraw it."""
        if offers(model, StatesIfNew) and not model.is_new:
            return
        if offers(model, HasDeltas):
            model.active_deltas.zero_()
        if self.init != "none":
            cast(Initialises, model).initialise(self.init)
        if self.trunk_start != "random":
            file = existing(self.trunk_key, self.files[self.trunk_key], f", {WAY_OUT}")
            cast(LoadsTrunk, model).load_trunk(self.trunk_start, file)
        if not self.from_average:
            return
        if offers(model, StartsFromAverage):
            model.start_from(average)
        else:
            log.warning(
                "task.start_from_average=true has no effect, because %s has no method start_from(average). "
                "Add one, or set task.start_from_average=false.",
                type(model).__name__,
            )
