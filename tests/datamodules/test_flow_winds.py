import netCDF4
import numpy as np
import pytest
import torch

from taskzoo.core.data.samples import collate
from taskzoo.core.outputs import OutputFolder
from taskzoo.datamodules.flow import FlowData
from taskzoo.datamodules.flow.netcdf import series
from taskzoo.datamodules.flow.netcdf.frames import probe_frames, read_fields
from taskzoo.datamodules.flow.winds import equalise
from taskzoo.errors import DataError, UserError
from taskzoo.tasks.flow import writer
from tests.flow_files import fields, warp_error, write_netcdf, write_series

FORMS = {
    "version 3": {"version": "NETCDF3_CLASSIC"},
    "64-bit offsets": {"version": "NETCDF3_64BIT_OFFSET"},
    "64-bit data": {"version": "NETCDF3_64BIT_DATA"},
    "compressed": {"compression": "zlib"},
    "packed": {"packed": True},
    "negative fill": {"fill": -9999.0},
    "NaN fill": {"fill": np.nan},
    "descending latitudes": {"descending": ["lat"]},
    "descending longitudes": {"descending": ["lon"]},
    "longitude first": {"transposed": True},
    "longitude first, descending": {"transposed": True, "descending": ["lat"]},
    "long names": {"names": ("latitude", "longitude")},
    "one level": {"levels": 1},
    "across the date line": {"west": 179.5},
}


def listed(root, **args):
    data = FlowData(root=root, split="all", **args)
    data.prepare_scoring()
    return data, data.items["val"]


def first_sample(root, **args):
    data, items = listed(root, **args)
    return data.load(items[0], 0, train=False)


@pytest.mark.parametrize("scale, suffix", [(None, ""), (0.5, "_scale_half")])
def test_samples_match_the_original(reference, shared, scale, suffix):
    case = reference("g5nr_sample")
    data, items = listed(shared / "samples/g5nr/train", wind_conversion="windflow", scale_input=scale)
    assert len(items) == case.manifest["length"]["frames_2"]
    sample = data.load(items[0], 0, train=False)
    assert (torch.stack(sample[2:4]) - case[f"images{suffix}"]).abs().max() < case.tolerance
    for index in (0, 1):
        flow = data.load(items[index], 0, train=False).flow
        assert (flow - case[f"flows{suffix}"][index]).abs().max() < case.tolerance
    assert scale or (~sample.valid).sum() == 4 * 7


def test_three_frames_match_the_original_and_both_pairs_are_trained_on(reference, shared):
    case = reference("g5nr_sample")
    args = {"wind_conversion": "windflow", "augment": False, "crop_size": 136}
    data, items = listed(shared / "samples/g5nr/train", input_frames=3, **args)
    assert len(items) == case.manifest["length"]["frames_3"]
    assert (data.load(items[0], 0, False).first - case["images_three_frames_first"]).abs().max() < 1e-4
    flows = [data.load(items[0], seed, train=True).flow for seed in range(8)]
    assert all(any(torch.allclose(flow, true, atol=1e-4) for flow in flows) for true in case["flows"])


def test_our_labels_explain_the_frames_better_than_the_originals(shared):
    ours, theirs = (
        warp_error(*first_sample(shared / "samples/g5nr/train", wind_conversion=conversion)[2:6])
        for conversion in ("spherical", "windflow")
    )
    print(f"warping error: {ours:.4f} against {theirs:.4f}")
    assert ours < 0.6 * theirs
    data, items = listed(shared / "samples/g5nr/train", crop_size=96)
    assert all(warp_error(*data.load(items[0], seed, train=True)[2:6]) < 0.7 * theirs for seed in range(12))


@pytest.mark.parametrize("form", FORMS)
def test_each_form_reads_like_its_clean_twin(tmp_path, form):
    write_series(tmp_path / "clean"), write_series(tmp_path / "form", **FORMS[form])
    clean = first_sample(tmp_path / "clean")
    other = first_sample(tmp_path / "form")
    torch.testing.assert_close(tuple(other[2:]), tuple(clean[2:]))
    assert (~clean.valid).sum() == 6


@pytest.mark.parametrize("latitude", [0, 60, -75])
@pytest.mark.parametrize(
    "args, form",
    [
        ({}, {}),
        ({}, FORMS["longitude first, descending"]),
        ({"wind_conversion": "windflow"}, FORMS["long names"]),
    ],
)
def test_winds_survive_the_trip_to_pixels_and_back(tmp_path, monkeypatch, latitude, args, form):
    monkeypatch.setattr(writer, "draw_winds", lambda *_: None)
    files = write_series(tmp_path / "in", south=latitude, **form)
    data, items = listed(tmp_path / "in", **args)
    flow = data.load(items[0], 0, train=False).flow
    winds = fields()
    pixel = 6957.47 * np.cos(np.radians(latitude))
    assert flow[0, 0, 0] == pytest.approx(winds["U"][0, 0] * 1800 / pixel, rel=1e-4)
    assert flow[1, 0, 0] == pytest.approx(winds["V"][0, 0] * 1800 / (pixel if args else 6957.47), rel=1e-4)

    data.prepare_predicting([tmp_path / "in"])
    batch = collate([data.load_input(data.items["predict"][0], 0)])
    writer.FlowWriter(OutputFolder(tmp_path / "out"), data.winds.conversion).add(batch, flow[None])
    with netCDF4.Dataset(files[0]) as given, netCDF4.Dataset(tmp_path / "out/0.nc") as written:
        for axis in written["U"].dimensions[1:]:
            np.testing.assert_array_equal(written[axis][:], given[axis][:])
        for name in ("U", "V"):
            expected = given[name][0].filled(np.nan)
            expected = expected.T if form.get("transposed") else expected
            np.testing.assert_allclose(written[name][0].filled(np.nan), expected, atol=1e-4)
            assert written[name].units == "m s-1"


