"""The guides' sample folders state the motion that their frames show."""

import numpy as np
import pytest

from taskzoo.datamodules.flow import FlowData
from taskzoo.io.images import read_tensor
from taskzoo.measures.vectors import Scale, vector_field
from taskzoo.models.piv import CrossCorrelation
from taskzoo.samples import piv, winds
from tests.flow_files import warp_error


def test_the_drawn_winds_carry_the_drawn_tracer(tmp_path):
    winds.write_scene(tmp_path / "day", 1, loses_lines=False)
    data = FlowData(root=tmp_path, variable="brightness")
    data.prepare_scoring()
    sample = data.dataset("val")[0]
    errors = [warp_error(sample.first, sample.second, k * sample.flow, sample.valid) for k in (1, 0.8, 1.2)]
    assert errors[0] < min(errors[1:])


def test_the_drawn_particles_move_at_the_stated_velocities(tmp_path, monkeypatch):
    monkeypatch.setattr(piv, "PAIRS", 1)
    piv.write(tmp_path)
    flow = CrossCorrelation()(*(read_tensor(tmp_path / f"run1/001_{each}.tif", 1)[None] for each in "ab"))
    field = vector_field(flow[0].numpy(), Scale(0.05, 0.002))
    x, y, u, v = np.loadtxt(tmp_path / "truth/001_a.txt", unpack=True).reshape(4, *field.u.shape)
    assert (x[0], y[:, 0]) == (pytest.approx(field.x), pytest.approx(field.y))
    assert np.median(np.hypot(field.u - u, field.v - v)) < 0.003  # of 0.125 m/s
