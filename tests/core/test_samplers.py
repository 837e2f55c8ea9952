import numpy as np
import pytest

from taskzoo.core.data.samplers import PaddedSampler, StepSampler
from taskzoo.core.data.splitter import choose_held_out


@pytest.mark.parametrize("seed", range(20))
def test_the_stream_depends_on_neither_ranks_nor_the_starting_step(seed):
    size, world, per_rank, start = np.random.default_rng(seed).integers(1, [12, 5, 4, 6]).tolist()
    batch = world * per_rank
    whole = list(StepSampler(size, batch, lambda: range(12), seed, 0, 1))
    for rank in range(world):
        resumed = StepSampler(size, batch, lambda: range(start, 12), seed, rank, world)
        assert list(resumed) == whole[start * batch + rank :: world]
        assert len(resumed) == len(list(resumed))
    for first in range(0, len(whole) - size + 1, size):
        assert sorted(draw.item for draw in whole[first : first + size]) == list(range(size))
    assert len({draw.seed for draw in whole}) == len(whole)


def test_each_pass_is_shuffled_anew():
    items = [draw.item for draw in StepSampler(20, 20, lambda: range(2), 0, 0, 1)]
    assert items[:20] != items[20:] != sorted(items[20:])


@pytest.mark.parametrize(("size", "world"), [(7, 2), (1, 3), (6, 3), (5, 1)])
def test_validation_counts_each_sample_once_in_equally_long_shards(size, world):
    shards = [list(PaddedSampler(size, int, rank, world)) for rank in range(world)]
    assert len({len(shard) for shard in shards}) == 1
    assert sorted(draw.item for shard in shards for draw in shard if draw.valid) == list(range(size))


def test_the_held_out_sources_follow_the_split_seed_alone():
    sources = [f"photo{index}" for index in range(50)]
    chosen = choose_held_out(sources, 0.1, seed=0)
    assert len(chosen) == 5
    assert chosen == choose_held_out(sources[::-1] * 2, 0.1, seed=0) != choose_held_out(sources, 0.1, seed=1)
    assert len(choose_held_out("ab", 0.01, 0)) == len(choose_held_out("ab", 0.99, 0)) == 1


def test_a_step_of_padding_remains_when_all_items_are_left_out():
    assert [draw.valid for draw in PaddedSampler(3, int, 0, 1, 2, left_out=range(3))] == [False, False]
