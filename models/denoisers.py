"""What the networks of the diffusion task share: class embeddings, the input of an image condition, and limits."""

import logging
from collections.abc import Mapping, Sequence
from typing import Annotated

import torch
from pydantic import Field
from torch import Tensor

from taskzoo.errors import UserError

log = logging.getLogger(__name__)

ClassCount = Annotated[int, Field(ge=0, le=10**6)]
ConditionChannels = Annotated[int, Field(ge=0, le=4096)]
TimeScale = Annotated[float, Field(gt=0, le=1000)]


def check_sides(network: str, noisy: Tensor, multiple: int) -> None:
    if noisy.shape[2] % multiple or noisy.shape[3] % multiple:
        raise UserError(
            f"This {network} takes sides that are multiples of {multiple}, not {noisy.shape[2]} x {noisy.shape[3]}."
        )


def with_condition(noisy: Tensor, condition: Tensor | None, channels: int) -> Tensor:
    """Join an image condition of so many `channels` to the noisy image, behind its own."""
    if (given := 0 if condition is None else condition.shape[1]) != channels:
        raise UserError(f"This network takes an image condition of {channels} channels, not {given}.")
    return noisy if condition is None else torch.cat([noisy, condition.to(noisy.dtype)], 1)


def adapt_class_tables(
    state: Mapping[str, Tensor], tables: Sequence[str], old: Sequence[str], new: Sequence[str]
) -> dict[str, Tensor]:
    """Keep the rows of these `tables` by class name. New classes start as the last row, which is "no class"."""
    if any(len(state[key]) != len(old) + 1 for key in tables):
        log.warning("The weights name no classes, so their embeddings are taken to be in this run's order.")
        return dict(state)
    rows = {name: row for row, name in enumerate(old)}
    return {**state, **{key: state[key][[*(rows.get(name, -1) for name in new), -1]] for key in tables}}


def adapt_optional_table(
    state: Mapping[str, Tensor], table: str, time_bias: str, old: Sequence[str], new: Sequence[str]
) -> dict[str, Tensor]:
    """Do the same for a network that has `table` only if it has classes, and adds it right after `time_bias`."""
    if time_bias not in state:  # the weights are those of another network
        return dict(state)
    adapted = adapt_class_tables({table: 0 * state[time_bias][None], **state}, [table], old, new)
    if not new:  # "no class" is all that remains, and a constant embedding acts as a bias
        adapted[time_bias] = state[time_bias] + adapted.pop(table)[-1]
    return adapted
