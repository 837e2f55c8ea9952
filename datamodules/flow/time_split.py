"""Divides a single series into an earlier part for training and a later one for validation."""

import logging
from collections.abc import Sequence
from dataclasses import replace

from taskzoo.datamodules.flow.batch import FlowItem
from taskzoo.errors import UserError

log = logging.getLogger(__name__)

#: The share of a series that lies between the two parts, unless `data.val_gap` says otherwise.
USUAL_GAP = 0.02


def is_one_series(items: Sequence[FlowItem]) -> bool:
    return (
        len(items) > 1 and items[0].format in ("g5nr", "frames") and len({item.source for item in items}) == 1
    )


def split_by_time(
    items: Sequence[FlowItem], fraction: float, gap: int | None, overlap: int, held_out: Sequence[str]
) -> tuple[list[FlowItem], list[FlowItem]]:
    """Return the samples for training, and those for validation, of which each is now its own source.

    Args:
        items: the series, in order of time.
        fraction: the share at its end that is for validation.
        gap: how many samples are left out between the two, besides those that share a frame with validation.
        overlap: with how many of the samples before it a sample shares a frame.
        held_out: the names of the samples that an earlier run chose, which then replace `fraction`.
    """
    count = min(max(round(fraction * len(items)), 1), len(items) - 1)
    chosen = set(held_out) or {item.name for item in items[-count:]}
    start = next((index for index, item in enumerate(items) if item.name in chosen), len(items))
    later = [replace(item, source=item.name) for item in items[start:] if item.name in chosen]
    left_out = overlap + (int(USUAL_GAP * start) if gap is None else gap)
    if left_out < start:
        log.info("The data is one series, so its end is held out, after a gap of %d sample(s).", left_out)
        return list(items[: start - left_out]), later
    if gap:
        raise UserError(
            f"data.val_gap={gap} leaves none of the series' {len(items):,} samples to train on. Lower it."
        )
    log.warning(
        "The series is too short for a gap, so training and validation share a frame, which flatters the scores. "
        "Name other data with data.val_root."
    )
    return list(items[:start]), later
