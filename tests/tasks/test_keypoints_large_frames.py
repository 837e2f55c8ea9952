"""A large frame is decoded in bands, to the same answers, in memory that follows the tile."""

import json
import os
import subprocess

import numpy as np
import pytest
import torch
from PIL import Image, ImageCms
from torch.nn import functional

from taskzoo.core.data.samples import collate
from taskzoo.core.outputs import OutputFolder
from taskzoo.datamodules.keypoints import KeypointData, framing, geometry
from taskzoo.metrics.keypoints import curve_distance
from taskzoo.models.hrnet import HRNet
from taskzoo.tasks.keypoints import Keypoints, tracing
from taskzoo.tasks.keypoints.anatomy import Route
from tests.keypoints_data import SMALL, save_image
from tests.runs import ROOT, script

NAMES = ["red", "green", "curve-blue"]


class Colours(torch.nn.Module):
    """Takes each colour of the image for a heatmap."""

    def __init__(self, strides):
        super().__init__()
        self.strides = strides

    def forward(self, image):
        return [functional.avg_pool2d(image + 0.5, stride) for stride in self.strides]


def batch_of(*files):
    data = KeypointData(crop_size=64)
    data.prepare_predicting(files)
    return collate([data.load_input(item, 0) for item in data.items["predict"]])


def picture(file, rng):
    rows, columns = np.indices((rng.integers(200, 500), rng.integers(60, 300)))
    places = rng.uniform(0, 1, (2, 2)) * rows.shape
    places[0, 0] = rng.choice([0, len(rows) - 1, places[0, 0]])
    blobs = [np.exp(-((rows - y) ** 2 + (columns - x) ** 2) / 128) for y, x in places]
    ridge = np.exp(-((columns - 30 - 10 * np.sin(rows / 40)) ** 2) / 32)
    Image.fromarray(
        (230 * np.dstack([*blobs, ridge]) + rng.uniform(0, 20, (*rows.shape, 3))).astype(np.uint8)
    ).save(file)
    return file


@pytest.mark.parametrize("strides", [(4, 2), (4,), (2,)])
def test_bands_give_the_answers_of_the_whole_maps(tmp_path, monkeypatch, strides):
    rng = np.random.default_rng(0)
    for trial in range(6):
        file = picture(tmp_path / "a.png", rng)
        task = Keypoints(
            Colours(strides), keypoint_names=NAMES, tile=128, targets={"dot_sd": [4, 1.5, 20][trial % 3]}
        ).eval()
        monkeypatch.setattr(framing, "MOST_WHOLE_PIXELS", 10**9)
        whole = task.predict(batch_of(file))
        monkeypatch.setattr(framing, "MOST_WHOLE_PIXELS", 0)
        batch = batch_of(file)
        assert not torch.is_tensor(batch.image)
        torch.testing.assert_close(task.predict(batch).heatmaps, whole.heatmaps, atol=0, rtol=0)

        task.writer(OutputFolder(tmp_path))
        banded = task.predict(batch)
        assert banded.heatmaps == () and whole.confidence.min() > 0.5
        torch.testing.assert_close(banded.points[:, :2], whole.points[:, :2], atol=1e-3, rtol=0)
        torch.testing.assert_close(banded.confidence[:, :2], whole.confidence[:, :2])
        traced = task.finder.trace(batch, banded)
        np.testing.assert_allclose(
            *(each[0]["curve-blue"].points for each in (traced, whole.curves)), atol=1e-3
        )


def test_a_broken_network_still_shows_in_bands(tmp_path, monkeypatch):
    monkeypatch.setattr(framing, "MOST_WHOLE_PIXELS", 0)
    model = HRNet(3, **SMALL)
    torch.nn.init.constant_(model.conv1.weight, torch.nan)
    with torch.no_grad():
        found = (
            Keypoints(model, keypoint_names=NAMES, tile=128)
            .eval()
            .predict(batch_of(save_image(tmp_path / "a.png", 300, 64)))
        )
    assert found.points.isnan().all() and found.confidence.isnan().all()


