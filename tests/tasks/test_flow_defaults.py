"""Flow under default settings: its baselines, what it pairs and mirrors, and what it refuses."""

import cv2
import netCDF4
import numpy as np
import pytest
import torch
from pytorch_lightning import Trainer

import taskzoo
from taskzoo.datamodules.flow import FlowData, equalise
from taskzoo.datamodules.flow.batch import FlowBatch
from taskzoo.datamodules.flow.frame_sequences import pair_frames
from taskzoo.errors import UserError
from taskzoo.models.flownet import FlowNetS
from taskzoo.models.raft import RAFT
from taskzoo.tasks.flow import OpticalFlow, baselines
from tests.configs import settings_of
from tests.flow_files import fields, texture, write_netcdf, write_scene


class Difference(torch.nn.Module):
    channels = 1

    def forward(self, first, second):
        return torch.cat([first, second - first], 1)


def scored(task, **arguments):
    data = FlowData(channels=1, split="all", **arguments)
    data.prepare_scoring()
    Trainer(accelerator="cpu", logger=False, enable_progress_bar=False).validate(task, data, verbose=False)
    return task.scores


def steady_series(folder, count=6):
    """One wind from 40 to 65 degrees north, where it is ever more pixels."""
    for step in range(count):
        humidity = texture(400, 16, step)[..., 0]
        winds = {"U": np.full_like(humidity, 20), "V": np.full_like(humidity, -5)}
        write_netcdf(folder / f"{step}.nc", {"QV": humidity, **winds}, 30 * step)


@pytest.mark.parametrize("state", [{}, {"mean_flow": torch.ones(2)}], ids=["imported", "from photos"])
def test_a_steady_wind_is_the_baseline_where_nothing_can_be_tracked(state, tmp_path):
    steady_series(tmp_path, 3)
    task = OpticalFlow(Difference())
    task.baseline_state = state
    scores = scored(task, root=tmp_path)
    assert scores.baselines["zero flow"]["rmsvd"] == pytest.approx(np.hypot(20, 5), rel=1e-4)
    assert scores.baseline == scores.baselines["mean flow"] and scores.baseline["rmsvd"] < 1e-3


def test_the_baselines_of_era5(shared):
    scores = scored(OpticalFlow(Difference()), root=shared / "samples/era5", variable="q", level=350)
    with netCDF4.Dataset(shared / "samples/era5/met-accf-pl.nc") as file:
        names = [name for name in ("u", "v", "eastward_wind", "northward_wind") if name in file.variables]
        axes = file[names[0]].dimensions
        (level,) = np.flatnonzero(file["level"][:] == 350)
        index = tuple({"level": level, "time": slice(2)}.get(axis, slice(None)) for axis in axes)
        spread = np.sqrt(sum(file[name][index].var() for name in names))
    errors = {name: each["rmsvd"] for name, each in scores.baselines.items()}
    assert list(errors) == ["DIS", "mean flow", "zero flow"] and errors["DIS"] < 8
    assert (errors["mean flow"], errors["zero flow"]) == pytest.approx((spread, 21.09), abs=0.01)


def shifted(height, width, brightness=1.0):
    first = torch.from_numpy(texture(height, width, channels=1)).permute(2, 0, 1)[None] * brightness
    flow = torch.zeros(1, 2, height, width)
    return FlowBatch(None, None, first, first.roll((-2, 3), (2, 3)), flow, None, None, None)


@pytest.mark.parametrize(("brightness", "pixels"), [(1, 10**6), (0.002, 10**6), (1, 2000)])
def test_dis_finds_a_shift_in_dim_and_in_large_frames(brightness, pixels, monkeypatch):
    monkeypatch.setattr(baselines, "DIS_PIXELS", pixels)
    flow = baselines.dis_flow(shifted(70, 90, brightness))
    assert flow[0].flatten(1).median(1).values.tolist() == pytest.approx([3, -2], abs=0.1)


@pytest.mark.parametrize("size", [(1, 1), (3, 700), (700, 9), (15, 100), (33, 17)])
def test_dis_takes_frames_of_any_shape(size):
    flow = baselines.dis_flow(shifted(*size))
    assert flow.shape == (1, 2, *size) and flow.isfinite().all()


def test_frames_without_truth_have_baselines_too(tmp_path):
    write_scene(tmp_path, size=(48, 64))
    (tmp_path / "flow10.flo").unlink()
    scores = scored(OpticalFlow(Difference(), loss="unsupervised"), root=tmp_path, loss="unsupervised")
    assert list(scores.baselines) == ["DIS", "zero flow"]
    assert scores.baseline["photometric"] < scores.baselines["zero flow"]["photometric"] / 3


@pytest.mark.parametrize(("recipe", "signs"), [("task=flow", {1}), ("experiment=flow_original", {1, -1})])
def test_winds_are_mirrored_only_where_a_recipe_asks(recipe, signs, tmp_path):
    steady_series(tmp_path / "train", 2)
    flip = settings_of(recipe, f"data.root={tmp_path}").data.get("flip")
    data = FlowData(root=tmp_path, flip=flip, crop_size=8)
    (item,) = data.find()["train"]
    assert {int(data.load(item, seed, train=True).flow[0, 0, 0].sign()) for seed in range(12)} == signs


