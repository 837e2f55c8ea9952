"""CF's attributes that change what a file means: its level, its time, its calendar and its units."""

import netCDF4
import numpy as np
import pytest
import torch

from taskzoo.datamodules.flow import FlowData
from taskzoo.errors import UserError

HOURS = {"units": "hours since 2021-03-01"}
START = HOURS | {"standard_name": "forecast_reference_time"}
LEAD = {"units": "minutes", "standard_name": "forecast_period"}


def write(path, along=(), *, every=None, **variables):
    """Write a wind of (3, 4). A variable is its dimensions, values and attributes; a field, only its attributes."""
    axes = {"lat": (["lat"], np.arange(4.0), {}), "lon": (["lon"], np.arange(5.0), {})}
    fields = {"QV": 1, "U": 3, "V": 4}
    path.parent.mkdir(parents=True, exist_ok=True)
    with netCDF4.Dataset(path, "w") as dataset:
        for name, entry in (axes | variables).items():
            if name not in fields:
                dimensions, values, attributes = entry
                for dimension, size in zip(dimensions, np.shape(values), strict=True):
                    if dimension not in dataset.dimensions:
                        dataset.createDimension(dimension, size)
                dataset.createVariable(name, "f8", dimensions).setncatts(attributes)
                dataset[name][...] = values
        for name, value in fields.items():
            field = dataset.createVariable(name, "f4", (*along, "lat", "lon"))
            field.setncatts((every or {}) | variables.get(name, {}))
            field[:] = value


def hours(*values, **attributes):
    return ["time"], values, HOURS | attributes


def listed(root, rules=4, **args):
    data = FlowData(root=root, split="all", **args)
    data.listing_rules = rules
    data.prepare_scoring()
    return data


def intervals(root, **args):
    return [item.seconds() / 3600 for item in listed(root, **args).items["val"]]


def speed(root, **args):
    sample = listed(root, **args).dataset("val")[0]
    return float(torch.linalg.vector_norm(sample.flow * sample.wind_scale, dim=0).mean())


def test_the_shared_cases(shared):
    cases = shared / "cases/netcdf_level_time_units/input"
    assert speed(cases / "ok") == speed(cases / "scalar_level", level=850) == pytest.approx(50**0.5)
    with pytest.raises(UserError, match="no level 350. Set data.level to 850 hPa"):
        listed(cases / "scalar_level", level=350)
    with pytest.raises(UserError, match="level 200 hPa, but a.nc has 850 hPa"):
        listed(cases / "mixed_levels")
    assert intervals(cases / "fc") == [1]
    assert speed(cases / "ft_per_s") == pytest.approx(0.3048 * 50**0.5)


def test_a_stored_run_keeps_the_samples_that_it_had(tmp_path):
    for step, level in enumerate((850, 200)):
        times = {"time": ([], 6 * step, START), "valid_time": ([], 6 + step, HOURS)}
        feet = {"units": "ft/s"}
        write(tmp_path / f"{step}.nc", **times, level=([], level, {}), U=feet, V=feet)
    assert intervals(tmp_path, rules=3) == [6] and speed(tmp_path, rules=3) == pytest.approx(5)


@pytest.mark.parametrize(
    ("spellings", "factor"),
    [
        (["m/s", "m s**-1", "m.s^-1", "ms-1", "M/S", "meters per second", "metre/sec", "m s⁻¹", ""], 1),
        (["knots", "kt", "nautical_mile/hour"], 0.514444),
        (["km/h", "km hr-1", "kph"], 0.277778),
        (["mph", "miles per hour"], 0.44704),
        (["ft s-1", "feet/second"], 0.3048),
        (["cm/s", "0.01 m s-1", "1e-2 m/s"], 0.01),
    ],
)
def test_winds_are_converted_from_their_units(tmp_path, spellings, factor):
    for units in spellings:
        write(tmp_path / "a.nc", ["time"], time=hours(0, 1), U={"units": units}, V={"units": units})
        assert speed(tmp_path) == pytest.approx(5 * factor, rel=1e-5), units


@pytest.mark.parametrize(
    ("variables", "cause"),
    [
        *(
            ({"U": {"units": each}}, "not a known speed")
            for each in ("Beaufort", "m", "m s-2", "Pa s-1", "1")
        ),
        ({"U": {"standard_name": "northward_wind"}}, "U is the northward_wind"),
        ({"lat": (["lat"], np.arange(4) / 57, {"units": "radians"})}, "lat is in radians"),
        ({"lat": (["lat"], np.arange(4), {"standard_name": "grid_latitude"})}, "names a grid_mapping"),
        ({"valid_time": (["time", "lat"], np.ones((2, 4)), HOURS)}, "varies across the map"),
        ({"time": hours(0, 1, **START), "step": ([], 3, {})}, "step is not in hours"),
        ({"p": (["time"], [850, 700], {"units": "hPa"}), "QV": {"coordinates": "p"}}, "level 700 hPa"),
        (
            {"p": ([], 850, {"units": "hPa"}), "p2": ([], 7e4, {"units": "Pa"})}
            | {"QV": {"coordinates": "p"}, "U": {"coordinates": "p2"}},
            "QV is at 850 hPa, U is at 700 hPa",
        ),
    ],
)
def test_what_would_give_wrong_winds_is_refused(tmp_path, variables, cause):
    write(tmp_path / "a.nc", ["time"], **{"time": hours(0, 1)} | variables)
    with pytest.raises(UserError, match=f"a.nc.*{cause}"):
        listed(tmp_path)


