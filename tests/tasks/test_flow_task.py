import csv

import cv2
import netCDF4
import numpy as np
import onnxruntime
import pytest
import torch

import taskzoo
from taskzoo.core.data.samples import collate
from taskzoo.datamodules.flow import FlowData
from taskzoo.datamodules.flow.batch import FlowInput
from taskzoo.datamodules.flow.netcdf.tracking import FEATURELESS
from taskzoo.datamodules.flow.pictures import flow_colours
from taskzoo.errors import UserError
from taskzoo.models.maskflownet import MaskFlowNet
from taskzoo.models.pwcnet import PWCNet
from taskzoo.models.sea_raft import SEARAFT
from taskzoo.tasks.flow import OpticalFlow
from tests.flow_files import fields, write_netcdf, write_series


class Difference(torch.nn.Module):
    """A network without reach, so tiling cannot change its answer. It notes what it is given."""

    channels = 1

    def __init__(self):
        super().__init__()
        self.seen = []

    def forward(self, first, second):
        self.seen.append(first)
        return torch.cat([first, second - first], 1)


def frames(height, width, winds=False):
    first, second = torch.rand(2, 2, 1, height, width) * torch.linspace(0, 1, width) ** 2
    return FlowInput(["a", "b"], None, first, second, torch.ones(2, 2, height, 1) if winds else None)


@pytest.mark.parametrize("size, tiles", [((32, 32), 1), ((10, 100), 1), ((33, 32), 2), ((50, 75), 6)])
def test_only_frames_larger_than_a_tile_are_tiled(size, tiles):
    task, batch = OpticalFlow(Difference(), tile=32, tile_overlap=8), frames(*size)
    flow = task.predict(batch)
    assert len(task.model.seen) == tiles
    torch.testing.assert_close(flow, task.model(batch.first, batch.second))


def test_each_tile_of_a_wind_frame_is_equalised_like_a_training_patch():
    task = OpticalFlow(Difference(), tile=32, tile_overlap=8)
    task.predict(frames(32, 200, winds=True))
    means = torch.stack([tile.mean((1, 2, 3)) for tile in task.model.seen])
    assert (means - 0.5).abs().max() < 0.1


@pytest.mark.parametrize(
    "args", [{"loss": "L3"}, {"iterations": 0}, {"tile": 64}, {"wind_conversion": "flat"}, {"max_flow": 0}]
)
def test_bad_arguments_are_named(args):
    with pytest.raises(UserError, match=f"task.{next(iter(args))}"):
        OpticalFlow(Difference(), **args)


def test_colours_follow_the_middlebury_wheel():
    flow = torch.tensor([[2, 0, -2, torch.nan], [0, 0, 0, 0]])[:, None]
    right, still, left, unknown = (flow_colours(flow)[:, 0].T * 255).round().tolist()
    assert right[:2] == [255, 0] and still == [255] * 3 and left == [0, 209, 255] and unknown == [0] * 3


def test_raft_small_gets_its_authors_score_and_opencv_reads_its_flow(cli, shared, tmp_path):
    weights, scene = shared / "samples/weights/raft-small.pth", shared / "samples/flow/RubberWhale"
    done = cli.run("eval", f"weights={weights}", f"data.root={scene.parent}", "task.iterations=12")
    metrics = done.result["metrics"]
    assert metrics["epe"] == pytest.approx(0.3199, abs=2e-4)
    assert (metrics["fl"], metrics["within_1px"]) == pytest.approx((0.181, 0.9475), abs=1e-3)
    assert done.result["baselines"]["zero flow"]["epe"] == pytest.approx(1.256, abs=1e-3)
    assert done.result["baseline"] == done.result["baselines"]["DIS"] and "rmsvd" not in metrics

    cli.run("predict", f"weights={weights}", f"input={scene}", f"output={tmp_path / 'out'}")
    flow, truth = (
        cv2.readOpticalFlow(str(file)) for file in (tmp_path / "out/frame10.flo", scene / "flow10.flo")
    )
    errors = np.linalg.norm(flow - truth, axis=2)[np.abs(truth).max(2) < 1e9]
    assert errors.mean() == pytest.approx(metrics["epe"], abs=1e-4)
    assert cv2.imread(str(tmp_path / "out/frame10_flow.png")).shape == (388, 584, 3)


