"""Deep images, stacks and Noise2Void, from the files to the scores and the outputs."""

import json
from pathlib import Path

import cv2
import numpy as np
import pytest
import tifffile
import torch
import yaml
from torch import nn

import taskzoo
from taskzoo.core.data.samples import collate
from taskzoo.datamodules.diffusion import DiffusionData
from taskzoo.datamodules.inversion import InversionData
from taskzoo.datamodules.sr import SuperResolutionData
from taskzoo.errors import UserError
from taskzoo.io.images import read_pixels
from taskzoo.models.restoration_unet import RestorationUNet
from taskzoo.tasks.sr import Noise2Void, SuperResolution
from taskzoo.tasks.sr.noise2void import noise_variance

QUICK = ("preset=demo", "model.widths=[2]", "data.patch_size=8", "trainer.max_steps=2", "logger=none")


def scene(seed, *planes):
    """Smooth levels that fill 0..255."""
    noise = np.random.default_rng(seed).random((*planes, 32, 32)).reshape(-1, 32, 32)
    smooth = np.array([cv2.GaussianBlur(each, (0, 0), 2) for each in noise]).reshape(*planes, 32, 32)
    return np.rint((smooth - smooth.min()) / np.ptp(smooth) * 255)


def save(file, counts, dtype=np.uint16):
    file.parent.mkdir(parents=True, exist_ok=True)
    metadata = {"axes": "ZYX"[-counts.ndim :], "unit": "um"}
    tifffile.imwrite(file, counts.astype(dtype), imagej=True, resolution=(4, 4), metadata=metadata)
    return file


def pairs(root, dtype=np.uint16, gain=4, truth_gain=None, planes=()):
    for seed in range(3):
        clean = 60 + scene(seed, *planes) / 2 // 1
        save(root / "clean" / f"{'abc'[seed]}.tif", clean * (truth_gain or gain), dtype)
        noisy = np.random.default_rng(seed).normal(clean, 10).round()
        save(root / "noisy" / f"{'abc'[seed]}.tif", noisy * gain, dtype)
    return root


def prepared(root, kind=SuperResolutionData, **arguments):
    data = kind(root=root, **({"scale": 1, "channels": 1} if kind is SuperResolutionData else {}) | arguments)
    data.prepare_training()
    return data


def validated(data):
    return collate([data.load(data.items["val"][0], 0, train=False)])


def copier():
    model = RestorationUNet(widths=[2])
    nn.init.zeros_(model.head.weight)
    return SuperResolution(model, scale=1, channels=1, tile=24, tile_overlap=4).eval()


def test_depths_give_one_sample_and_scores_in_their_own_counts(tmp_path):
    task, batches = copier(), {}
    for dtype, gain in ((np.uint16, 16), (np.float32, 7.3), (np.float32, 1e-4)):
        data = prepared(pairs(tmp_path / str(gain), dtype, gain))
        assert data.split_record()["normalise"] == "percentile"
        batch = batches[gain] = validated(data)
        scores = task.sample_scores(batch, batch.low)
        assert float(scores["rmse"]) == pytest.approx(10 * gain, rel=0.1)
        assert float(scores["psnr"]) == pytest.approx(
            20 * np.log10(127 * gain / float(scores["rmse"])), abs=0.01
        )
        assert torch.allclose(batch.low, batches[16].low, atol=1e-5) and batch.low.std() > 0.1


def test_a_brighter_truth_is_put_on_the_scale_of_its_input(tmp_path):
    same = validated(prepared(pairs(tmp_path / "same")))
    bright = validated(prepared(pairs(tmp_path / "bright", truth_gain=300)))
    assert (bright.high - same.high).abs().max() < 0.02
    assert float(bright.span) == pytest.approx(float(same.span) * 300 / 4, rel=0.03)


@pytest.mark.parametrize("kind", [SuperResolutionData, DiffusionData, InversionData])
def test_new_runs_see_dim_data_and_stored_ones_keep_their_range(kind, tmp_path):
    for seed, name in enumerate("abc"):
        save(tmp_path / f"{name}.tif", 100 + 3 * scene(seed))

    def contrast(record=None, rules=4):
        data = kind(root=tmp_path)
        data.listing_rules = rules
        data.prepare_training() if record is None else data.prepare_scoring(record)
        return float(data.load(data.items["val"][0], 0, train=False)[2].std())

    assert min(contrast(), contrast({"normalise": "percentile"}), contrast({})) > 0.1
    assert max(contrast(rules=3), contrast({"fingerprint": "of release 2"})) < 0.01


