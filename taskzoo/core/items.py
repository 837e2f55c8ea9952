"""What a DataModule finds in a folder."""

import hashlib
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TypeVar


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


def with_source(item: ItemT, source: str) -> ItemT:
    return item if item.source == source else replace(item, source=source)


def spread(items: Sequence[ItemT], limit: int) -> Sequence[ItemT]:
    """Return up to `limit` evenly spread items."""
    return items[:: math.ceil(len(items) / limit) or 1]


def fingerprint(items: Sequence[Item]) -> str:
    """Return a digest of names and file sizes, by which a moved data folder is known again."""
    digest = hashlib.blake2b(digest_size=12)
    for item in items:
        sizes = [file.stat().st_size for file in item.files]
        digest.update(f"{item.name}{sizes}".encode(errors="surrogatepass"))
    return digest.hexdigest()
