"""NetCDF as it is downloaded: levels, CF's names, one file for everything, and no winds."""

import netCDF4
import numpy as np
import pytest
import torch

from taskzoo.datamodules.flow import FlowData
from taskzoo.errors import UserError
from tests.flow_files import fields, write_netcdf, write_series


def scored(root, **args):
    data = FlowData(root=root, split="all", **args)
    data.prepare_scoring()
    return list(data.dataset("val"))


def prepared(root, held_out=(), **args):
    data = FlowData(root=root, **args)
    data.prepare_training(held_out)
    return data


def rms_wind(samples):
    return float(
        torch.stack([(each.flow * each.wind_scale).square().sum(0) for each in samples]).mean().sqrt()
    )


def write_steps(path, count, names=("QV", "U", "V"), **options):
    steps = [list(fields(seed=seed).values()) for seed in range(count)]
    values = dict(zip(names, np.stack(steps, 1), strict=False))
    return write_netcdf(path, values, 30 * np.arange(count), **options)


def test_era5_is_read_at_the_level_asked_for(shared):
    root = shared / "samples/era5"
    assert rms_wind(scored(root, variable="q", level=350)) == pytest.approx(21.09, abs=0.01)
    with netCDF4.Dataset(root / "met-accf-pl.nc") as dataset:
        wanted = np.sqrt(np.mean(dataset["u"][:2, 2] ** 2 + dataset["v"][:2, 2] ** 2))
    assert rms_wind(scored(root, variable="specific_humidity", level=150)) == pytest.approx(wanted, rel=1e-5)
    for level, cause in ((None, "9 steps of level"), (35000, "no level 35000")):
        with pytest.raises(UserError, match=f"{cause}. Set data.level to one of 100, 125, .* 350 millibars"):
            scored(root, variable="q", level=level)


def test_era5_downloads(shared):
    cases = shared / "cases/era5_download"
    for case in ("cds", "cf"):
        assert rms_wind(scored(cases / case, variable="q")) == pytest.approx(5)
    with pytest.raises(UserError, match="is a zip archive"):
        scored(cases / "zipped", variable="q")
    with pytest.raises(UserError, match="no pressure_level 350"):
        scored(cases / "cds", variable="q", level=350)


def test_winds_are_found_by_standard_name_or_by_key_and_never_guessed(tmp_path):
    write_steps(tmp_path / "plain/a.nc", 2)
    path = write_steps(tmp_path / "named/a.nc", 2, ("QV", "ua", "va"))
    (wanted,) = scored(tmp_path / "plain")
    with pytest.raises(UserError, match="no variable U.*data.wind_variables"):
        scored(path.parent)
    assert torch.equal(scored(path.parent, wind_variables=["ua", "va"])[0].flow, wanted.flow)
    with netCDF4.Dataset(path, "a") as dataset:
        dataset["ua"].standard_name = "eastward_wind"
        dataset["va"].standard_name = "northward_wind"
    assert torch.equal(scored(path.parent)[0].flow, wanted.flow)
    with netCDF4.Dataset(path, "a") as dataset:
        dataset.createVariable("uas", "f4", dataset["ua"].dimensions).standard_name = "eastward_wind"
        dataset["va"].units = "Beaufort"
    with pytest.raises(UserError, match="several variables that may be U: ua, uas"):
        scored(path.parent)
    with pytest.raises(UserError, match="va is in 'Beaufort'"):
        scored(path.parent, wind_variables=["ua", "va"])


def steps_of(data, split):
    return sorted({frame.step for item in data.items[split] for frame in item.frames})


@pytest.mark.parametrize(("args", "last_trained"), [({}, 53), ({"val_gap": 0}, 54), ({"val_gap": 9}, 45)])
def test_a_single_series_is_split_by_time_with_a_gap(tmp_path, args, last_trained):
    write_steps(tmp_path / "a.nc", 62)
    data = prepared(tmp_path, **args)
    assert steps_of(data, "train") == list(range(last_trained + 1))
    assert steps_of(data, "val") == list(range(55, 62))


def test_no_frame_is_shared_when_samples_have_more_than_two(tmp_path):
    write_steps(tmp_path / "a.nc", 14)
    data = prepared(tmp_path, input_frames=4)
    assert (steps_of(data, "train")[-1], steps_of(data, "val")[0]) == (9, 10)


def test_eval_and_a_resumed_run_hold_out_the_same_times_after_the_series_has_grown(tmp_path):
    write_steps(tmp_path / "a.nc", 12)
    run = prepared(tmp_path)
    write_steps(tmp_path / "a.nc", 30)
    resumed = prepared(tmp_path, run.held_out)
    evaluated = FlowData(root=tmp_path)
    evaluated.prepare_scoring(run.split_record())
    assert steps_of(run, "val") == steps_of(resumed, "val") == steps_of(evaluated, "val") == [10, 11]
    assert steps_of(resumed, "train") == steps_of(run, "train")


def test_a_series_too_short_for_a_gap_is_refused_unless_the_run_has_begun(tmp_path):
    write_steps(tmp_path / "a.nc", 3)
    with pytest.raises(UserError, match="too short for a gap.*data.split=all"):
        prepared(tmp_path)
    asked = prepared(tmp_path, split="all")
    stored = FlowData(root=tmp_path)
    stored.listing_rules = 2
    stored.prepare_training(asked.held_out)
    assert steps_of(asked, "val") == steps_of(stored, "val") == [1, 2] and steps_of(stored, "train") == [0, 1]
    with pytest.raises(UserError, match="data.val_gap=1 leaves none"):
        prepared(tmp_path, val_gap=1)


def test_without_labels_winds_are_optional_and_holes_are_not_observed(tmp_path):
    write_series(tmp_path / "with")
    write_steps(tmp_path / "without/a.nc", 2, ["QV"])
    labelled, bare = scored(tmp_path, loss="unsupervised")
    assert torch.equal(labelled.first, bare.first) and torch.equal(labelled.valid, bare.observed)
    assert (~bare.observed).sum() == 6 and not bare.valid.any()

    data = prepared(tmp_path / "with", val_root=tmp_path / "without", loss="unsupervised", crop_size=(16, 30))
    for seed in range(10):
        sample = data.load(data.items["train"][0], seed, train=True)
        assert torch.equal(sample.observed, sample.valid) and torch.equal(sample.plain[1], sample.second)


def test_ab_pairing_takes_a_series_two_by_two(tmp_path):
    write_steps(tmp_path / "a.nc", 6)
    items = FlowData(pairing="ab").predict_items([tmp_path], None)
    assert [[frame.step for frame in item.frames] for item in items] == [[0, 1], [2, 3], [4, 5]]
