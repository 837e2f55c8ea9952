"""What `predict` writes for PIV."""

import cv2
import netCDF4
import numpy as np
import pytest
import torch
from PIL import Image

from taskzoo.core.data.samples import collate
from taskzoo.core.outputs import OutputFolder, PredictOptions
from taskzoo.datamodules.flow import FlowData
from taskzoo.datamodules.flow.setups import read_mask
from taskzoo.errors import UserError
from taskzoo.tasks.flow import OpticalFlow
from tests.flow_files import write_series
from tests.videos import moving_frames, save_video

HEIGHT, WIDTH = 20, 32
SCALE = {"pixel_spacing": 0.5, "frame_interval": 0.01}


class Brightness(torch.nn.Module):
    """Flows right by the first frame's count, and down by the second's."""

    channels = 1

    def forward(self, first, second):
        return 255 * torch.cat([first, second], 1)


def save(path, pixels):
    path.parent.mkdir(parents=True, exist_ok=True)
    assert cv2.imwrite(str(path), np.asarray(pixels, np.uint8))
    return path


def save_run(folder, flows, name="{}_{}.png"):
    for number, flow in enumerate(flows):
        for letter, count in zip("ab", flow, strict=True):
            save(folder / name.format(number, letter), np.full((HEIGHT, WIDTH), count))


def prepared(folder, data, options=None, model=None, **arguments):
    task = OpticalFlow(
        model or Brightness(), **{"min_correlation": None} | arguments
    )  # flat frames match nothing
    task.data_for_inputs = FlowData(channels=1, **data)
    task.data_for_inputs.predict_options = PredictOptions(**{"overlay": False} | (options or {}))
    task.data_for_inputs.prepare_predicting([folder / "in"])
    return task


def predict(folder, *keys, **arguments):
    task = prepared(folder, *keys, **arguments)
    data = task.data_for_inputs
    writer = task.writer(OutputFolder(folder / "out", options=data.predict_options))
    batches = (collate([data.load_input(item, 0)]) for item in data.items["predict"])
    writer.finish([record for batch in batches for record in writer.add(batch, task.infer(batch)) or []])
    return sorted(file.relative_to(folder / "out").as_posix() for file in (folder / "out").rglob("*.*"))


def read(path):
    """Return the columns of a table, or the same from NetCDF, by the readers that others use."""
    if path.suffix == ".txt":
        table = np.genfromtxt(path, names=True)
        return {name: table[name].reshape(len(set(table["y"])), -1) for name in table.dtype.names}
    with netCDF4.Dataset(path) as dataset:
        maps = {
            name: np.ma.filled(variable[:].astype(float), np.nan)
            for name, variable in dataset.variables.items()
        }
    return maps | dict(zip("xy", np.meshgrid(maps["x"], maps["y"]), strict=True))


def test_a_scale_asks_for_vectors_in_metres_with_y_up(tmp_path):
    save_run(tmp_path / "in", [(2, 1), (4, 5)])
    mask = np.zeros((HEIGHT, WIDTH))
    mask[:3, 26:] = [[1], [2], [3]]
    files = predict(tmp_path, SCALE | {"mask": save(tmp_path / "in/0_mask.png", mask)})
    assert files == [f"{stem}.{kind}" for stem in ("0_a", "1_a") for kind in ("flo", "nc", "txt")] + [
        "mean.nc",
        "mean.txt",
    ]
    hidden = np.array([[0, 0, 0, 1], [0, 0, 0, 0]], bool)
    for kind, blank in (("nc", np.nan), ("txt", 0)):
        for stem, (u, v) in {"0_a": (0.1, -0.05), "mean": (0.15, -0.15)}.items():
            found = read(tmp_path / f"out/{stem}.{kind}")
            np.testing.assert_allclose(found["x"][0], [0.002, 0.006, 0.010, 0.014])
            np.testing.assert_allclose(found["y"][:, 0], [0.008, 0.004])
            np.testing.assert_allclose(
                [found["u"], found["v"]], np.where(hidden, blank, [[[u]], [[v]]]), 1e-6
            )
            assert (found["mask"] == hidden).all() and not found["flags"].any()
    assert "u and v in m/s; y points up" in (tmp_path / "out/0_a.txt").read_text()
    with netCDF4.Dataset(tmp_path / "out/mean.nc") as mean:
        assert (mean.y_direction, mean["y"].units, mean["v"].units, mean["vorticity"].units) == (
            "up",
            "m",
            "m s-1",
            "s-1",
        )
        assert mean["u_std"][1, 1] == pytest.approx(np.std([0.1, 0.2], ddof=1))
        assert (mean["valid_pairs"][:] == 2 * ~hidden).all()
    assert ((cv2.readOpticalFlow(str(tmp_path / "out/0_a.flo"))[..., 0] > 1e9) == (mask > 0)).all()


