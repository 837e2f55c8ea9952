"""What a file of winds says of itself: its level, tracer and interval, and where nothing could be tracked."""

import netCDF4
import numpy as np
import pytest
import torch

from taskzoo.core.data.samples import collate
from taskzoo.core.outputs import OutputFolder, PredictOptions
from taskzoo.datamodules.flow import FlowData
from taskzoo.errors import UserError
from taskzoo.tasks.flow.writer import FlowWriter
from tests.flow_files import fields, texture, write_netcdf, write_series


def predict(inputs, output, **arguments):
    """Write a flow of 2 cells eastwards. Returns each pair's first frame as the network would see it."""
    data = FlowData(**arguments)
    data.prepare_predicting([inputs])
    writer = FlowWriter(OutputFolder(output, options=PredictOptions(overlay=False)), "spherical")
    seen = {}
    for item in data.items["predict"]:
        batch = collate([data.load_input(item, 0)])
        flow = torch.tensor([2 * arguments.get("scale_input", 1.0), 0]).view(1, 2, 1, 1)
        writer.add(*writer.needed(batch, flow.expand(-1, -1, *batch.first.shape[2:])))
        seen[item.name] = batch.first
    return seen


def test_several_levels_of_era5_are_each_read_and_recorded(shared, tmp_path):
    era5 = shared / "samples/era5"
    both = predict(era5, tmp_path, variable="specific_humidity", level=[350, 200])
    assert len(both) == 4
    for level in (350, 200):
        alone = predict(era5, tmp_path / str(level), variable="q", level=level)
        assert all(torch.equal(both[f"{name}_level{level}"], first) for name, first in alone.items())
        for name in (f"met-accf-pl_0001_level{level}.nc", f"{level}/met-accf-pl_0001.nc"):
            with netCDF4.Dataset(tmp_path / name) as winds:
                assert (winds.tracer, winds.level, winds.frame_interval_s) == ("q", f"{level} hPa", 3600)
                coordinate = winds[winds["U"].coordinates]
                assert (coordinate[...], coordinate.units) == (level, "millibars")


def test_the_levels_of_one_time_fall_into_one_split(tmp_path):
    steps = [fields(seed=seed) for seed in range(12)]
    values = {name: np.stack([step[name] for step in steps]) for name in steps[0]}
    write_netcdf(tmp_path / "a.nc", values, 30 * np.arange(12), levels=3)
    data = FlowData(root=tmp_path, level=[0, 2])
    data.prepare_training()
    train, val = (
        [frame for item in data.items[split] for frame in item.frames] for split in ("train", "val")
    )
    assert {frame.level for frame in train} == {frame.level for frame in val} == {0, 2}
    assert max(frame.step for frame in train) < min(frame.step for frame in val)


def test_a_field_without_levels_records_none_and_refuses_a_list(tmp_path):
    write_series(tmp_path / "in")
    predict(tmp_path / "in", tmp_path / "out", level=850)
    with netCDF4.Dataset(tmp_path / "out/0.nc") as winds:
        assert "level" not in winds.ncattrs() and (winds.tracer, winds.frame_interval_s) == ("QV", 1800)
    with pytest.raises(UserError, match="QV has no levels"):
        predict(tmp_path / "in", tmp_path / "out", level=[850, 700])


@pytest.mark.parametrize(("dry", "scale"), [(0, 1), (-32, 1), (-32, 1.5)])
def test_dry_and_noisy_places_are_flagged_and_dry_ones_have_no_wind(tmp_path, dry, scale):
    """From the west: rain, a dry stretch with a hole in the radar's cover, and a noise floor."""
    for step in (0, 1):
        radar = np.full((40, 150), float(dry))
        radar[:, 2 * step : 50 + 2 * step] = 10 + 40 * texture(40, 50)[..., 0]
        radar[:, 100:] += np.random.default_rng(step).random((40, 50))
        radar[15:20, 70:75] = np.nan
        write_netcdf(tmp_path / f"in/{step}.nc", {"QV": radar}, 5 * step, descending=["lon"])
    predict(tmp_path / "in", tmp_path / "out", scale_input=scale)
    with netCDF4.Dataset(tmp_path / "out/0.nc") as winds:
        flags = np.array(winds["flags"].flag_meanings.split())[winds["flags"][0, :, ::-1]]
        has_none = winds["U"][0, :, ::-1].mask
    assert (flags[:, :48] == "tracked").all()
    assert (flags[:, 56:94] == np.where(np.isnan(radar), "missing", "featureless")[:, 56:94]).all()
    assert (flags[:, 116:] == "unmatched").mean() > 0.99
    assert (has_none == np.isin(flags, ["missing", "featureless"])).all()


def test_winds_beside_a_lost_line_are_flagged_and_those_beside_a_lost_cell_are_not(tmp_path):
    for step in (0, 1):
        field = 10 + 40 * np.roll(texture(120, 50)[..., 0], 2 * step, axis=1)
        field[30] = field[90, 25] = np.nan if step else field.mean()
        write_netcdf(tmp_path / f"in/{step}.nc", {"QV": field}, 5 * step)
    predict(tmp_path / "in", tmp_path / "out")
    with netCDF4.Dataset(tmp_path / "out/0.nc") as winds:
        flags = np.array(winds["flags"].flag_meanings.split())[winds["flags"][0, :, 20]]
        assert winds["U"][0].mask.sum() == 51
    assert list(flags) == [
        *["tracked"] * 10,
        *["near_gap"] * 20,
        "missing",
        *["near_gap"] * 20,
        *["tracked"] * 69,
    ]


@pytest.mark.parametrize("on_error", ["stop", "skip"])
def test_a_refused_file_gets_no_warning_first(tmp_path, caplog, on_error):
    write_series(tmp_path, (0, 30) if on_error == "stop" else (0, 30, 60))[-1].write_bytes(b"cut off")
    data = FlowData(root=tmp_path, on_error=on_error)
    data.find()
    assert len(data.problems) == 1 and "in no sample" not in caplog.text
