"""Winds on projected grids, against distances on the ellipsoid that are worked out here without pyproj."""

import shutil

import netCDF4
import numpy as np
import pytest
import torch

from taskzoo.core.data.samples import collate
from taskzoo.core.outputs import OutputFolder
from taskzoo.datamodules.flow import FlowData
from taskzoo.datamodules.flow.netcdf.frames import probe_frames, read_fields
from taskzoo.errors import UserError
from taskzoo.tasks.flow import writer
from tests.flow_files import texture

EQUATOR, POLE, HEIGHT = 6378137.0, 6356752.31414, 35786023.0
GEOSTATIONARY = {
    "grid_mapping_name": "geostationary",
    "perspective_point_height": HEIGHT,
    "semi_major_axis": EQUATOR,
    "semi_minor_axis": POLE,
    "latitude_of_projection_origin": 0.0,
    "longitude_of_projection_origin": -75.0,
    "sweep_angle_axis": "x",
}
SCAN_STEP = 56e-6


def seen_at(x, y):
    """Where the line of sight at these scan angles meets the Earth, from its centre: to the satellite, east, north."""
    sight = np.stack(np.broadcast_arrays(-np.cos(x) * np.cos(y), np.sin(x), np.cos(x) * np.sin(y)))
    distance = EQUATOR + HEIGHT
    a = sight[0] ** 2 + sight[1] ** 2 + (EQUATOR / POLE * sight[2]) ** 2
    b = distance * sight[0]
    with np.errstate(invalid="ignore"):
        point = sight * (-b - np.sqrt(b**2 - a * (distance**2 - EQUATOR**2))) / a
    point[0] += distance
    return point


def true_winds(x, y, right, down, seconds):
    """The winds that move a file's pixels by so many columns and rows."""
    x, y = np.meshgrid(np.asarray(x, float), np.asarray(y, float))
    start = seen_at(x, y)
    moved = seen_at(x + right * SCAN_STEP, y - down * SCAN_STEP) - start
    up = start / np.array([EQUATOR, EQUATOR, POLE])[:, None, None] ** 2
    up /= np.linalg.norm(up, axis=0)
    east = np.stack([-up[1], up[0], 0 * up[0]]) / np.hypot(up[0], up[1])
    return np.stack([(moved * axis).sum(0) for axis in (east, np.cross(up, east, axis=0))]) / seconds