def test_windflow_weights_keep_their_conversion_through_fine_tuning(cli, reference, tmp_path):
    weights = reference("raft_windflow").save(tmp_path / "windflow.raft.pth.tar")
    for split, minutes in (("train", (600, 630)), ("valid", (0, 30))):
        write_series(tmp_path / "data" / split / "patch", minutes, south=60)
    recipe = [
        "task.iterations=1",
        "data.batch_size=1",
        "trainer.max_steps=1",
        f"data.root={tmp_path / 'data'}",
    ]
    done = cli.run("train", f"weights={weights}", *recipe, f"run_dir={tmp_path / 'run'}")
    task = taskzoo.load_task(done.run_dir / "checkpoints/last.ckpt")
    assert task.wind_conversion == "windflow" and not task.model.centre_input
    winds = fields()
    east, north = (winds[name] * 1800 / 6957.47 / np.cos(np.radians(60.6)) for name in ("U", "V"))
    zero_flow = done.result["baselines"]["zero flow"]
    assert zero_flow["epe"] == pytest.approx(np.nanmean(np.hypot(east, north)), rel=0.02)
    true_rms = np.sqrt(np.nanmean(winds["U"] ** 2 + winds["V"] ** 2))
    assert zero_flow["rmsvd"] == pytest.approx(true_rms, rel=1e-4)


def test_winds_are_written_on_the_input_grid_whatever_its_order_and_scale(cli, tmp_path):
    for split, minutes in (("train", (0, 30)), ("valid", (600, 630))):
        write_series(tmp_path / "data" / split, minutes)
    recipe = ["task=flow", "preset=tiny", "data.scale_input=0.5", f"data.root={tmp_path / 'data'}"]
    weights = cli.run("train", *recipe, f"run_dir={tmp_path / 'run'}").run_dir / "checkpoints/last.ckpt"
    with (cli.run("eval", f"weights={weights}", recipe[-1]).run_dir / "samples.csv").open() as file:
        assert float(next(csv.DictReader(file))["rmsvd"]) > 0
    for folder, descending in (("up", []), ("down", ["lat"])):
        for step in (0, 1):
            humidity = {"QV": fields(seed=step)["QV"]}
            write_netcdf(tmp_path / "in" / folder / f"{step}.nc", humidity, 30 * step, descending=descending)
    cli.run("predict", f"weights={weights}", f"input={tmp_path / 'in'}", f"output={tmp_path / 'out'}")
    with netCDF4.Dataset(tmp_path / "out/up/0.nc") as up, netCDF4.Dataset(tmp_path / "out/down/0.nc") as down:
        for name in ("U", "V"):
            np.testing.assert_array_equal(up[name][0].mask, np.isnan(humidity["QV"]))
            np.testing.assert_array_equal(up[name][0].filled(0), down[name][0, ::-1].filled(0))
        assert str(netCDF4.num2date(up["time"][0], up["time"].units)) == "2006-07-01 00:00:00"
    assert cv2.imread(str(tmp_path / "out/up/0_winds.png")).std() > 10


@pytest.mark.slow
@pytest.mark.parametrize(
    "experiment",
    [
        "flow_original",
        "flow_original_flownets",
        "flow_original_pwcnet",
        "flow_original_maskflownet",
        "flow_sea_raft",
    ],
)
def test_full_size_models_train_on_g5nr(cli, shared, tmp_path, experiment):
    recipe = [
        *["model.pretrained=false"] * (experiment == "flow_sea_raft"),
        f"data.root={shared / 'samples/g5nr'}",
        "data.crop_size=128",
        "data.batch_size=1",
        "trainer.max_steps=2",
    ]
    result = cli.run("train", f"experiment={experiment}", *recipe, f"run_dir={tmp_path / 'run'}").result
    assert result["step"] == 2 and np.isfinite(result["metrics"]["rmsvd"])


