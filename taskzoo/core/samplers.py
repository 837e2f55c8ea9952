"""Stateless samplers: what a rank reads follows from the seed and the step alone."""

import math
from collections.abc import Callable, Container, Iterator
from typing import NamedTuple

import numpy as np
from torch.utils.data import DistributedSampler

from taskzoo.core.seeds import derive_seed


class Draw(NamedTuple):
    """One request to a data set. Padding has `valid` off, and is neither read nor scored."""

    item: int
    seed: int
    valid: bool = True


# Both derive from DistributedSampler so that Lightning leaves them in place.
class StepSampler(DistributedSampler[Draw]):
    """Step s covers positions s*G to (s+1)*G - 1 of an endless stream of shuffles, dealt round the ranks."""

    def __init__(
        self, size: int, global_batch: int, steps: Callable[[], range], seed: int, rank: int, world_size: int
    ) -> None:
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
        for position in range(first + self.rank, end, self.num_replicas):
            current_pass, offset = divmod(position, self.size)
            if current_pass != shuffled_pass:
                # RandomState's stream is frozen, so a run resumes alike under a newer NumPy.
                shuffle = np.random.RandomState(derive_seed(self.seed, "order", current_pass) % 2**32)
                shuffled_pass = current_pass
                order = shuffle.permutation(self.size)
            yield Draw(int(order[offset]), derive_seed(self.seed, position))


class PaddedSampler(DistributedSampler[Draw]):
    """Each sample once over all ranks, padded so that every rank runs the same number of batches.

    The samples in `left_out` become padding too, so the others keep their seeds and their batches.
    """

    def __init__(
        self,
        size: int,
        seed_of: Callable[[int], int],
        rank: int,
        world_size: int,
        left_out: Container[int] = (),
    ) -> None:
        self.left_out = left_out
        self.size = size
        self.seed_of = seed_of
        self.rank = rank
        self.num_replicas = world_size

    def __len__(self) -> int:
        return math.ceil(self.size / self.num_replicas)

    def __iter__(self) -> Iterator[Draw]:
        for index in range(self.rank, len(self) * self.num_replicas, self.num_replicas):
            is_wanted = index < self.size and index not in self.left_out
            yield Draw(index, self.seed_of(index)) if is_wanted else Draw(0, 0, valid=False)