@pytest.mark.parametrize(
    ("along", "variables"),
    [
        (["step"], {"time": ([], 0, START), "step": (["step"], [0, 120, 240], LEAD)}),
        (["time"], {"time": hours(0, 6, 12, **START), "lead": (["time"], [600, 360, 120], LEAD)}),
        (["time"], {"time": hours(0, 2, 4, standard_name="time"), "lead": (["time"], [0, 9, 99], LEAD)}),
        (["time", "step"], {"time": hours(0), "step": (["step"], [0, 2, 4], {"units": "hours"})}),
        (["time", "step"], {"time": hours(0, **START), "valid_time": (["time", "step"], [[1, 3, 5]], HOURS)}),
        (["time1"], {"time": hours(0, 1, 2), "time1": (["time1"], [0, 2, 4], HOURS)}),
        (["date"], {"date": (["date"], [0, 2, 4], HOURS)}),
    ],
)
def test_frames_go_by_their_valid_time(tmp_path, along, variables):
    write(tmp_path / "a.nc", along, **variables)
    assert intervals(tmp_path) == [2, 2] and speed(tmp_path) == pytest.approx(5)


@pytest.mark.parametrize(("calendar", "days"), [("gregorian", 2), ("NOLEAP", 1), ("360_day", 3)])
def test_the_calendar_decides_the_interval(tmp_path, calendar, days):
    for day in ("02-28", "03-01"):
        write(
            tmp_path / f"{day}.nc", ["time"], time=hours(0, units=f"days since 2020-{day}", calendar=calendar)
        )
    assert intervals(tmp_path) == [24 * days]


def at(value, units):
    return {"z": ([], value, {"units": units, "positive": "down"}), "every": {"coordinates": "z"}}


@pytest.mark.parametrize(
    ("first", "second", "cause"),
    [
        (at(500, "millibars"), at(50_000, "Pa"), None),
        (at(500, "hPa"), at(700, "hPa"), "level 700 hPa"),
        (at(10, "m"), at(100, "m"), "level 100 m"),
        ({"QV": {"units": "kg/kg"}}, {"QV": {"units": "kg kg**-1"}}, None),
        ({"QV": {"units": "kg/kg"}}, {"QV": {"units": "g/kg"}}, "units"),
        ({}, {"time": hours(1, calendar="proleptic_gregorian")}, None),
        ({}, {"time": hours(1, calendar="365_day")}, "calendar"),
    ],
)
def test_only_like_frames_are_paired(tmp_path, first, second, cause):
    for step, variables in enumerate((first, second)):
        write(tmp_path / f"{step}.nc", ["time"], **{"time": hours(step)} | variables)
    if cause is None:
        assert intervals(tmp_path) == [1]
    else:
        with pytest.raises(UserError, match=f"has the {cause}"):
            listed(tmp_path)


def test_a_scalar_level_must_be_the_one_asked_for(tmp_path):
    write(tmp_path / "a.nc", ["time"], time=hours(0, 1), **at(100, "m"))
    assert intervals(tmp_path, level=100) == [1]
    with pytest.raises(UserError, match="no z 10. Set data.level to 100 m"):
        listed(tmp_path, level=10)


def test_each_series_has_its_own_pace(tmp_path, caplog):
    write(tmp_path / "fast/a.nc", ["time"], time=hours(0, 1, 2, 3, 4, 9))
    write(tmp_path / "slow/a.nc", ["time"], time=hours(0, 6, 12))
    assert intervals(tmp_path) == [1, 1, 1, 1, 6, 6] and "1 gap(s)" in caplog.text
    assert intervals(tmp_path, rules=3) == [1, 1, 1, 1]


def test_latitude_and_longitude_are_known_by_their_units(tmp_path):
    write(tmp_path / "a.nc", ["time"], time=hours(0, 1))
    with netCDF4.Dataset(tmp_path / "a.nc", "a") as dataset:
        for old, new, units in (("lat", "Y", "degrees_north"), ("lon", "X", "degree_E")):
            values = dataset[old][:]
            dataset.renameVariable(old, f"former_{old}")
            dataset.renameDimension(old, new)
            dataset.createVariable(new, "f8", [new]).units = units
            dataset[new][:] = values
    assert speed(tmp_path) == pytest.approx(5)