def test_without_a_scale_each_runs_mean_is_in_pixels(tmp_path):
    save_run(tmp_path / "in", [(2, 0), (4, 0)], "run1_{}_{}.png")
    save_run(tmp_path / "in", [(6, 0), (8, 0)], "run2_{}_{}.png")
    save_run(tmp_path / "in/single", [(1, 0)])
    files = predict(tmp_path, {}, output_formats=["openpiv"])
    means = {name: read(tmp_path / "out" / name)["u"].mean() for name in files if "mean" in name}
    assert len(files) == 7 and means == {"run1_0_a_mean.txt": 3, "run2_0_a_mean.txt": 7}
    assert "x and y in pixel, u and v in pixel/frame" in (tmp_path / "out/run1_0_a.txt").read_text()


def test_a_videos_frame_step_lengthens_the_interval(tmp_path):
    (tmp_path / "in").mkdir()
    save_video(tmp_path / "in/clip.mp4", moving_frames(4))
    predict(tmp_path, SCALE, {"frame_step": 3}, vector_step=1)
    flow = cv2.readOpticalFlow(str(tmp_path / "out/clip/000000.flo"))
    np.testing.assert_allclose(read(tmp_path / "out/clip/000000.nc")["u"], flow[..., 0] * 0.0005 / 0.03, 1e-6)


@pytest.mark.parametrize(
    "form", ["1.png", "1.tif", "P.png", "RGB.jpg", "RGBA.png", "I;16.tif", "F.tif", "L.bmp"]
)
def test_a_mask_reads_alike_however_it_is_saved(tmp_path, form):
    wanted = np.zeros((HEIGHT, WIDTH), bool)
    wanted[3:12, 5:18] = True
    image = Image.fromarray(wanted).convert("L").convert(form[:-4])
    if image.mode == "RGBA":
        image.putpixel((0, 0), (255, 255, 255, 0))
    if image.mode == "F":
        image = Image.fromarray(wanted.astype(np.float32))
    image.save(tmp_path / form)
    np.testing.assert_array_equal(read_mask(tmp_path / form), wanted)


def test_each_pair_may_have_its_own_mask(tmp_path):
    save_run(tmp_path / "in", [(2, 0), (4, 0)])
    layer = np.zeros((HEIGHT, WIDTH, 4))
    layer[:, :8, 3] = 255  # black paint
    save(tmp_path / "in/masks/0_a.png", layer)
    with pytest.raises(UserError, match=r"has no image 1_a\.\*"):
        prepared(tmp_path, {"mask": tmp_path / "in/masks"})
    save(tmp_path / "in/masks/1_a.tif", layer[..., 0])
    predict(tmp_path, {"mask": tmp_path / "in/masks"})
    np.testing.assert_allclose(read(tmp_path / "out/mean.nc")["u"][0], [4, 3, 3, 3])


@pytest.mark.parametrize(
    ("mask", "cause"),
    [(np.zeros((WIDTH, HEIGHT)), "is 20 x 32, but"), (np.ones((HEIGHT, WIDTH)), "the whole frame")],
)
def test_a_mask_that_cannot_be_meant_is_refused(tmp_path, mask, cause):
    save_run(tmp_path / "in", [(2, 0)])
    with pytest.raises(UserError, match=cause):
        prepared(tmp_path, {"mask": save(tmp_path / "mask.png", mask)})


def test_keys_that_would_do_nothing_are_refused(tmp_path):
    save_run(tmp_path / "in", [(2, 0)])
    write_series(tmp_path / "winds/in")
    keys = {"output_formats", "vector_step", "outlier_threshold", "min_correlation"}
    assert keys & prepared(tmp_path, {}).idle_arguments().keys() == keys - {"output_formats"}
    assert not keys & prepared(tmp_path, SCALE).idle_arguments().keys()
    winds = prepared(tmp_path / "winds", SCALE, output_formats=["openpiv"])
    assert (
        keys <= winds.idle_arguments().keys()
        and SCALE.keys() <= winds.data_for_inputs.idle_arguments().keys()
    )
    with pytest.raises(UserError, match="no effect on a .flo file"):
        predict(tmp_path, SCALE, output_formats=["flo"])


def photograph(places, size):
    """Return particles at N x 2 places, in pixels from the lower left corner, as a camera would store them."""
    across = np.exp(-((np.arange(size[1]) + 0.5 - places[:, :1]) ** 2) / 1.2)
    down = np.exp(-((size[0] - np.arange(size[0]) - 0.5 - places[:, 1:]) ** 2) / 1.2)
    return (180 * down.T @ across).clip(0, 255).round()


