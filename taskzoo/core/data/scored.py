"""Chooses what `eval` scores, from `data.split` and from what the weights have seen."""

import math
import os
from collections.abc import Mapping, Sequence
from itertools import compress
from typing import TYPE_CHECKING, Any

from taskzoo.core.data.dividing import find_trained, without_trained
from taskzoo.core.data.seen import Seen
from taskzoo.core.items import Item
from taskzoo.errors import UserError

if TYPE_CHECKING:
    from taskzoo.core.data import AnyData

#: So many training items are kept, for weights whose baseline must still be fitted.
BASELINE_SAMPLES = 2048

Found = dict[str, list[Item]]


def choose_scored(data: "AnyData", record: Mapping[str, Any]) -> str:
    """List `data`, and make its `val` items those to score. `record` is the weights' `split_record`."""
    # Other rules could put the run's training files among its held-out ones.
    if data.split != "all" and _may_be_data_of(data, record):
        data.listing_rules = record.get("listing_rules", 1)
    found = data.find_usable()
    is_same_data = record.get("fingerprint") == data.fingerprint or (
        data.root is not None and record.get("root") == str(data.root)
    )
    held_out = record.get("held_out", []) if is_same_data else []
    seen = Seen.in_record(record)
    if is_same_data and "seen" not in record:
        seen = seen_by_name(data, found.get("train", []), held_out)
    is_own_fold = record.get("fold") == data.fold_record()
    if is_own_fold and not is_same_data:
        data.folds = None  # it came with the weights, and says nothing of other data
    if data.folds and not is_own_fold:
        held_out = []
    else:
        data.seen = seen
    # An export has no names, so its digests alone say what its run held out.
    is_runs_split = bool(held_out) or (is_same_data and is_own_fold and "held_out" not in record)
    chosen, words = _split(data, found, held_out, is_runs_split)
    if not chosen:
        raise UserError(f"data.split={data.split}: there is no usable data in {words}. Try data.split=all.")
    scored = set(map(id, chosen))
    train = [item for item in (data.items or found).get("train", []) if id(item) not in scored]
    if not data.may_score_trained:
        chosen = without_trained(data, chosen, find_trained(data, chosen, seen), words)
    spread = train[:: math.ceil(len(train) / BASELINE_SAMPLES) or 1]
    data.items = {"val": chosen} | ({"train": spread} if spread else {})
    return words


def _may_be_data_of(data: "AnyData", record: Mapping[str, Any]) -> bool:
    """Tell before listing it whether `data.root` is where a run's data was, or where it has moved."""
    if data.root is None:
        return False
    has_held_out = any(os.path.exists(data.root / name) for name in record.get("held_out", [])[:1])
    return has_held_out or record.get("root") == str(data.root)


def seen_by_name(data: "AnyData", train: Sequence[Item], held_out: Sequence[str]) -> Seen:
    """Older weights hold no digests. Of their own data, they have trained on all that they do not name."""
    digests = data.digests(train)
    if not held_out:
        return Seen().after(trained=digests)
    chosen = set(held_out)
    validates = [place.is_among(chosen) for place in data.places(train, held_out)]
    return Seen().after(compress(digests, (not each for each in validates)), compress(digests, validates))


def _split(
    data: "AnyData", found: Found, held_out: Sequence[str], is_runs_split: bool
) -> tuple[list[Item], str]:
    """Return the items that `data.split` asks for, and what they are in words."""
    split = data.split
    if split == "auto":
        names_test = data.test_root is not None and data.val_root is None
        has_val = is_runs_split or data.folds or found.get("val")
        split = "val" if has_val and not names_test else "test" if names_test or found.get("test") else "all"
    if split == "all":
        return [item for items in found.values() for item in items], "everything"
    found = data.for_folds(found)
    is_whole_training_set = split == "train" and found.get("test") and not (is_runs_split or data.folds)
    if split == "test" or found.get("val") or is_whole_training_set:
        return found.get(split, []), f"the {split.replace('val', 'validation')} split"
    data.divide(found, held_out)
    chooser = f"data.fold={data.fold}" if data.folds else f"data.split_seed={data.split_seed}"
    owner = "the run's" if is_runs_split else f"{chooser}'s"
    return data.items[split], f"{owner} {'held-out' if split == 'val' else 'training'} files"
