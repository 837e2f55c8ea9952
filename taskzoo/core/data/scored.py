"""Chooses what `eval` scores, from `data.split` and from what the weights have seen."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import compress
from pathlib import Path
from typing import Any

from taskzoo.core.data.dividing import SplitKeys, divided, find_trained, for_folds, without_trained
from taskzoo.core.data.listing import Listing
from taskzoo.core.data.seen import Seen
from taskzoo.core.items import ItemT, spread
from taskzoo.errors import UserError
from taskzoo.io.urls import as_named

#: So many training items are kept, for weights whose baseline must still be fitted.
BASELINE_SAMPLES = 2048


def choose_scored(
    listing: Listing[ItemT], keys: SplitKeys, record: Mapping[str, Any]
) -> tuple[Listing[ItemT], str]:
    """Return a listing whose `val` items are those to score, and the choice in words. `record` is the weights'."""
    is_same_data = record.get("fingerprint") == listing.fingerprint or (
        keys.root is not None and record.get("root") == as_named(keys.root)
    )
    held_out = record.get("held_out", []) if is_same_data else []
    seen = Seen.in_record(record)
    if is_same_data and "seen" not in record:
        seen = seen_by_name(listing, keys, held_out)
    is_own_fold = record.get("fold") == keys.fold_record
    if is_own_fold and not is_same_data:  # the folds came with the weights, and say nothing of other data
        listing, keys = replace(listing, fold=None), replace(keys, folds=None)
    if keys.folds and not is_own_fold:
        held_out = []
    else:
        listing = replace(listing, seen=seen)
    # An export has no names, so its digests alone say what its run held out.
    is_runs_split = bool(held_out) or (is_same_data and is_own_fold and "held_out" not in record)
    listing, chosen, words = _split(listing, keys, held_out, is_runs_split)
    if not chosen:
        raise UserError(f"data.split={keys.split}: there is no usable data in {words}. Try data.split=all.")
    scored = set(map(id, chosen))
    train = [item for item in listing.items.get("train", []) if id(item) not in scored]
    kept = {"train": spread(train, BASELINE_SAMPLES)} if train else {}
    listing = replace(listing, items={"val": chosen, **kept})
    if not keys.may_score_trained:
        listing = without_trained(listing, keys, find_trained(chosen, keys, seen), words)
    return listing, words


def may_be_data_of(root: Path | None, record: Mapping[str, Any]) -> bool:
    """Tell before listing it whether `root` is where a run's data was, or where it has moved."""
    if root is None:
        return False
    has_held_out = any(os.path.exists(root / name) for name in record.get("held_out", [])[:1])
    return has_held_out or record.get("root") == as_named(root)


def seen_by_name(listing: Listing[ItemT], keys: SplitKeys, held_out: Sequence[str]) -> Seen:
    """Older weights hold no digests. Of their own data, they have trained on all that they do not name."""
    train = listing.items.get("train", [])
    digests = keys.digests(train)
    if not held_out:
        return Seen().after(trained=digests)
    chosen = set(held_out)
    validates = [place.is_among(chosen) for place in keys.places(train, held_out)]
    return Seen().after(compress(digests, (not each for each in validates)), compress(digests, validates))


def _split(
    listing: Listing[ItemT], keys: SplitKeys, held_out: Sequence[str], is_runs_split: bool
) -> tuple[Listing[ItemT], Sequence[ItemT], str]:
    """Return the listing, divided if need be; the items that `data.split` asks for; and what they are in words."""
    split, found = keys.split, listing.items
    if split == "auto":
        names_test = keys.test_root is not None and keys.val_root is None
        has_val = is_runs_split or keys.folds or found.get("val")
        split = "val" if has_val and not names_test else "test" if names_test or found.get("test") else "all"
    if split == "all":
        return listing, [item for items in found.values() for item in items], "everything"
    listing = for_folds(listing, keys)
    is_whole_training_set = split == "train" and found.get("test") and not (is_runs_split or keys.folds)
    if split == "test" or listing.items.get("val") or is_whole_training_set:
        return listing, found.get(split, []), f"the {split.replace('val', 'validation')} split"
    listing = divided(listing, keys, held_out)
    chooser = f"data.fold={keys.fold}" if keys.folds else f"data.split_seed={keys.split_seed}"
    owner = "the run's" if is_runs_split else f"{chooser}'s"
    return listing, listing.items[split], f"{owner} {'held-out' if split == 'val' else 'training'} files"
