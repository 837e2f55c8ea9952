"""What weights remember of their data: digests of its contents, which hold no names and take 8 bytes each."""

import base64
import hashlib
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from taskzoo.errors import UserError
from taskzoo.io.digests import FileHash, digest_of, file_digests

#: One picture or field: its file, with a frame's number if that holds several; or plain values that decide it.
Content = tuple[Path | bytes | str | int, ...]
#: Those of one sample's contents. There are none where its contents are not known.
Digests = tuple[int, ...]


def digests_of(samples: Sequence[Sequence[Content]], hash_of: FileHash) -> list[Digests]:
    """Return the digests of each sample's contents, in which a file counts by its hash."""
    parts = (part for sample in samples for content in sample for part in content)
    files = file_digests(list(dict.fromkeys(part for part in parts if isinstance(part, Path))), hash_of)

    def plain(part: Path | bytes | str | int) -> object:
        if isinstance(part, bytes):
            return hashlib.sha256(part).hexdigest()
        return files.get(part, str(part)) if isinstance(part, Path) else part

    def digest(content: Content) -> int:
        match content:
            case (Path() as file,) if file in files:
                return files[file]
        return digest_of(*map(plain, content))

    return [tuple(map(digest, sample)) for sample in samples]


@dataclass(frozen=True)
class Seen:
    """What was trained on and what was held out, in a run and in all the runs that it was fine-tuned from."""

    # Packed as text, since this goes into JSON, and to every rank and loader worker.
    trained: str = ""
    held_out: str = ""

    @classmethod
    def in_record(cls, record: Mapping[str, Any]) -> "Seen":
        """Read it from a `split_record`. Imported weights have none, and have seen nothing."""
        try:
            seen = cls(**record.get("seen", {}))
            _as_array(seen.trained), _as_array(seen.held_out)
        except (TypeError, ValueError):
            raise UserError("The record of what was trained on is damaged. Use another copy.") from None
        return seen

    def are_trained(self, samples: Iterable[Digests]) -> list[bool]:
        """Tell for each sample whether any part of it was trained on."""
        trained = set(_unpacked(self.trained))
        return [not trained.isdisjoint(sample) for sample in samples]

    def are_wholly_trained(self, samples: Iterable[Digests]) -> list[bool]:
        return _are_within(self.trained, samples)

    def are_held_out(self, samples: Iterable[Digests]) -> list[bool]:
        """Tell for each sample whether all of it was held out, and never trained on since."""
        return _are_within(self.held_out, samples)

    def after(
        self,
        trained: Iterable[Digests] = (),
        held_out: Iterable[Digests] = (),
        released: Iterable[Digests] = (),
    ) -> "Seen":
        """Add some samples. Those `released` are no longer held out, as they may now lie next to trained ones."""
        all_trained = set(_unpacked(self.trained)).union(*trained)
        all_held_out = set(_unpacked(self.held_out)).difference(*released).union(*held_out)
        return Seen(_packed(all_trained), _packed(all_held_out - all_trained))


def _are_within(packed: str, samples: Iterable[Digests]) -> list[bool]:
    digests = set(_unpacked(packed))
    return [bool(sample) and digests.issuperset(sample) for sample in samples]


def _packed(digests: set[int]) -> str:
    return base64.b64encode(np.sort(np.fromiter(digests, "<u8", len(digests))).tobytes()).decode()


def _unpacked(text: str) -> list[int]:
    return list(_as_array(text).tolist())


def _as_array(text: str) -> NDArray[np.uint64]:
    return np.frombuffer(base64.b64decode(text, validate=True), "<u8")