def save_rotation(folder, angle, pairs, size=(192, 256)):
    """The particles turn anticlockwise by `angle` about the frame's centre."""
    centre = np.array(size[::-1]) / 2
    turn = np.array([[np.cos(angle), np.sin(angle)], [-np.sin(angle), np.cos(angle)]])
    for number in range(pairs):
        places = np.random.default_rng(number).uniform(-10, 2 * centre + 10, (3000, 2))
        save(folder / f"{number:03}_A.tif", photograph(places, size))
        save(folder / f"{number:03}_B.tif", photograph((places - centre) @ turn + centre, size))


class Shift(torch.nn.Module):
    channels = 1

    def forward(self, first, second):
        return torch.cat([torch.full_like(first, 3), torch.zeros_like(first)], 1)


def test_vectors_that_agree_with_each_other_but_not_with_the_frames_are_flagged(tmp_path, caplog):
    size = (96, 128)
    places = np.random.default_rng(0).uniform(-50, 140, (2000, 2))
    for name, moved in {"right": 3, "beyond": 40}.items():
        for letter, shift in zip("ab", (0, moved), strict=True):
            frame = photograph(places + [shift, 0], size)
            frame[:, 64 + shift :] *= name != "right"  # no particles
            save(tmp_path / f"in/{name}_1_{letter}.png", frame)
    predict(tmp_path, SCALE, model=Shift(), min_correlation=OpticalFlow(Shift()).vectors.min_correlation)
    right, beyond = (read(tmp_path / f"out/{name}_1_a.txt")["flags"] for name in ("right", "beyond"))
    assert not right[:, :8].any() and right[:, 12:].all() and beyond.mean() > 0.95
    assert "Most vectors are flagged in 1 pair(s): beyond_1_a" in caplog.text


PREDICT = ("predict", "task=flow", "model=cross_correlation", "input=in", "trainer.accelerator=cpu")
PREDICT += ("data.pixel_spacing=0.05", "data.frame_interval=0.002")
STOP_IN_THIRD = """
import os, signal
from taskzoo.tasks.flow import OpticalFlow
original = OpticalFlow.infer
def infer(task, batch):
    if batch.name == ["002_A"]:
        os.kill(os.getpid(), signal.SIGTERM)
    return original(task, batch)
OpticalFlow.infer = infer
"""


@pytest.mark.slow
@pytest.mark.parametrize("rate", [10, -10])
def test_a_rigid_rotation_has_its_velocity_and_vorticity_in_both_formats(cli, tmp_path, rate):
    save_rotation(tmp_path / "in", rate * 0.002, 1)
    cli.run(*PREDICT, "output=out", cwd=tmp_path)
    for kind in ("nc", "txt"):
        found = read(tmp_path / f"out/000_A.{kind}")
        x, y, u, v = (found[name] for name in "xyuv")
        true = rate * np.stack([0.0048 - y, x - 0.0064])
        error = np.hypot(*([u, v] - true)).mean() / np.hypot(*true).mean()
        spin = found.get("vorticity", np.gradient(v, x[0], axis=1) - np.gradient(u, y[:, 0], axis=0))
        print(f"{kind}: velocity off by {error:.1%}; vorticity {np.nanmedian(spin):.2f} for {2 * rate} 1/s")
        assert error < 0.05 and np.nanmedian(spin) == pytest.approx(2 * rate, rel=0.03)
    assert cv2.imread(str(tmp_path / "out/000_A_vectors.png")).std() > 10


@pytest.mark.slow
def test_the_mean_is_the_same_in_batches_and_after_a_stop_on_two_ranks(cli, tmp_path):
    save_rotation(tmp_path / "in", 0.02, 5, (96, 128))
    keys = (*PREDICT, "overlay=false", f"data.mask={save(tmp_path / 'mask.png', np.eye(96, 128))}")
    cli.run(*keys, "output=whole", "data.val_batch_size=3", cwd=tmp_path)
    assert cli.start(*keys, "output=out", cwd=tmp_path, patch=STOP_IN_THIRD).wait().codes == [143]
    assert (
        "from an earlier predict" in cli.run(*keys, "output=out", "resume=auto", cwd=tmp_path, ranks=2).output
    )
    whole, resumed = (read(tmp_path / folder / "mean.nc") for folder in ("whole", "out"))
    assert whole["valid_pairs"].max() == 5
    for name, values in whole.items():
        np.testing.assert_allclose(resumed[name], values, rtol=1e-4, atol=1e-6 * np.nanmax(np.abs(values)))
    save(tmp_path / "mask.png", np.zeros((96, 128)))
    cli.run(*keys, "output=out", "resume=auto", cwd=tmp_path)
    assert whole["mask"].any() and not read(tmp_path / "out/mean.nc")["mask"].any()
