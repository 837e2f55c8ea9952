"""Divides a DataModule's items into training and validation, and keeps trained ones out of the scores."""

import logging
from collections.abc import Sequence
from itertools import compress
from typing import TYPE_CHECKING

from taskzoo.core.data.seen import Seen
from taskzoo.core.data.splitter import Splitter, are_like_trained
from taskzoo.core.items import Item, ItemT, with_source
from taskzoo.errors import UserError
from taskzoo.io.kinds import some

if TYPE_CHECKING:
    from taskzoo.core.data import AnyData

log = logging.getLogger(__name__)


def divided(
    data: "AnyData", found: dict[str, list[ItemT]], held_out: Sequence[str]
) -> dict[str, list[ItemT]]:
    """Return `found` with a validation split, and add both splits to `data.seen`."""
    if not (train := found.get("train")):
        advice = (
            " All of it is named as validation or test data. To train on it all the same, name its folder as "
            "data.root, or its label file in data.train_on."
        )
        raise UserError(
            f"data.root: {data.root} holds no usable training data.{advice * any(found.values())}"
        )
    if val := found.get("val"):
        data.seen = data.seen.after(trained=data.digests(train))
        is_trained = find_trained(data, val, data.seen)
    elif data.val_root is not None:
        raise UserError(f"data.val_root: {data.val_root} holds no usable data.")
    else:
        train, val = _hold_out(data, train, held_out)
        is_trained = data.seen.are_trained(data.digests(val))
    if data.listing_rules > 2:
        val = without_trained(data, val, is_trained, "validation")
    elif any(is_trained):
        message = (
            "The run keeps its split, in which %d validation sample(s) are trained on. eval leaves them out."
        )
        log.warning(message, sum(is_trained))
    data.seen = data.seen.after(held_out=data.digests(val))
    if data.root is not None and train[0].files:
        _report(data.held_out, val, found.get("test", []))
    return found | {"train": train, "val": val}


def _hold_out(
    data: "AnyData", items: list[ItemT], recorded: Sequence[str]
) -> tuple[list[ItemT], list[ItemT]]:
    """Return the items for training, which `data.seen` then counts as trained, and those for validation."""
    splitter = Splitter(
        fraction=data.val_fraction,
        seed=data.split_seed,
        folds=data.folds,
        fold=data.fold,
        gap=data.val_gap,
        needs_gap=data.listing_rules > 2 and not data.may_score_trained,
        pick=data.choose_sources,
    )
    digests = data.digests(items)
    seen = Seen() if data.may_score_trained and not recorded else data.seen
    division = splitter.divide(data.places(items, recorded), digests, seen, recorded)
    data.held_out, sources, is_training, is_validation = division
    if not (any(is_training) and any(is_validation)):
        raise UserError(f"data.root: {data.root} no longer holds the files this run was split into.")
    data.seen = data.seen.after(trained=compress(digests, is_training), released=digests)
    items = list(map(with_source, items, sources))
    return list(compress(items, is_training)), list(compress(items, is_validation))


def find_trained(data: "AnyData", items: Sequence[Item], seen: Seen) -> list[bool]:
    """Tell which items were trained on, or are too like one that was."""
    digests = data.digests(items) if seen.trained else [()] * len(items)
    if not any(is_trained := seen.are_trained(digests)):
        return is_trained
    return are_like_trained(data.places(items, ()), is_trained, seen.are_held_out(digests))


def without_trained(
    data: "AnyData", items: list[ItemT], is_trained: Sequence[bool], words: str
) -> list[ItemT]:
    """Return what may be scored of `items`, which `words` describe, and count the rest."""
    if data.may_score_trained or not any(is_trained):
        return items
    names = some([item.name for item in compress(items, is_trained)])
    if all(is_trained):
        raise UserError(
            f"All {len(items):,} sample(s) of {words} are trained on, under these names or others: {names}. "
            "Name other data, or score them all the same with data.split=all."
        )
    data.already_trained += sum(is_trained)
    message = "%s sample(s) are not scored, as they or their neighbours in a video are trained on: %s."
    log.warning(message, f"{sum(is_trained):,}", names)
    return [item for item, trained in zip(items, is_trained, strict=True) if not trained]


def _report(held_out: Sequence[str], val: Sequence[Item], test: Sequence[Item]) -> None:
    if held_out:
        origin = f"from {len(held_out):,} source(s) that are held out ({some(held_out)})"
    else:
        origin = f"such as {val[0].name}"
    tested = f" {len(test):,} more are kept for eval data.split=test." if test else ""
    log.info("Validation has %s sample(s), %s.%s", f"{len(val):,}", origin, tested)
