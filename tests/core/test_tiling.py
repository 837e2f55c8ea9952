import numpy as np
import pytest
import torch

from taskzoo.core.tiling import run_tiled, tile_starts


@pytest.mark.parametrize("seed", range(30))
def test_tiles_rebuild_a_pointwise_function(seed):
    random = np.random.default_rng(seed)
    height, width, tile, scale = random.integers([1, 1, 2, 1], [60, 60, 30, 4]).tolist()
    overlap, image = int(random.integers(tile // 2 + 1)), torch.rand(2, 3, height, width)

    def enlarge(part):
        assert max(part.shape[2:]) <= tile
        return part.repeat_interleave(scale, 2).repeat_interleave(scale, 3)

    wanted = image.repeat_interleave(scale, 2).repeat_interleave(scale, 3)
    torch.testing.assert_close(run_tiled(enlarge, [image], tile, overlap, scale), wanted)
    starts = tile_starts(width, tile, overlap)
    assert len(set(starts)) == len(starts)


def test_tiles_that_disagree_leave_no_step():
    levels = iter([0.0, 1.0])
    row = run_tiled(lambda part: part + next(levels), [torch.zeros(1, 1, 8, 96)], 64, 32)[0, 0, 0]
    assert (row[0], row[-1]) == (0, 1)
    assert row.diff().max() < 0.11