@pytest.mark.parametrize("dtype", [np.uint16, np.float32])
def test_outputs_come_back_in_counts_with_their_peaks(dtype, tmp_path):
    counts = 100 + 3 * scene(0, 3)
    counts[1, 5, 5] = 30_000
    task = copier()
    task.data_for_inputs = SuperResolutionData(scale=1, channels=1)
    stack, still = taskzoo.predict(task, save(tmp_path / "a.tif", counts, dtype), counts[1].astype(dtype))
    planes = torch.cat(list(stack.frames[0])).numpy()
    assert planes.dtype == dtype and np.allclose(planes, counts, atol=0.02)
    assert np.allclose(still.image[0, 0].numpy(), counts[1], atol=0.02)


def test_a_stack_is_one_source_and_the_only_one_gives_its_end(tmp_path):
    data = prepared(pairs(tmp_path / "three", planes=(5,)))
    assert len(data.items["train"]) == 10 and len({item.source for item in data.items["val"]}) == 1
    save(tmp_path / "one" / "a.tif", scene(0, 20))
    data = prepared(tmp_path / "one", noisy=True, neighbours=1)
    assert [item.plane for item in data.items["val"]] == [18, 19]
    assert [item.plane for item in data.items["train"]] == list(range(16))
    assert validated(data).high is None


def test_neighbours_follow_the_plane_and_the_truth_has_none(tmp_path):
    root = pairs(tmp_path, planes=(5,))
    plain, data = prepared(root, patch_size=8), prepared(root, neighbours=1, patch_size=8)
    sample = data.load(data.items["train"][2], 7, train=True)
    alone = [plain.load(plain.items["train"][plane], 7, train=True) for plane in (2, 1, 3)]
    assert torch.equal(sample.low, torch.cat([each.low for each in alone]))
    assert torch.equal(sample.high, alone[0].high)
    with pytest.raises(UserError, match="model=restoration_unet"):
        SuperResolution(nn.Conv2d(1, 1, 1), scale=1, channels=1, neighbours=1)


def test_a_model_with_neighbours_takes_colours_one_by_one():
    torch.manual_seed(0)
    task = SuperResolution(
        RestorationUNet(widths=[4], neighbours=1), scale=1, channels=1, neighbours=1
    ).eval()
    task.data_for_inputs = SuperResolutionData(scale=1, channels=1, neighbours=1)
    colour = np.moveaxis(scene(0, 3), 0, -1).astype(np.uint8)
    whole, *singly = taskzoo.predict(task, colour, [colour[..., each] for each in range(3)])
    assert torch.equal(whole.image, torch.cat([each.image for each in singly], 1))


def test_stacks_of_unequal_length_do_not_pair(tmp_path):
    save(pairs(tmp_path, planes=(5,)) / "noisy" / "b.tif", scene(0, 6))
    with pytest.raises(UserError, match=r"b\.tif has 6 plane\(s\), but .* has 5"):
        prepared(tmp_path)


@pytest.mark.parametrize("neighbours", [0, 1])
def test_no_pixel_reaches_its_own_blind_prediction(neighbours):
    """So a network cannot lower the loss, in training or in validation, by copying. Borders are included."""
    torch.manual_seed(0)
    task = Noise2Void(
        RestorationUNet(widths=[4, 4], variance=True, neighbours=neighbours), neighbours=neighbours
    )
    image = torch.rand(1, 1 + 2 * neighbours, 7, 10, requires_grad=True)
    guess = sum(task._predict_all_hidden(image))[0, 0]
    for row, column in ((0, 0), (0, 5), (3, 4), (6, 9)):
        (gradient,) = torch.autograd.grad(guess[row, column], image, retain_graph=True)
        assert gradient.any() and not gradient[0, :, row, column].any()


