"""Super-resolution under default settings: its baselines, grey images, and keys without effect."""

import numpy as np
import pytest
import torch
from pytorch_lightning import Trainer
from skimage import data as samples
from skimage.color import rgb2ycbcr
from skimage.metrics import peak_signal_noise_ratio, structural_similarity

from taskzoo.core.bicubic import reduce_pixels
from taskzoo.datamodules.sr import SuperResolutionData
from taskzoo.io.images import write_pixels
from taskzoo.tasks.sr import SuperResolution

COLOUR = samples.astronaut()[60:156, 180:276]
GREY = samples.camera()[100:196, 200:296, None]


def listed(root, files, rules=3, **arguments):
    for name, pixels in files.items():
        (root / name).parent.mkdir(exist_ok=True)
        write_pixels(root / name, pixels)
    data = SuperResolutionData(root=root, split="all", **arguments)
    data.listing_rules = rules
    data.prepare_scoring()
    return data


def scored(data):
    task = SuperResolution(
        torch.nn.Upsample(scale_factor=data.scale), scale=data.scale, channels=data.channels
    )
    Trainer(accelerator="cpu", logger=False, enable_progress_bar=False).validate(task, data, verbose=False)
    return task.scores


def nearest(pixels):
    return reduce_pixels(pixels, 2).repeat(2, 0).repeat(2, 1)


def peers_scores(truth, output):
    truth, output = truth[2:-2, 2:-2, 0], output[2:-2, 2:-2, 0]
    options = {"data_range": 255, "gaussian_weights": True, "use_sample_covariance": False}
    psnr = peak_signal_noise_ratio(truth, output, data_range=255)
    return pytest.approx((psnr, structural_similarity(truth, output, **options)), abs=1e-4)


@pytest.mark.parametrize("channels", [1, 3])
def test_grey_data_is_scored_on_its_own_levels(channels, tmp_path):
    metrics = scored(listed(tmp_path, {"a.png": GREY}, channels=channels)).metrics
    assert (metrics["psnr"], metrics["ssim"]) == peers_scores(GREY, nearest(GREY))


def test_a_grey_file_among_colour_ones_goes_through_y_as_in_set14(tmp_path):
    rows = scored(listed(tmp_path, {"a.png": GREY, "b.png": COLOUR})).rows
    for row, truth in zip(rows, (GREY.repeat(3, 2), COLOUR), strict=True):
        assert (row["psnr"], row["ssim"]) == peers_scores(rgb2ycbcr(truth), rgb2ycbcr(nearest(truth)))


@pytest.mark.parametrize(("rules", "is_grey"), [(3, True), (2, False)], ids=["new run", "stored run"])
def test_a_colour_model_gets_grey_noise_on_grey_data(rules, is_grey, tmp_path):
    data = listed(tmp_path, {"a.png": GREY}, rules, scale=1, degradation="noise", noise_sigma=25)
    low = data.load(data.items["val"][0], 0, train=True).low
    assert len(low) == 3 and torch.equal(low[0], low[1]) == is_grey
    # Three draws of noise would average out in Y. Clipping takes a little of one away.
    excess = scored(data).baselines["bicubic"]["psnr"] - 20 * np.log10(255 / 25)
    assert 0 < excess < 1 if is_grey else excess > 4


@pytest.mark.parametrize(
    ("arguments", "strongest", "gain"),
    [
        ({"scale": 2}, "back-projection", 0.7),
        ({"scale": 2, "degradation": "noise"}, "bilateral filter", 0.1),
        ({"scale": 1, "degradation": "noise", "noise_sigma": 25}, "bilateral filter", 4),
        ({"scale": 1, "degradation": "noise", "noise_sigma": 5}, "bilateral filter", 1),
        ({"scale": 1, "degradation": "jpeg", "jpeg_quality": 10}, "bilateral filter", 0.4),
    ],
    ids=str,
)
def test_the_baseline_suits_the_damage(arguments, strongest, gain, tmp_path):
    scores = scored(listed(tmp_path, {"a.png": COLOUR}, **arguments))
    assert scores.baseline == scores.baselines[strongest]
    assert scores.baseline["psnr"] > scores.baselines["bicubic"]["psnr"] + gain


@pytest.mark.parametrize(("scale", "folders"), [(1, ("gt", "noisy")), (2, ("HR", "LR"))])
def test_real_damage_is_not_replaced_by_ours(scale, folders, tmp_path):
    damaged = np.roll(COLOUR, 3, 0)[::scale, ::scale]
    files = {f"{folders[0]}/a.png": COLOUR, f"{folders[1]}/a.png": damaged}
    data = listed(tmp_path, files, scale=scale, degradation="noise")
    low = data.load(data.items["val"][0], 0, train=False).low
    np.testing.assert_allclose(low.permute(1, 2, 0) * 255, damaged, atol=1e-3)
    assert "inputs of its own" in data.idle_arguments()["degradation"]


def test_the_datas_idle_arguments(tmp_path):
    def idle(pixels=COLOUR, **arguments):
        keys = listed(tmp_path, {"a.png": pixels}, **arguments).idle_arguments()
        return {key for key in keys if not key.startswith("damage.")}  # test_sr_damage_keys.py has those

    assert idle() == idle(degradation="real") == {"noise_sigma", "jpeg_quality"}
    assert idle(degradation="jpeg") == {"noise_sigma"} and idle(degradation="noise") == {"jpeg_quality"}
    assert idle(GREY) == idle(channels=1) == idle() | {"shuffle_colours"}
    data = SuperResolutionData(degradation="noise")
    data.prepare_predicting([tmp_path])
    assert {"degradation", "noise_sigma", "sharpen"} < set(data.idle_arguments())


def test_the_tasks_idle_arguments():
    def idle(**arguments):
        return set(SuperResolution(torch.nn.Upsample(scale_factor=2), **arguments).idle_arguments())

    assert idle(losses={"vgg": 1, "vgg19": 1, "gan": 1}, metrics=["lpips", "dists"]) == set()
    assert idle(losses={"vgg": 1, "gan": 1}, metrics=["lpips"]) == {"vgg19_file", "vgg16_file"}
    assert idle(tile=None) - idle() == {"tile_overlap"}
    assert {"discriminator_file", "discriminator_lr", "vgg_file", "alexnet_file"} < idle()
