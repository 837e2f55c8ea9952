"""The ranges of the arguments that RAFT and SEA-RAFT share."""

from collections.abc import Sequence
from typing import Annotated

from pydantic import Field

from taskzoo.core.bounds import MAX_WIDTH, Width
from taskzoo.errors import UserError

Levels = Annotated[int, Field(ge=1, le=8)]
Radius = Annotated[int, Field(ge=0, le=32)]
CorrelationWidths = Annotated[Sequence[Width], Field(min_length=1, max_length=2)]
FlowWidths = Annotated[Sequence[Width], Field(min_length=2, max_length=2)]
MotionWidth = Annotated[int, Field(ge=3, le=MAX_WIDTH)]
MaskWidth = Annotated[int, Field(ge=0, le=MAX_WIDTH)] | None


def check_encoder_widths(widths: Sequence[int]) -> None:
    if len(widths) != 4 or widths[0] != widths[1]:
        raise UserError(f"model.encoder_widths={list(widths)} must be four widths, the first two equal.")