def test_the_noise_is_fitted_against_brightness_whatever_the_edges_add():
    torch.manual_seed(0)
    brightness = torch.rand(2, 1, 64, 64)
    noise = 0.002 + torch.tensor([0.0, 0.01]).view(2, 1, 1, 1) * brightness
    edges = (torch.rand_like(noise) < 0.5) * torch.rand_like(noise) * 0.05
    assert torch.allclose(noise_variance(brightness, noise + edges), noise, rtol=0.1)


@pytest.mark.slow
def test_noise2void_trains_on_noisy_stacks_scores_on_pairs_and_writes_a_stack(cli, tmp_path):
    root, run = pairs(tmp_path / "data", planes=(5,)), tmp_path / "run"
    keys = ("experiment=sr_noise2void", *QUICK, "task.neighbours=1", "data.normalise=auto")
    done = cli.run("train", *keys, f"data.root={root / 'noisy'}", f"run_dir={run}")
    assert "psnr" not in done.output and done.result["baseline"]["blind_rmse"] > 10 * 4
    assert read_pixels(next((run / "previews").glob("*.png"))).std() > 20
    assert yaml.safe_load((run / "config.yaml").read_text())["data"]["normalise"] == "percentile"
    cli.run("export", f"weights={run}/checkpoints/best.ckpt", f"output={tmp_path}/w.safetensors")
    weights = f"weights={tmp_path}/w.safetensors"
    cli.run("eval", weights, f"data.root={root}", f"run_dir={tmp_path / 'eval'}")
    result = json.loads((tmp_path / "eval" / "result.json").read_text())
    assert "Gaussian blur" in str(result) and "rmse" in str(result)
    cli.run("predict", weights, f"input={root / 'noisy'}", f"output={tmp_path / 'out'}")
    with tifffile.TiffFile(tmp_path / "out" / "a.tif") as tiff:
        assert (tiff.series[0].axes, tiff.pages.first.resolution) == ("ZYX", (4, 4))
        assert tiff.asarray().mean() == pytest.approx(
            tifffile.imread(root / "clean" / "a.tif").mean(), rel=0.3
        )
    assert "experiment=sr_noise2void" in cli.fails("train", "task=sr", "preset=tiny", "data.noisy=true")


@pytest.mark.slow
def test_a_stack_of_2_gb_predicts_in_flat_memory(cli, tmp_path):
    cli.run("train", "experiment=sr_microscopy", *QUICK, "model.widths=[1]", f"run_dir={tmp_path / 'run'}")
    plane = (100 + 3 * scene(0)).astype(np.uint16).repeat(32, 0).repeat(32, 1)
    patch = (
        "import taskzoo.commands.predict as command\n"
        "from taskzoo.models.restoration_unet import RestorationUNet\n"
        "from tests.tasks.test_sr_microscopy import measured\n"
        "RestorationUNet.forward = lambda self, image: image\n"
        "hooks = command.WriteOutputs\n"
        f"hooks.on_predict_end = measured(hooks.on_predict_end, {str(tmp_path / 'peak')!r})\n"
    )
    peaks = {}
    try:
        for count in (32, 1024):
            planes = (plane + np.uint16(number) for number in range(count))
            shape = {"shape": (count, *plane.shape), "dtype": np.uint16}
            tifffile.imwrite(tmp_path / "a.tif", planes, ome=True, metadata={"axes": "TYX"}, **shape)
            keys = (f"weights={tmp_path}/run/checkpoints/best.ckpt", "task.tile=null", "overwrite=true")
            cli.run("predict", *keys, f"input={tmp_path}/a.tif", f"output={tmp_path / 'out'}", patch=patch)
            assert np.array_equal(
                tifffile.imread(tmp_path / "out" / "a.tif", key=count - 1), plane + count - 1
            )
            peaks[count] = int((tmp_path / "peak").read_text())
    finally:
        for file in tmp_path.rglob("a.tif"):
            file.unlink()
    print(f"Peak memory in MB, by planes: {peaks}")
    assert peaks[1024] < peaks[32] + 100


def measured(hook, file):
    def run(*arguments):
        hook(*arguments)
        peak = next(line for line in Path("/proc/self/status").read_text().splitlines() if "VmHWM" in line)
        Path(file).write_text(str(int(peak.split()[1]) // 1024))

    return run