@pytest.mark.slow
def test_era5_as_downloaded_is_scored_and_fine_tuned_on(cli, shared, tmp_path):
    keys = [f"weights={shared / 'samples/weights/raft-small.pth'}", f"data.root={shared / 'samples/era5'}"]
    keys += ["data.variable=q", "data.level=350"]
    scored = cli.run("eval", *keys).result
    print(scored["metrics"]["rmsvd"], scored["baseline"]["rmsvd"])
    assert scored["metrics"]["rmsvd"] == pytest.approx(12.8, abs=0.1)
    assert scored["baselines"]["zero flow"]["rmsvd"] == pytest.approx(21.09, abs=0.01)
    assert scored["baselines"]["mean flow"]["rmsvd"] == pytest.approx(12.9, abs=0.1)
    assert scored["baseline"]["rmsvd"] < 8
    keys += ["trainer.max_steps=2", "data.batch_size=1", f"run_dir={tmp_path / 'run'}"]
    assert "too short for a gap" in cli.fails("train", *keys)  # its two pairs share a frame
    done = cli.run("train", *keys, "data.split=all")
    weights = f"weights={done.run_dir / 'checkpoints/last.ckpt'}"
    assert "are trained on" in cli.fails("eval", weights)
    again = cli.run("eval", weights, "data.split=all")
    with (again.run_dir / "samples.csv").open() as file:
        held_out = list(csv.DictReader(file))[-1]
    assert float(held_out["rmsvd"]) == pytest.approx(done.result["metrics"]["rmsvd"], rel=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("network", [PWCNet, MaskFlowNet, SEARAFT])
def test_a_full_size_network_overfits_one_pair(network):
    torch.manual_seed(0)
    data = FlowData(demo=True, crop_size=32)
    data.prepare_training()
    batch = collate([max(data.dataset("val"), key=lambda sample: sample.flow.std((1, 2)).sum())])
    task = OpticalFlow(network(), iterations=None, loss="auto")
    optimizer = torch.optim.Adam(task.parameters(), 2e-4, fused=True)
    zero_flow = batch.flow.norm(dim=1).mean()
    for step in range(1, 401):
        optimizer.zero_grad()
        sum(task.train().loss(batch).values()).backward()
        optimizer.step()
        if step % 10 == 0:
            with torch.no_grad():
                share = float(task.sample_scores(batch, task.eval().predict(batch))["epe"] / zero_flow)
            if share < 0.25:
                break
    print(f"{network.__name__}: {share:.2f} of zero flow's error after {step} steps")
    assert share < 0.25


@pytest.mark.slow
def test_demo_halves_zero_flows_error_and_carries_over_to_a_real_pair(cli, shared, tmp_path):
    done = cli.run("train", "task=flow", f"run_dir={tmp_path / 'run'}")
    assert done.result["metrics"]["epe"] < done.result["baselines"]["zero flow"]["epe"] / 2
    weights = done.run_dir / "checkpoints/last.ckpt"
    real = cli.run("eval", f"weights={weights}", f"data.root={shared / 'samples/flow'}").result
    assert real["metrics"]["epe"] < real["baselines"]["zero flow"]["epe"]


@pytest.mark.slow
@pytest.mark.parametrize("name", ["raft_princeton", "flownets_windflow", "raft-small.pth"])
def test_onnx_matches_pytorch_at_small_and_odd_sizes(cli, shared, reference, tmp_path, name):
    weights = (
        shared / "samples/weights" / name if "." in name else reference(name).save(tmp_path / "weights.pth")
    )
    overrides = ["task.iterations=2"] * (name == "raft_princeton")  # the trained one as users export it
    cli.run("export", f"weights={weights}", f"output={tmp_path / 'flow.onnx'}", *overrides)
    task = taskzoo.load_task(weights, overrides=overrides)
    session = onnxruntime.InferenceSession(tmp_path / "flow.onnx")
    for batch, *size in [(1, 20, 33), (3, 77, 130), (1, 64, 128)]:
        first = torch.rand(batch, task.channels, *size, generator=torch.Generator().manual_seed(0))
        second = first.roll((1, 2), (2, 3))
        (flow,) = session.run(None, {"first": first.numpy(), "second": second.numpy()})
        np.testing.assert_allclose(flow, task(first, second).detach(), atol=1e-3)


REPORT_PEAK = """
import resource
from taskzoo.tasks.flow.writer import FlowWriter
FlowWriter.finish = lambda *_: print(f"peak={resource.getrusage(resource.RUSAGE_SELF).ru_maxrss} kB", flush=True)
"""


@pytest.mark.slow
@pytest.mark.timeout(1800)
def test_a_global_frame_is_predicted_in_under_4_gb(cli, reference, tmp_path):
    weights = reference("raft_windflow").save(tmp_path / "windflow.raft.pth.tar")
    for step in (0, 1):
        humidity = cv2.resize(fields((180, 360), step)["QV"], (5761, 2881))
        write_netcdf(tmp_path / f"in/{step}.nc4", {"QV": humidity}, 30 * step, south=-90, west=-180)
    # Iterations add time, but no memory after the second.
    arguments = [
        f"weights={weights}",
        f"input={tmp_path / 'in'}",
        f"output={tmp_path / 'out'}",
        "task.iterations=2",
    ]
    done = cli.start("predict", *arguments, patch=REPORT_PEAK).wait(timeout=1700)  # some 45 tiles on one core
    output = done.output
    assert done.codes == [0], output
    assert int(output.split("peak=")[1].split()[0]) * 1024 < 4e9
    with netCDF4.Dataset(tmp_path / "out/0.nc") as winds:
        is_flat = winds["flags"][0] == FEATURELESS  # where enlarging has repeated the border
        np.testing.assert_array_equal(winds["V"][0].mask, np.isnan(humidity) | is_flat)
        assert is_flat.mean() < 1e-4