def write_scan(
    path, values, seconds, corner=(0.0, 0.0), mapping=GEOSTATIONARY, step=SCAN_STEP, units="rad", **more
):
    """Rows run from north to south, as a satellite's do."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with netCDF4.Dataset(path, "w") as dataset:
        for name, size, start, sign in zip("yx", values.shape, corner[::-1], (-1, 1), strict=True):
            dataset.createDimension(name, size)
            dataset.createVariable(name, "f8", (name,)).units = units
            dataset[name][:] = start + sign * step * np.arange(size)
        for name, marks in (("t", {"axis": "T"}), ("t_star_look", {})):
            time = dataset.createVariable(name, "f8")
            time.setncatts({"standard_name": "time", "units": "seconds since 2000-01-01 12:00:00", **marks})
            time[...] = seconds * bool(marks)
        dataset.createVariable("projection", "i4").setncatts(mapping)
        for name, value in {"Rad": values, **more}.items():
            dataset.createVariable(name, "f4", ("y", "x")[: np.ndim(value)]).grid_mapping = "projection"
            dataset[name][...] = value
    return path


def written_winds(folder, flow, **args):
    """Write `flow`, which is constant and in the cells that the network sees, as `predict` does."""
    data = FlowData(variable="Rad", **args)
    data.prepare_predicting([folder / "in"])
    batch = collate([data.load_input(data.items["predict"][0], 0)])
    flows = torch.tensor(flow)[None, :, None, None].expand(-1, -1, *batch.first.shape[2:])
    writer.FlowWriter(OutputFolder(folder / "out"), "spherical").add(batch, flows)
    return read_winds(next((folder / "out").glob("*.nc")))


def read_winds(path):
    with netCDF4.Dataset(path) as dataset:
        assert dataset[dataset["U"].grid_mapping].grid_mapping_name
        return dataset["x"][:], dataset["y"][:], np.stack([dataset[name][0].filled(np.nan) for name in "UV"])


@pytest.fixture
def no_pictures(monkeypatch):
    monkeypatch.setattr(writer, "draw_winds", lambda *_: None)


@pytest.mark.parametrize(("corner", "scale"), [((0, 0), None), ((-0.07, 0.11), None), ((0.1, -0.08), 0.5)])
def test_a_satellites_flow_becomes_true_east_and_north(tmp_path, no_pictures, corner, scale):
    for seconds in (0, 600):
        write_scan(tmp_path / f"in/{seconds}.nc", texture(22, 22)[..., 0], seconds, corner)
    cell = 21 / 10 if scale else 1
    x, y, winds = written_winds(tmp_path, [3 / cell, -2 / cell], scale_input=scale)
    np.testing.assert_allclose(winds, true_winds(x, y, 3, 2, 600), atol=0.01)


def test_space_has_no_wind(tmp_path):
    for seconds in (0, 600):
        write_scan(tmp_path / f"in/{seconds}.nc", texture(8, 60)[..., 0], seconds, (0.15, 0))
    x, y, winds = written_winds(tmp_path, [1.0, 0.0])
    np.testing.assert_array_equal(np.isnan(winds), np.isnan(true_winds(x, y, 1, 0, 600)))
    assert 0.2 < np.isnan(winds).mean() < 0.8


@pytest.mark.parametrize(("units", "metres"), [("m", 1), ("km", 1000)])
def test_a_polar_grids_columns_run_south_to_the_right_of_the_pole(tmp_path, no_pictures, units, metres):
    mapping = {
        "grid_mapping_name": "polar_stereographic",
        "straight_vertical_longitude_from_pole": 0.0,
        "latitude_of_projection_origin": 90.0,
        "scale_factor_at_projection_origin": 1.0,
        "earth_radius": 6_371_000.0,
    }
    for seconds in (0, 100):
        values = texture(4, 4)[..., 0]
        write_scan(
            tmp_path / f"in/{seconds}.nc", values, seconds, (3e6 / metres, 0), mapping, 1000 / metres, units
        )
    _, _, winds = written_winds(tmp_path, [1.0, 0.0])
    assert winds[:, 0, 0] == pytest.approx([0, -10 / (1 + (3e6 / 2 / 6_371_000) ** 2)], abs=1e-3)


@pytest.mark.parametrize(
    ("units", "metres", "wkt_units"), [("km", 1000, None), ("ft", 0.3048, None), ("km", 1000, "km")]
)
def test_the_false_origin_is_in_the_unit_of_the_axes(tmp_path, no_pictures, units, metres, wkt_units):
    mapping = {
        "grid_mapping_name": "polar_stereographic",
        "straight_vertical_longitude_from_pole": 0.0,
        "latitude_of_projection_origin": 90.0,
        "scale_factor_at_projection_origin": 1.0,
        "earth_radius": 6_371_000.0,
        "false_easting": 4e6 / metres,
        "false_northing": 2e6 / metres,
    }
    if wkt_units:
        text = f"+proj=stere +lat_0=90 +R=6371000 +x_0=4e6 +y_0=2e6 +units={wkt_units}"
        mapping["crs_wkt"] = pytest.importorskip("pyproj").CRS(text).to_wkt()
    for seconds in (0, 100):
        corner = (7e6 / metres, 2e6 / metres)
        write_scan(
            tmp_path / f"in/{seconds}.nc",
            texture(4, 4)[..., 0],
            seconds,
            corner,
            mapping,
            1000 / metres,
            units,
        )
    _, _, winds = written_winds(tmp_path, [1.0, 0.0])
    assert winds[:, 0, 0] == pytest.approx([0, -10 / (1 + (3e6 / 2 / 6_371_000) ** 2)], abs=1e-3)


def test_five_minute_scans_are_paired_beside_one_minute_scans(tmp_path):
    for sector, minutes in (("M1", range(6)), ("C", (0, 5, 10))):
        for minute in minutes:
            name = f"OR_ABI-L1b-Rad{sector}-M6C08_G16_s202113817{minute:02}538_e1_c2.nc"
            write_scan(tmp_path / name, texture(4, 4)[..., 0], 60 * minute)
    items = FlowData(variable="Rad").predict_items([tmp_path], None)
    assert sorted(item.seconds() for item in items) == [60] * 5 + [300] * 2


def test_two_satellites_frames_are_not_paired(tmp_path):
    for seconds, longitude in ((0, -75.0), (600, -137.0)):
        mapping = GEOSTATIONARY | {"longitude_of_projection_origin": longitude}
        write_scan(tmp_path / f"{seconds}.nc", texture(4, 4)[..., 0], seconds, mapping=mapping)
    with pytest.raises(UserError, match="600.nc has the projection .*=-137"):
        FlowData(variable="Rad").prepare_predicting([tmp_path])


def test_a_rotated_poles_equator_is_in_true_degrees(tmp_path, no_pictures):
    mapping = {"grid_mapping_name": "rotated_latitude_longitude", "earth_radius": 6_371_000.0}
    mapping |= {"grid_north_pole_latitude": 40.0, "grid_north_pole_longitude": -170.0}
    for seconds in (0, 100):
        write_scan(
            tmp_path / f"in/{seconds}.nc", texture(4, 4)[..., 0], seconds, (0, 0), mapping, 0.01, "degrees"
        )
    _, _, winds = written_winds(tmp_path, [1.0, 0.0])
    assert winds[:, 0, 0] == pytest.approx([6_371_000 * np.radians(0.01) / 100, 0], abs=0.01)


def test_radiances_become_kelvin_where_their_flags_allow(tmp_path):
    kelvin = np.array([[220.0, 250.0], [280.0, 300.0]])
    fk1, fk2, bc1, bc2 = 30_922.0, 1_980.0, 0.3, 0.999
    radiance = fk1 / np.expm1(fk2 / (bc1 + bc2 * kelvin))
    constants = {"planck_fk1": fk1, "planck_fk2": fk2, "planck_bc1": bc1, "planck_bc2": bc2}
    path = write_scan(tmp_path / "a.nc", radiance, 0, DQF=[[0, 1], [2, 0]], **constants)
    (field,) = read_fields(probe_frames(path, ["Rad"])[0], ["Rad"])
    np.testing.assert_allclose(field, [[np.nan, 300], [220, 250]], rtol=1e-5)


def test_a_satellites_bands_are_separate_series_across_its_hourly_folders(tmp_path):
    for hour, seconds in ((17, 0), (18, 600)):
        for band in (8, 10):
            name = f"{hour}/OR_ABI-L1b-RadF-M6C{band:02}_G16_s2021138{hour}00538_e1_c2.nc"
            write_scan(tmp_path / name, texture(8, 8)[..., 0], seconds + band / 10)
    items = FlowData(variable="Rad").predict_items([tmp_path], None)
    assert [[file.name[18:21] for file in item.files] for item in items] == [["C08"] * 2, ["C10"] * 2]


def test_a_projected_series_trains_only_without_labels(tmp_path):
    for step in range(4):
        write_scan(tmp_path / f"{step}.nc", texture(8, 8, step)[..., 0], 600 * step)
    with pytest.raises(UserError, match="projected grid.*task.loss=unsupervised"):
        FlowData(root=tmp_path, variable="Rad").prepare_training()
    data = FlowData(root=tmp_path, variable="Rad", loss="unsupervised")
    data.prepare_training()
    sample = data.dataset("train")[0]
    assert sample.observed.all() and not sample.valid.any() and sample.first.std() > 0.2


@pytest.mark.slow
def test_the_shifted_goes_sample_gives_its_geodesic_winds(cli, shared, tmp_path):
    (sample,) = (shared / "samples/satellite").glob("*.nc")
    (tmp_path / "in").mkdir()
    for name in ("a.nc", "b.nc"):
        shutil.copyfile(sample, tmp_path / "in" / name)
    with netCDF4.Dataset(tmp_path / "in/b.nc", "a") as later:
        later.set_auto_maskandscale(False)
        later["LST"][:] = np.roll(later["LST"][:], (4, 6), (0, 1))
        later["t"][...] += 600
    weights = f"weights={shared / 'samples/weights/raft-small.pth'}"
    cli.run("predict", weights, "data.variable=LST", f"input={tmp_path / 'in'}", f"output={tmp_path / 'out'}")
    x, y, winds = read_winds(tmp_path / "out/a.nc")
    wanted = true_winds(x, y, 6, 4, 600)
    errors = np.linalg.norm(winds - wanted, axis=0) / np.linalg.norm(wanted, axis=0)
    print(f"{np.isfinite(errors).sum()} winds; error by percentile:", np.nanpercentile(errors, [50, 90, 99]))
    assert np.isfinite(errors).sum() > 20_000 and np.nanmedian(errors) < 0.02
