"""What listing a DataModule's data gives: one frozen value, which rank zero can send to the others."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from typing import Any, Generic, Protocol, TypeVar

from taskzoo.core.data.seen import Seen
from taskzoo.core.items import ItemT

T = TypeVar("T")


@dataclass(frozen=True)
class Listing(Generic[ItemT]):
    #: By split: `train`, `val`, `test` or `predict`.
    items: Mapping[str, Sequence[ItemT]] = field(default_factory=dict)
    #: The values of the DataModule's `Fact`s, by name.
    facts: Mapping[str, Any] = field(default_factory=dict)
    #: Why items were left out.
    problems: tuple[str, ...] = ()
    #: Of the training items as they were found.
    fingerprint: str = ""
    #: Of the validation items of a run.
    val_fingerprint: str = ""
    #: The sources and frames that were taken from those for validation.
    held_out: list[str] = field(default_factory=list)
    #: `data.fold`, `data.folds` and `data.split_seed`, if the data is split into folds.
    fold: list[int] | None = None
    #: Whether a new run would have held out the same under any `data.split_seed`.
    ignores_seed: bool = False
    #: What the weights have seen, with what this run is about to see.
    seen: Seen = field(default_factory=Seen)
    #: How many samples are kept out of the scores, because they were trained on.
    already_trained: int = 0

    def with_split(self, split: str, items: Sequence[ItemT]) -> "Listing[ItemT]":
        return replace(self, items={**self.items, split: items})

    def split_record(self) -> dict[str, Any]:
        return {
            "fingerprint": self.fingerprint,
            "counts": {split: len(items) for split, items in self.items.items()},
            "held_out": self.held_out,
            "fold": self.fold,
            "already_trained": self.already_trained,
            "seen": asdict(self.seen),
        }


class HasListing(Protocol):
    listing: Listing[Any]


class Fact(Generic[T]):
    """An attribute of a DataModule that is learnt from the data, and so is kept in its listing.

    Setting it gives the DataModule a new listing. Whatever `load` or `describe` needs of the data must be a fact,
    since the other ranks get nothing else.
    """

    def __set_name__(self, owner: type, name: str) -> None:
        self.name = name

    def __get__(self, data: HasListing | None, owner: type | None = None) -> T:
        return self if data is None else data.listing.facts[self.name]  # type: ignore[return-value]

    def __set__(self, data: HasListing, value: T) -> None:
        data.listing = replace(data.listing, facts={**data.listing.facts, self.name: value})
