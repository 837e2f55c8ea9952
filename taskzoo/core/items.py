"""What a DataModule finds in a folder, and how it is divided into splits."""

import hashlib
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

from taskzoo.core.seeds import derive_seed
from taskzoo.errors import UserError


@dataclass(frozen=True, slots=True)
class Item:
    """One sample before it is read. Subclass it to carry labels.

    `name` is unique in its split and relative to the data folder; in `predict` it is the output's stem.
    Items of one `source` (a photo, video or scene) always fall into the same split.
    """

    name: str
    source: str
    files: tuple[Path, ...]


ItemT = TypeVar("ItemT", bound=Item)


def choose_held_out(sources: Iterable[str], fraction: float, seed: int) -> list[str]:
    """Pick `fraction` of the sources, at least one and never all, whatever order they come in."""
    ranked = _shuffled(sources, seed)
    if len(ranked) < 2:
        raise UserError(
            f"The data holds one source ({ranked[0]}), so none can be held out for validation. "
            "Add more, or name validation data with data.val_root."
        )
    count = min(max(round(fraction * len(ranked)), 1), len(ranked) - 1)
    return sorted(ranked[:count])


def choose_fold(sources: Iterable[str], folds: int, fold: int, seed: int) -> list[str]:
    """Deal the sources round `folds` folds, and return those of one."""
    ranked = _shuffled(sources, seed)
    if len(ranked) < folds:
        raise UserError(
            f"data.folds={folds} needs as many sources (photos, videos or scenes), but the training data has "
            f"{len(ranked)}. Use fewer folds, or add data."
        )
    return sorted(ranked[fold::folds])


def _shuffled(sources: Iterable[str], seed: int) -> list[str]:
    return sorted(set(sources), key=lambda source: derive_seed(seed, source))


def fingerprint(items: Sequence[Item]) -> str:
    """Return a digest of names and file sizes, by which a moved data folder is known again."""
    digest = hashlib.blake2b(digest_size=12)
    for item in items:
        sizes = [file.stat().st_size for file in item.files]
        digest.update(f"{item.name}{sizes}".encode(errors="surrogatepass"))
    return digest.hexdigest()
