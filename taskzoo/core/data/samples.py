"""The path from a sampler's draw to a batch, as it runs in loader workers or in a thread."""

import copy
import logging
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from itertools import groupby
from pathlib import Path
from typing import Any, Generic, Self, TypeVar, cast

import numpy as np
import torch
from torch.utils.data import Dataset, default_collate, get_worker_info

from taskzoo.core.data.packed import Packed, in_few_buffers, is_packed
from taskzoo.core.data.problems import FEW, cause_of, place_of
from taskzoo.core.data.samplers import Draw
from taskzoo.core.items import ItemT
from taskzoo.errors import DataError, UserError

log = logging.getLogger(__name__)

BatchT = TypeVar("BatchT")


class Samples(Dataset[BatchT | None], Generic[ItemT, BatchT]):
    """Reads items on request. A skipped or padding draw gives None; in training the next item stands in."""

    def __init__(
        self,
        items: Sequence[ItemT],
        read: Callable[[ItemT, int], BatchT | Packed[BatchT]],
        *,
        read_frame: Callable[[ItemT, int, int], BatchT | Packed[BatchT]] | None = None,
        skip_errors: bool = False,
        substitute: bool = False,
        skip_log: Path | None = None,
    ) -> None:
        self.items = items
        self.read = read
        self.read_frame = read_frame
        self.skip_errors = skip_errors
        self.substitute = substitute
        self.skip_log = skip_log
        self._unreadable: set[int] = set()
        self._causes: Counter[tuple[str, ...]] = Counter()
        self._unpacks = True

    def left_packed(self) -> Self:
        """Return the same samples for a loader, which unpacks whole batches."""
        samples = copy.copy(self)
        samples._unpacks = False
        return samples

    def __len__(self) -> int:
        return len(self.items)

    def __getitem__(self, draw: Draw | int) -> BatchT | None:
        sample = self._read_draw(draw if isinstance(draw, Draw) else Draw(draw, draw))
        return cast("BatchT | None", unpacked(sample) if self._unpacks else sample)

    def _read_draw(self, draw: Draw) -> BatchT | Packed[BatchT] | None:
        first, seed, valid, frame = draw
        if not valid:
            return None
        if frame is not None and self.read_frame:  # never skipped, as that would leave a gap in the video
            return self.read_frame(self.items[first], seed, frame)
        if not self.substitute:
            return self._try_read(first, seed)
        for offset in range(len(self.items)):
            sample = self._try_read((first + offset) % len(self.items), seed)
            if sample is not None:
                return sample
        raise UserError("No training sample can be read. Run the check command to see why.")

    def _try_read(self, index: int, seed: int) -> BatchT | Packed[BatchT] | None:
        if index in self._unreadable:
            return None
        try:
            return self.read(self.items[index], seed)
        except DataError as error:
            if not self.skip_errors:
                raise DataError(f"{error}\nTo leave such files out, set data.on_error=skip.") from None
            self._unreadable.add(index)
            self._note_skipped(" ".join(str(error).splitlines()))
            return None

    def _note_skipped(self, problem: str) -> None:
        """Say each cause a few times. After that, only name the file, or leave it to the run's list."""
        self._causes[cause := cause_of(problem)] += 1
        if self._causes[cause] <= FEW:
            log.warning("Skipped: %s", problem)
        elif self.skip_log is None:
            log.warning("Skipped likewise: %s", place_of(problem))
        if self.skip_log is not None:
            # A file, because the workers of all ranks have no other way back to the run.
            with self.skip_log.open("a", encoding="utf-8", errors="backslashreplace") as file:
                file.write(problem + "\n")


def unpacked(sample: BatchT | Packed[BatchT]) -> BatchT:
    """Return one sample, unpacked on the CPU if it is packed."""
    if not is_packed(sample):
        return cast(BatchT, sample)
    stack = collate([sample])
    batch = stack.unpack()
    # A field that passes through, such as the seed, keeps its type.
    passed = dict(zip(map(id, stack), cast(Any, sample), strict=True))
    values = (None if field is None else passed.get(id(field), field[0]) for field in batch)
    return cast(BatchT, type(batch)(*values))


def collate(samples: Sequence[Any]) -> Any:
    """Stack NamedTuples field by field: tensors, arrays and numbers into tensors, the rest into lists.

    A field that is None in every sample stays None.
    """
    fields = map(_stacked, zip(*samples, strict=True))
    if is_packed(samples[0]) and get_worker_info():
        fields = map(in_few_buffers, fields)
    return type(samples[0])(*fields)


def _stacked(values: Sequence[Any]) -> Any:
    if isinstance(values[0], torch.Tensor | np.ndarray | np.number | int | float):
        return default_collate(list(values))
    return None if all(value is None for value in values) else list(values)


def collate_in_order(samples: Sequence[Any]) -> list[Any]:
    """Return the stacks of one training batch. There are several where its samples are packed in different forms."""
    if not any(map(is_packed, samples)):
        return [collate(samples)]
    return [collate(list(alike)) for _, alike in groupby(samples, _form)]


def collate_by_shape(samples: Sequence[Any]) -> list[Any]:
    """Return one batch for each shape among the samples, without padding and skipped ones."""
    groups = defaultdict(list)
    for sample in samples:
        if sample is not None:
            groups[_form(sample)].append(sample)
    return [collate(group) for group in groups.values()]


def _form(sample: Any) -> tuple[object, ...]:
    fields = ((each is None, getattr(each, "shape", None), getattr(each, "dtype", None)) for each in sample)
    return type(sample), *fields
