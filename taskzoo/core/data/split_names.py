"""The one list of words by which a folder or a label file says that it is for training, validation or tests."""

import os
import re
from collections.abc import Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from itertools import groupby
from pathlib import Path

from taskzoo.core.items import Item, ItemT
from taskzoo.errors import UserError
from taskzoo.io.files import as_unpacked, relative_name
from taskzoo.io.kinds import some

SPLIT_WORDS = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("val", "valid", "validation"), "val"),
    **dict.fromkeys(("test", "testing"), "test"),
}
#: These suggest data that must not be trained on, but not which split it is.
DOUBTFUL_WORDS = frozenset({"eval", "evaluation", "holdout", "heldout", "held", "tests"})
DOUBTFUL = "doubtful"
_FILLERS = "sets?|data|dataset|images?|imgs?|frames|videos|split|hr|lr|gt"
#: What may stand beside a split's word without changing its meaning, as in `testA` or `val_images`.
_FILLER = re.compile(f"{_FILLERS}|[a-z]")
_JOINED = re.compile(f"({'|'.join(SPLIT_WORDS)})(?:{_FILLERS})")
_WORD = re.compile("[A-Z]+(?![a-z])|[A-Z]?[a-z]+")


@dataclass(frozen=True)
class SplitNames:
    """Reads the split from a path below the data's folder.

    Args:
        train_on: shell patterns of the names that say nothing, whatever words they have.
        whole_words: know no `testset` and no doubt, as the stored runs with `listing_rules` below 3.
    """

    train_on: Sequence[str] = ()
    whole_words: bool = False

    def of_folder(self, path: str) -> str | None:
        """Return the split of the outermost folder that surely names one, or else DOUBTFUL or None."""
        splits = [self._of_one_folder(name) for name in path.split("/")]
        return next((split for split in splits if split not in (None, DOUBTFUL)), None) or (
            DOUBTFUL if DOUBTFUL in splits else None
        )

    def of_labels(self, path: str, may_doubt: bool = True) -> str | None:
        """Return the split that any word of a label file's path names. Such files have long names."""
        words = [word for name in path.split("/") for word in self.words_in(name)]
        split = next((SPLIT_WORDS[word] for word in words if word in SPLIT_WORDS), None)
        if split is None and may_doubt and not self.whole_words:
            refuse_doubtful(
                [name for name in path.split("/") if DOUBTFUL_WORDS.intersection(self.words_in(name))]
            )
        return split

    def _of_one_folder(self, name: str) -> str | None:
        if self.whole_words:
            return SPLIT_WORDS.get(name.lower())
        words = [word for word in self.words_in(name) if not _FILLER.fullmatch(word)]
        if len(words) == 1 and words[0] in SPLIT_WORDS:
            return SPLIT_WORDS[words[0]]
        splits = {SPLIT_WORDS[word] for word in words if word in SPLIT_WORDS}
        return DOUBTFUL if "train" not in splits and (splits or DOUBTFUL_WORDS.intersection(words)) else None

    def words_in(self, name: str) -> list[str]:
        """Return the words of one folder's or file's name. One in `train_on` has none."""
        if any(name == pattern or fnmatchcase(name, pattern) for pattern in self.train_on):
            return []
        words = [word.lower() for word in _WORD.findall(name)]
        if self.whole_words:
            return words
        return [joined[1] if (joined := _JOINED.fullmatch(word)) else word for word in words]


def sort_by_folder(
    found: dict[str, list[ItemT]], root: Path, names: SplitNames
) -> tuple[dict[str, list[ItemT]], dict[tuple[Path, ...], str]]:
    """Move training items to the split that their folders name. Also return the doubtful folder of any others."""
    splits = {split: [] if split == "train" else list(items) for split, items in found.items()}
    doubtful: dict[tuple[Path, ...], str] = {}
    for parent, group in groupby(found.get("train", []), _parent):
        items = list(group)
        is_inside = parent and Path(parent).is_relative_to(root)
        folder = relative_name(parent, root) if is_inside else ""
        split = names.of_folder(folder)
        if split == DOUBTFUL:
            name = next(name for name in folder.split("/") if names.of_folder(name) == DOUBTFUL)
            doubtful |= {item.files: name for item in items}
        splits.setdefault(split if split in ("val", "test") else "train", []).extend(items)
    return splits, doubtful


def _parent(item: Item) -> str:
    return os.path.dirname(as_unpacked(item.files[0])) if item.files else ""


def refuse_doubtful(names: Sequence[str]) -> None:
    """Stop before training on any folders or label files whose names suggest another use."""
    if names:
        raise UserError(
            f"{some(names)} may be validation or test data, to judge by the name. If so, name it with data.val_root "
            f"or data.test_root, or rename it to val or test. If not, add \"data.train_on=['{names[0]}']\", in which "
            "* stands for any text."
        )