def test_flow_at_a_pole_is_unknown(tmp_path):
    write_series(tmp_path, south=-90)
    sample = first_sample(tmp_path)
    assert not sample.valid[0].any() and sample.valid[1].all() and sample.flow.isfinite().all()


def test_frames_go_by_time_and_gaps_are_counted(tmp_path, caplog):
    write_series(tmp_path, minutes=(60, 30, 150, 300, 330))
    write_netcdf(tmp_path / "5.nc4", fields(), 1, units="hours since 2006-06-30 23:00")
    _, items = listed(tmp_path)
    assert ["".join(file.stem for file in item.files) for item in items] == ["51", "10", "34"]
    assert "2 gap(s) in time" in caplog.text


def test_one_file_may_hold_the_whole_series(tmp_path):
    steps = [fields(seed=seed) for seed in range(3)]
    write_netcdf(tmp_path / "one/a.nc", {k: np.stack([s[k] for s in steps]) for k in steps[0]}, [0, 30, 60])
    write_series(tmp_path / "many", minutes=(0, 30, 60))
    data, one = listed(tmp_path / "one")
    _, many = listed(tmp_path / "many")
    assert len({item.name for item in one}) == 2
    for pair in zip(one, many, strict=True):
        torch.testing.assert_close(*(tuple(data.load(item, 0, train=False)[2:]) for item in pair))


@pytest.mark.parametrize(
    "values, options, cause",
    [
        ({"QV": fields()["QV"], "U": fields()["U"]}, {}, "no variable V"),
        (fields((20, 25)), {}, "25 x 20 points"),
        (fields(), {"south": 10}, "latitudes 10"),
        (fields(), {"south": 4000}, "beyond 90"),
        (fields(), {"minutes": 30}, "same time"),
        (fields(), {"levels": 3}, "3 steps of lev"),
        (fields(), {"units": "days"}, "CF units"),
        (fields(), {"names": ("y", "x")}, "no variable lat or latitude"),
    ],
)
def test_bad_files_are_named_and_can_be_skipped(tmp_path, values, options, cause):
    write_series(tmp_path)
    write_netcdf(tmp_path / "bad.nc4", values, **{"minutes": 60} | options)
    with pytest.raises(UserError, match=f"bad.nc4.*{cause}"):
        listed(tmp_path)
    assert len(listed(tmp_path, on_error="skip")[1]) == 1


def test_a_lone_frame_and_an_oversized_grid_are_named(tmp_path):
    write_series(tmp_path, minutes=[0])
    with pytest.raises(UserError, match="0.nc4 has no partner"):
        listed(tmp_path)
    with netCDF4.Dataset(tmp_path / "huge.nc", "w") as dataset:
        for name in ("lat", "lon"):
            dataset.createDimension(name, 100_000)
            dataset.createVariable(name, "f4", (name,))
        dataset.createVariable("QV", "f4", ("lat", "lon"))
    with pytest.raises(DataError, match="huge.nc.*max_pixels"):
        probe_frames(tmp_path / "huge.nc", ["QV"])


@pytest.mark.parametrize("form", ["version 3", "64-bit offsets", "64-bit data", "compressed"])
def test_cut_off_files_are_refused(tmp_path, form):
    path = write_netcdf(tmp_path / "a.nc", fields(), **FORMS[form])
    whole = path.read_bytes()
    for length in (0, len(whole) - 1, *np.random.RandomState(0).randint(len(whole), size=30)):
        path.write_bytes(whole[:length])
        with pytest.raises(DataError, match="a.nc"):
            read_fields(probe_frames(path, ["QV"])[0], ["QV", "U", "V"])


def test_crops_come_from_the_cache_until_a_file_changes(tmp_path, monkeypatch):
    files = write_series(tmp_path)
    reads = []
    monkeypatch.setattr(series, "read_fields", lambda *args: reads.append(args) or read_fields(*args))
    data, items = listed(tmp_path, crop_size=8)
    before = [data.load(items[0], seed, train=True) for seed in range(5)]
    assert len(reads) == 2
    write_netcdf(files[0], fields(seed=9))
    assert not torch.equal(data.load(items[0], 0, train=True).flow, before[0].flow)


def test_equalising_matches_numpy_and_leaves_its_input_alone():
    frames = np.random.RandomState(0).gamma(2, 1e-3, (2, 50, 60)).astype(np.float32)
    frames[0, 0, :5] = np.nan
    filled = np.nan_to_num(frames).astype(float)
    counts, edges = np.histogram(filled, 500)
    np.testing.assert_allclose(
        equalise(frames), np.interp(filled, edges[:-1], counts.cumsum() / 6000), atol=1e-6
    )
    assert np.isnan(frames).sum() == 5
    assert np.isfinite(equalise(np.full((2, 3, 3), np.nan, np.float32))).all()
