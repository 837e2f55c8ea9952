"""The arithmetic of PIV, against closed forms and plain loops."""

import numpy as np
import pytest

from taskzoo.measures.vectors import Scale, VectorField, mean_field, median_test, vector_field, vorticity


def rotation(height, width, rate, spacing, seconds):
    """The flow of a body that turns anticlockwise in the picture, at `rate` rad/s about the frame's centre."""
    rows, columns = np.mgrid[:height, :width] + 0.5
    right, up = (columns - width / 2) * spacing[0], (height / 2 - rows) * spacing[1]
    return np.stack([-rate * up / spacing[0], -rate * right / spacing[1]]) * seconds


@pytest.mark.parametrize("seed", range(8))
def test_a_rotation_has_its_velocity_and_twice_its_rate_for_vorticity(seed):
    random = np.random.default_rng(seed)
    height, width = random.integers(60, 90, 2)
    spacing, rate, step = random.uniform(0.02, 0.08, 2), random.uniform(-80, 80), int(random.integers(1, 10))
    mask = np.zeros((height, width), bool)
    mask[27:33, 30:] = True
    flow = rotation(height, width, rate, spacing, 2e-3)
    field = vector_field(np.where(mask, 50, flow), Scale(spacing, 1e-3, frames_apart=2), step, mask)
    x, y = np.meshgrid(field.x - width / 2 * spacing[0] / 1000, field.y - height / 2 * spacing[1] / 1000)
    assert field.mask.any() and not field.flags.any()
    np.testing.assert_allclose(
        [field.u, field.v], np.where(field.mask, np.nan, [-rate * y, rate * x]), atol=1e-12
    )
    np.testing.assert_allclose(vorticity(field), np.where(field.mask, np.nan, 2 * rate))


@pytest.mark.parametrize(
    ("scale", "units", "u", "x"),
    [
        (Scale(), ("pixel", "frame"), 3, 4),
        (Scale(pixel_spacing=2), ("m", "frame"), 0.006, 0.008),
        (Scale(frame_interval=0.5), ("pixel", "s"), 6, 4),
    ],
)
def test_no_unit_is_made_up(scale, units, u, x):
    field = vector_field(np.full((2, 8, 9), 3.0), scale)
    assert (scale.length_unit, scale.time_unit) == units
    assert [field.u.item(), field.v.item(), field.x.item()] == pytest.approx([u, -u, x])
    assert np.isnan(vorticity(field)).all()


def test_the_median_test_is_the_papers_inside_the_grid():
    fields = np.random.default_rng(0).standard_t(2, (2, 14, 17))
    wanted = np.zeros((12, 15), bool)
    for row, column in np.ndindex(wanted.shape):
        around = fields[:, row : row + 3, column : column + 3].reshape(2, 9)
        others = np.delete(around, 4, 1)
        median = np.median(others, 1)
        spread = np.median(np.abs(others - median[:, None]), 1)
        wanted[row, column] = np.linalg.norm((around[:, 4] - median) / (spread + 0.1)) > 2
    assert 0.1 < wanted.mean() < 0.9
    np.testing.assert_array_equal(median_test(*fields)[1:-1, 1:-1], wanted)


def test_outliers_are_found_at_edges_too_and_stay_out_of_the_vorticity():
    flow = rotation(12, 12, 0.05, (1, 1), 1)
    planted = np.zeros((12, 12), bool)
    planted[[0, 0, 5, 8], [0, 6, 5, 11]] = True
    flow[:, planted] += 3
    flow[0, 9, 3] = np.inf
    planted[9, 3] = True
    field = vector_field(flow, step=1)
    np.testing.assert_array_equal(field.flags, planted)
    assert field.u[5, 5] == flow[0, 5, 5]
    np.testing.assert_allclose(vorticity(field), np.where(planted, np.nan, 0.1))
    assert vector_field(flow, step=1, threshold=None).flags.sum() == 1


def test_the_mean_leaves_out_what_is_flagged_or_masked():
    random = np.random.default_rng(0)
    values = 1e6 + random.normal(size=(6, 2, 4, 5))
    flags, masks = random.random((2, 6, 4, 5)) < 0.25
    flags[:, 0, 0] = masks[:, 1, 1] = True
    axes = np.arange(5.0), -np.arange(4.0)
    mean = mean_field(
        VectorField(*axes, *each, *marks) for each, *marks in zip(values, flags, masks, strict=True)
    )
    valid = np.ma.array(values, mask=np.stack([flags | masks] * 2, 1))
    np.testing.assert_allclose(mean.field.valid, valid.mean(0).filled(np.nan), rtol=1e-14)
    np.testing.assert_allclose(mean.deviation, valid.std(0, ddof=1).filled(np.nan), rtol=1e-8)
    np.testing.assert_array_equal(mean.valid_pairs, valid.count(0)[0])
    assert np.argwhere(mean.field.flags).tolist() == [[0, 0]] and np.argwhere(mean.field.mask).tolist() == [
        [1, 1]
    ]
