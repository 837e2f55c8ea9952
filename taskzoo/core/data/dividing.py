"""Divides a listing into training and validation, and keeps trained items out of the scores."""

import logging
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from itertools import compress
from pathlib import Path
from typing import Any

from taskzoo.core.data.listing import Listing
from taskzoo.core.data.seen import Digests, Seen
from taskzoo.core.data.splitter import Place, Splitter, are_like_trained
from taskzoo.core.items import Item, ItemT, with_source
from taskzoo.errors import UserError, check_within
from taskzoo.io.kinds import some

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class SplitKeys:
    """What decides a split: a DataModule's attributes and methods of these names."""

    root: Path | None
    val_root: Path | None
    test_root: Path | None
    split: str
    val_fraction: float
    val_gap: int | None
    split_seed: int
    folds: int | None
    fold: int
    listing_rules: int
    digests: Callable[[Sequence[Any]], list[Digests]]
    places: Callable[[Sequence[Any], Sequence[str]], list[Place]]
    choose_sources: Callable[[Iterable[str]], list[str]]
    review_split: Callable[[Listing[Any]], None]

    @property
    def may_score_trained(self) -> bool:
        return self.split in ("all", "train")

    @property
    def fold_record(self) -> list[int] | None:
        return [self.fold, self.folds, self.split_seed] if self.folds else None


def check_folds(folds: int | None, fold: int, val_root: str | Path | None) -> None:
    if folds is None:
        if fold:
            raise UserError(f"data.fold={fold} needs the number of folds. Add data.folds=5.")
        return
    check_within("data.fold", fold, 0, folds - 1)
    if val_root is not None:
        raise UserError(
            "data.folds validates on a part of data.root. Leave data.val_root out, or data.folds."
        )


def for_folds(listing: Listing[ItemT], keys: SplitKeys) -> Listing[ItemT]:
    """Drop the data's own validation split, if folds take its place."""
    if not keys.folds:
        return listing
    items = dict(listing.items)
    if own := items.pop("val", None):
        message = "data.folds splits the training data, so its %d validation sample(s) are not used."
        log.warning(message, len(own))
    return replace(listing, items=items)


def divided(listing: Listing[ItemT], keys: SplitKeys, recorded: Sequence[str]) -> Listing[ItemT]:
    """Give the listing a validation split, and count both splits as seen. A run that has begun has `recorded` it."""
    if not (train := listing.items.get("train")):
        advice = (
            " All of it is named as validation or test data. To train on it all the same, name its folder as "
            "data.root, or its label file in data.train_on."
        )
        raise UserError(
            f"data.root: {keys.root} holds no usable training data.{advice * any(listing.items.values())}"
        )
    if val := listing.items.get("val"):
        listing = replace(listing, seen=listing.seen.after(trained=keys.digests(train)))
        is_trained = find_trained(val, keys, listing.seen)
    elif keys.val_root is not None:
        raise UserError(f"data.val_root: {keys.val_root} holds no usable data.")
    else:
        listing = _hold_out(listing, keys, recorded)
        is_trained = listing.seen.are_trained(keys.digests(listing.items["val"]))
    if keys.listing_rules > 2:
        listing = without_trained(listing, keys, is_trained, "validation")
    elif any(is_trained):
        message = (
            "The run keeps its split, in which %d validation sample(s) are trained on. eval leaves them out."
        )
        log.warning(message, sum(is_trained))
    listing = replace(listing, seen=listing.seen.after(held_out=keys.digests(listing.items["val"])))
    if keys.root is not None and listing.items["train"][0].files:
        _report(listing)
    keys.review_split(listing)
    return listing


def _hold_out(listing: Listing[ItemT], keys: SplitKeys, recorded: Sequence[str]) -> Listing[ItemT]:
    """Take a validation split from the training items, and count the rest as trained."""
    splitter = Splitter(
        fraction=keys.val_fraction,
        seed=keys.split_seed,
        folds=keys.folds,
        fold=keys.fold,
        gap=keys.val_gap,
        needs_gap=keys.listing_rules > 2 and not keys.may_score_trained,
        pick=keys.choose_sources,
    )
    items = listing.items["train"]
    digests = keys.digests(items)
    seen = Seen() if keys.may_score_trained and not recorded else listing.seen
    division = splitter.divide(keys.places(items, recorded), digests, seen, recorded)
    items = list(map(with_source, items, division.sources))
    train, val = list(compress(items, division.is_training)), list(compress(items, division.is_validation))
    if not (train and val):
        raise UserError(f"data.root: {keys.root} no longer holds the files this run was split into.")
    return replace(
        listing,
        items={**listing.items, "train": train, "val": val},
        held_out=division.held_out,
        ignores_seed=division.ignores_seed,
        seen=listing.seen.after(trained=compress(digests, division.is_training), released=digests),
    )


def find_trained(items: Sequence[Item], keys: SplitKeys, seen: Seen) -> list[bool]:
    """Tell which items were trained on, or are too like one that was."""
    digests = keys.digests(items) if seen.trained else [()] * len(items)
    if not any(is_trained := seen.are_trained(digests)):
        return is_trained
    return are_like_trained(keys.places(items, ()), is_trained, seen.are_held_out(digests))


def without_trained(
    listing: Listing[ItemT], keys: SplitKeys, is_trained: Sequence[bool], words: str
) -> Listing[ItemT]:
    """Keep what may be scored of the `val` items, which `words` describe, and count the rest."""
    if keys.may_score_trained or not any(is_trained):
        return listing
    items = listing.items["val"]
    names = some([item.name for item in compress(items, is_trained)])
    if all(is_trained):
        raise UserError(
            f"All {len(items):,} sample(s) of {words} are trained on, under these names or others: {names}. "
            "Name other data, or score them all the same with data.split=all."
        )
    message = "%s sample(s) are not scored, as they or their neighbours in a video are trained on: %s."
    log.warning(message, f"{sum(is_trained):,}", names)
    kept = [item for item, trained in zip(items, is_trained, strict=True) if not trained]
    return replace(listing.with_split("val", kept), already_trained=listing.already_trained + sum(is_trained))


def _report(listing: Listing[ItemT]) -> None:
    val, test = listing.items["val"], listing.items.get("test")
    if listing.held_out:
        origin = f"from {len(listing.held_out):,} source(s) that are held out ({some(listing.held_out)})"
    else:
        origin = f"such as {val[0].name}"
    tested = f" {len(test):,} more are kept for eval data.split=test." if test else ""
    log.info("Validation has %s sample(s), %s.%s", f"{len(val):,}", origin, tested)