def test_photos_are_mirrored_as_in_rafts_recipe(tmp_path):
    write_scene(tmp_path)
    data = FlowData(root=tmp_path, flip="auto", crop_size=8)
    (item,) = data.find()["train"]
    assert {int(data.load(item, seed, train=True).flow[0, 0, 0].sign()) for seed in range(12)} == {1, -1}


def paired(stems, folder, pairing="consecutive", **options):
    frames = [(stem, folder / f"{stem}.png") for stem in stems.split()]
    items = pair_frames([], frames, pairing, pytest.fail, **options)
    return [tuple(stems.split().index(file.stem) for file in item.files) for item in items]


@pytest.mark.parametrize(
    ("stems", "starts"),
    [
        ("f1 f2 f3 f9 f10", [0, 1, 3]),
        ("f0 f5 f10 f20", [0, 1]),
        ("v1_1 v1_2 v1_3 v2_1 v2_2", [0, 1, 3]),
        ("B001_1 B001_2 B002_1 B002_2", [0, 2]),
        ("1403636579763555584 1403636579813555456 1403636579863555584 1403636579913555456", [0, 1, 2]),
        ("1305031102.911 1305031102.943 1305031102.975 1305031103.011", [0, 1, 2]),
        ("c2_20231231_2330 c2_20231231_2340 c2_20231231_2350 c2_20240101_0000 c2_20240101_0030", [0, 1, 2]),
        ("2024-01-29 2024-01-30 2024-01-31 2024-02-01", [0, 1, 2]),
    ],
)
def test_no_pair_spans_a_gap(stems, starts, tmp_path):
    assert paired(stems, tmp_path) == [(start, start + 1) for start in starts]


def test_a_missing_frame_does_not_shift_the_later_ab_pairs(tmp_path):
    with pytest.raises(UserError, match="missing from .*f5.png to f7.png"):
        paired("f1 f2 f3 f4 f5 f7 f8 f9", tmp_path, "ab")


def test_a_stored_run_keeps_its_pairs(tmp_path):
    assert paired("f1 f2 f3 f9", tmp_path, rules=2) == [(0, 1), (1, 2), (2, 3)]
    assert paired("1a 1b 2a 2b", tmp_path, rules=2) == [(0, 2), (1, 3)]


def test_arrays_of_humidity_stop_and_equalised_ones_give_the_files_flow(tmp_path):
    task = OpticalFlow(Difference()).eval()
    task.data_for_inputs = FlowData(channels=1)
    humidity = [np.nan_to_num(fields(seed=step)["QV"]) for step in (0, 1)]
    for step, field in enumerate(humidity):
        write_netcdf(tmp_path / f"{step}.nc", {"QV": field}, 30 * step)
    for unit in (1, 1000):
        with pytest.raises(UserError, match="arrays run from .*equalise"):
            taskzoo.predict(task, *(unit * field for field in humidity))
    with pytest.raises(UserError, match="masked"):
        taskzoo.predict(task, *np.ma.masked_less(equalise(humidity), 0.5))
    torch.testing.assert_close(taskzoo.predict(task, *equalise(humidity)), taskzoo.predict(task, tmp_path))


def test_arrays_and_tensors_of_photos_give_the_files_flow(tmp_path):
    task = OpticalFlow(Difference()).eval()
    task.data_for_inputs = FlowData(channels=1)
    write_scene(tmp_path)
    files = [tmp_path / f"frame{number}.png" for number in (10, 11)]
    arrays = [cv2.imread(str(file))[..., ::-1] for file in files]
    tensors = [torch.from_numpy(array / 255).permute(2, 0, 1) for array in arrays]
    for frames in (arrays, tensors, [each.bfloat16() for each in tensors]):
        torch.testing.assert_close(
            taskzoo.predict(task, *frames), taskzoo.predict(task, *files), atol=0.01, rtol=0
        )


UNSUPERVISED = {"smoothness", "smoothness_order", "visibility", "visibility_from"}


def test_the_tasks_idle_arguments():
    raft = RAFT()

    def idle(model=raft, **arguments):
        return set(OpticalFlow(model, **arguments).idle_arguments())

    assert idle() == UNSUPERVISED and idle(tile=None) == UNSUPERVISED | {"tile_overlap"}
    assert (
        idle(Difference()) == idle(FlowNetS(width=2)) == idle() | {"iterations", "train_iterations", "gamma"}
    )
    assert idle(loss="unsupervised") == {"max_flow"}
    bare = idle(loss="unsupervised", visibility="all", smoothness=0)
    assert bare == {"max_flow", "visibility_from", "smoothness_order"}


def test_the_datas_idle_arguments(tmp_path):
    write_scene(tmp_path / "photos")
    steady_series(tmp_path / "winds", 2)

    def idle(folder, **arguments):
        data = FlowData(root=tmp_path / folder, split="all", **arguments)
        data.prepare_scoring()
        return set(data.idle_arguments())

    netcdf = {"variable", "wind_variables", "level", "input_frames", "scale_input", "task.wind_conversion"}
    piv = {"pixel_spacing", "frame_interval", "mask", "demo_images"}
    assert idle("photos") == netcdf | piv | {"pairing", "sintel_pass"}
    assert idle("photos", augment=False) == idle("photos") | {"zoom", "eraser", "flip"}
    assert idle("photos", format="frames", loss="unsupervised") == netcdf | piv | {"sintel_pass"}
    assert idle("winds") == piv | {"zoom", "sintel_pass"}