@pytest.mark.parametrize("anchored", [True, False])
@pytest.mark.parametrize(("radius", "most_error"), [(12, 0.2), (230, 0.5)])
def test_a_curve_in_a_map_too_large_to_search(monkeypatch, anchored, radius, most_error):
    turns = np.linspace(0, np.pi, 400)
    arc = np.c_[300 + radius * np.cos(turns), 100 + radius * np.sin(turns)]
    rows, columns = np.indices((450, 600))
    beyond_the_ends = np.minimum(*(np.hypot(columns - x, rows - y) for x, y in arc[[0, -1]]))
    distances = np.where(rows < 100, beyond_the_ends, np.hypot(columns - 300, rows - 100) - radius)
    maps = {"arc": np.exp(-(distances**2) / 8).astype(np.float32)}
    peaks = {"arc": arc[9], "start": arc[0], "end": arc[-1]}
    tracer = tracing.CurveTracer(maps, peaks, dict.fromkeys(peaks, 1.0), np.eye(3), 2)
    monkeypatch.setattr(tracing, "MOST_CELLS", 160**2)
    searched = []
    search = tracing.MCP_Geometric
    monkeypatch.setattr(tracing, "MCP_Geometric", lambda cost: searched.append(cost.size) or search(cost))
    curve = tracer.trace("arc", Route(("start", "end") if anchored else ()), 0.05)
    assert curve_distance(curve.points, [arc]) < most_error and max(searched) <= 160**2


def test_shrinking_in_strips_changes_nothing(monkeypatch):
    pixels = np.random.default_rng(0).integers(0, 256, (333, 211, 3), np.uint8)
    matrix = geometry.place_box(np.array([0, 0, 211, 333]), (64, 64), 1)
    whole = geometry.window_of(pixels, matrix, (64, 64)).warped()
    monkeypatch.setattr(geometry, "STRIP_PIXELS", 3000)
    assert torch.equal(geometry.window_of(pixels, matrix, (64, 64)).warped(), whole)


def write_overlay(file, folder):
    task = Keypoints(Colours((2,)), keypoint_names=NAMES, min_confidence=1).eval()
    batch = batch_of(file)
    task.writer(OutputFolder(folder)).add(batch, task.predict(batch))
    return Image.open(folder / f"{file.stem}_overlay.png")


def test_an_overlay_looks_like_its_input(tmp_path):
    profile = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    pixels = np.zeros((100, 128, 4), np.uint8)
    pixels[30:70, 30:90] = 200, 200, 200, 255
    Image.fromarray(pixels).save(tmp_path / "a.png", icc_profile=profile, dpi=(100, 50))
    drawn = write_overlay(tmp_path / "a.png", tmp_path / "out")
    assert drawn.size == (512, 400) and drawn.info["icc_profile"] == profile
    assert drawn.info["dpi"] == pytest.approx((400, 200), abs=0.1)
    assert (
        np.array(Image.alpha_composite(Image.new("RGBA", drawn.size, (200,) * 3), drawn))[..., :3].min()
        >= 198
    )


def test_an_overlay_of_sixteen_bits(tmp_path):
    grey = np.random.default_rng(0).integers(0, 200, (70, 520), np.uint8)
    Image.fromarray(grey.astype(np.uint16) * 257).save(tmp_path / "a.png")
    assert np.array_equal(write_overlay(tmp_path / "a.png", tmp_path / "out"), np.dstack([grey] * 3))


@pytest.mark.slow
def test_memory_follows_the_tile(tmp_path):
    def peak_bytes(side):
        Image.effect_mandelbrot((side, side), (-2, -1, 1, 1), 5).convert("RGB").save(tmp_path / "a.jpg")
        weights = ROOT / "tests/fixtures/format2/keypoints.ckpt"
        options = [f"input={tmp_path / 'a.jpg'}", f"output={tmp_path / str(side)}", "task.min_confidence=0"]
        with subprocess.Popen(script("predict", f"weights={weights}", *options)) as process:
            _, status, usage = os.wait4(process.pid, 0)
        assert (
            status == 0
            and json.loads((tmp_path / str(side) / "labels.json").read_text())["a"]["width"] == side
        )
        return usage.ru_maxrss * 1024

    # The input alone would take 12 bytes a pixel in float32, and twice that while it is batched.
    assert peak_bytes(6000) - peak_bytes(1536) < 24 * 6000**2
