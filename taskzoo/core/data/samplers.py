"""Stateless samplers: what a rank reads follows from the seed and the step alone."""

from collections.abc import Callable, Container, Iterator, Mapping
from itertools import chain, islice, repeat
from typing import NamedTuple

import numpy as np
from torch.utils.data import DistributedSampler

from taskzoo.core.seeds import derive_seed


class Draw(NamedTuple):
    """One request to a data set. Padding has `valid` off, and is neither read nor scored."""

    item: int
    seed: int
    valid: bool = True
    frame: int | None = None  # of an item that is read frame by frame


PADDING = Draw(0, 0, valid=False)


def group_size(batch: int, most: int) -> int:
    """Return the largest size up to `most` at which a batch divides into equal groups."""
    return max(size for size in range(1, most + 1) if batch % size == 0)


# Both derive from DistributedSampler so that Lightning leaves them in place.
class StepSampler(DistributedSampler[Draw]):
    """Step s covers positions s*G to (s+1)*G - 1 of an endless stream of shuffles, dealt round the ranks.

    They are dealt in runs of up to `together`, so that each run reaches one device on any number of them.
    """

    def __init__(
        self,
        size: int,
        global_batch: int,
        steps: Callable[[], range],
        seed: int,
        rank: int,
        world_size: int,
        together: int = 1,
    ) -> None:
        self.run = group_size(global_batch // world_size, together)
        self.size = size
        self.global_batch = global_batch
        self.steps = steps
        self.seed = seed
        self.rank = rank
        self.num_replicas = world_size

    def __len__(self) -> int:
        return len(self.steps()) * self.global_batch // self.num_replicas

    def __iter__(self) -> Iterator[Draw]:
        steps = self.steps()
        first = steps.start * self.global_batch
        end = steps.stop * self.global_batch
        shuffled_pass = -1
        order = np.arange(0)
        starts = range(first + self.rank * self.run, end, self.num_replicas * self.run)
        for position in (start + index for start in starts for index in range(self.run)):
            current_pass, offset = divmod(position, self.size)
            if current_pass != shuffled_pass:
                # RandomState's stream is frozen, so a run resumes alike under a newer NumPy.
                shuffle = np.random.RandomState(derive_seed(self.seed, "order", current_pass) % 2**32)
                shuffled_pass = current_pass
                order = shuffle.permutation(self.size)
            yield Draw(int(order[offset]), derive_seed(self.seed, position))


class PaddedSampler(DistributedSampler[Draw]):
    """Each item once over all ranks, in steps of `batch_size`, padded so that every rank runs equally many.

    An item in `videos` gives a draw for each of its frames, in steps of its own. Leaving items out moves no other
    to another step, so a resumed `predict` computes the batches that an unbroken one would.
    """

    def __init__(
        self,
        size: int,
        seed_of: Callable[[int], int],
        rank: int,
        world_size: int,
        batch_size: int = 1,
        videos: Mapping[int, range] | None = None,
        left_out: Container[int] = (),
    ) -> None:
        self.size = size
        self.seed_of = seed_of
        self.rank = rank
        self.num_replicas = world_size
        self.batch_size = batch_size
        self.videos = videos or {}
        self.left_out = left_out
        counts = (sum(1 for _ in self._steps_of(each)) for each in range(world_size))
        # Without a step Lightning calls no hook, and a `predict` that stopped in its last files would not finish them.
        self.steps = max(min(size, 1), *counts)

    def __len__(self) -> int:
        return self.steps * self.batch_size

    def __iter__(self) -> Iterator[Draw]:
        for step in islice(chain(self._steps_of(self.rank), repeat([])), self.steps):
            yield from (Draw(index, self.seed_of(index), frame=frame) for index, frame in step)
            yield from repeat(PADDING, self.batch_size - len(step))

    def _steps_of(self, rank: int) -> Iterator[list[tuple[int, int | None]]]:
        """Yield the item and the frame of each step's samples."""
        indices = range(rank, self.size, self.num_replicas)
        for start in range(0, len(indices), self.batch_size):
            wanted = [
                index for index in indices[start : start + self.batch_size] if index not in self.left_out
            ]
            if stills := [index for index in wanted if index not in self.videos]:
                yield [(index, None) for index in stills]
            for index in wanted:
                frames = self.videos.get(index, ())
                for first in range(0, len(frames), self.batch_size):
                    yield [(index, frame) for frame in frames[first : first + self.batch_size]]
