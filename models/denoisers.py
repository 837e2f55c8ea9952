"""What the networks of the diffusion task share: class embeddings, the input of an image condition, and limits."""

import logging
from collections.abc import Mapping, Sequence
from typing import Annotated, Any

from pydantic import Field
from torch import Tensor, nn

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


def condition_stem(channels: int, stem: nn.Conv2d) -> nn.Conv2d | None:
    """Return the part of the first convolution that reads an image condition, or None for no channels.

    It is a layer of its own and starts at zero, so weights without one load whole and keep their output.
    """
    if not channels:
        return None
    geometry: Any = stem.kernel_size, stem.stride, stem.padding
    added = nn.Conv2d(channels, stem.out_channels, *geometry, bias=False)  # type: ignore[misc]
    nn.init.zeros_(added.weight)
    return added


def joined(stem: nn.Module, added: nn.Module | None, noisy: Tensor, condition: Tensor | None) -> Tensor:
    """Convolve `noisy` and `condition` as if they were concatenated."""
    if (added is None) != (condition is None):
        raise UserError(
            f"This network was trained {'without' if added is None else 'with'} an image condition."
        )
    features: Tensor = stem(noisy)
    return features if added is None else features + added(condition)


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
