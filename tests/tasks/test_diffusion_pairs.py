"""Diffusion with an image as its condition."""

import math

import numpy as np
import pytest
import scipy.stats
import tifffile
import torch
from PIL import Image
from torch import nn

import taskzoo
from taskzoo.core.data.samples import collate
from taskzoo.datamodules.diffusion import DiffusionData
from taskzoo.engine.build import build_data
from taskzoo.errors import UserError
from taskzoo.io.downloads import fetch_hub
from taskzoo.metrics.images import crps
from taskzoo.models.adapters.diffusers_dit import DiT
from taskzoo.models.adapters.diffusers_unet import DiffusersUNet
from taskzoo.models.unet import UNet
from taskzoo.tasks.diffusion import Diffusion
from taskzoo.tasks.diffusion.pipeline import Pipeline
from taskzoo.tasks.diffusion.sampling import USUAL_STEPS
from tests.configs import decided, settings_of

HUB_MODEL = "google/ddpm-cifar10-32"
TINY = ("task=diffusion", "preset=tiny", "task.condition=image", "trainer.accelerator=cpu", "logger=none")


class OwnModel(nn.Module):
    def __init__(self, channels=1, condition_channels=0, side=3):
        super().__init__()
        self.look = nn.Conv2d(channels + condition_channels, channels, side, padding=side // 2)

    def forward(self, noisy, time, condition=None):
        return self.look(noisy if condition is None else torch.cat([noisy, condition], 1))


def build(model=None, **args):
    torch.manual_seed(0)
    args = {"image_size": 8, "channels": 1, "condition": "image", "condition_channels": 1} | args
    return Diffusion(model or OwnModel(1, 1), sampling_steps=3, **args).eval().requires_grad_(False)


def draw(task, images, tiles_at_once=64):
    return task.condition.draw(task.pipeline, images, range(len(images)), tiles_at_once)


def random_images(*shape):
    return torch.rand(shape, generator=torch.Generator().manual_seed(0)) * 2 - 1


def write_pairs(folder, make_condition, shape=(20, 24, 3), dtype=np.uint8, suffix="png"):
    """Return the keys of the data."""
    random = np.random.default_rng(0)
    for name in ("ant", "bee", "cat", "dog"):
        target = random.integers(0, np.iinfo(dtype).max, shape, dtype, endpoint=True)
        for side, pixels in (("stained", target), ("plain", make_condition(target))):
            (folder / side).mkdir(exist_ok=True)
            Image.fromarray(pixels).save(folder / side / f"{name}.{suffix}")
    return {"root": folder / "stained", "condition_root": folder / "plain"}


def listed(**args):
    data = DiffusionData(**{"image_size": 8, "condition": "image"} | args)
    data.prepare_training()
    return data


# Scores.


def test_crps_has_the_closed_form_of_a_normal_distribution_at_any_count():
    mean, deviation, truth = 0.3, 0.5, 0.7
    z = (truth - mean) / deviation
    normal = scipy.stats.norm
    exact = deviation * (z * (2 * normal.cdf(z) - 1) + 2 * normal.pdf(z) - 1 / math.sqrt(math.pi))
    for count in (2, 7):
        noise = torch.randn(1, count, 1, 300, 300, generator=torch.Generator().manual_seed(count))
        assert crps(mean + deviation * noise, torch.full((1, 1, 300, 300), truth)) == pytest.approx(
            exact, rel=0.01
        )


def test_the_input_is_scored_as_a_baseline(tmp_path):
    data = listed(**write_pairs(tmp_path, lambda target: target // 2, (8, 8)))
    batch = collate([data.dataset("val")[0]])
    task = build()
    task.baseline_state = task.fit_baseline(data.plain_training_batches(10))
    target = np.asarray(Image.open(tmp_path / "stained" / batch.name[0]))
    error = (target - target // 2) / 255
    scores = task.baselines(batch)["input"].scores
    assert scores["crps"] == pytest.approx(error.mean()) == scores["mae"].item()
    assert scores["psnr"] == pytest.approx(-10 * np.log10(np.square(error).mean()))


# Drawing.


@pytest.mark.parametrize("process", ["ddpm", "edm", "flow"])
def test_every_sampler_reaches_the_image_that_the_condition_tells(process, monkeypatch):
    monkeypatch.setattr(Pipeline, "denoise", lambda _self, _noisy, _position, given: -given["condition"])
    images = random_images(2, 1, 11, 19)
    for sampler in USUAL_STEPS:
        task = build(process=process, sampler=sampler, samples_per_input=2)
        torch.testing.assert_close(draw(task, images).mean, (1 - images) / 2)


@pytest.mark.parametrize("size", [(1, 1), (3, 21), (17, 30)])
def test_tiles_leave_no_seams_and_batches_no_trace(size):
    """A network that sees one pixel at a time must give the same in tiles as on the whole image."""
    images = random_images(2, 1, *size)
    torch.manual_seed(0)
    model = OwnModel(1, 1, side=1)
    args = {"scale": 2, "sampler": "ddpm", "process": "flow", "guidance": 2.0, "clip": False}
    tiled = draw(build(model, image_size=(8, 12), **args), images)
    assert tiled.samples.shape == (2, 4, 1, 2 * size[0], 2 * size[1]) and tiled.spread.min() > 0
    torch.testing.assert_close(
        draw(build(model, image_size=(8, 12), **args), images[:1], 1).samples, tiled.samples[:1]
    )
    if size == (17, 30):
        torch.testing.assert_close(
            draw(build(model, image_size=(34, 60), **args), images).samples, tiled.samples
        )


def test_a_dropped_condition_is_no_image_that_data_has(tmp_path):
    data = listed(**write_pairs(tmp_path, np.invert, (8, 8)))
    batch = collate([data.dataset("train")[0]] * 2)._replace(label_draw=torch.tensor([0.05, 0.5]))
    dropped, kept = build().condition.in_training(batch)["condition"]
    assert (dropped == -2).all() and torch.equal(kept, batch.condition[1])


@pytest.mark.parametrize(
    ("args", "message"),
    [
        ({"autoencoder": "vae"}, "task.condition=image works on pixels"),
        ({"model": UNet(1, [4], 1, [], 1, groups=2)}, "the network takes 0"),
        ({"model": nn.Bilinear(1, 1, 1)}, r"cannot be called as forward\(noisy, time, condition=...\)"),
    ],
)
def test_what_cannot_take_an_image_is_refused(args, message):
    with pytest.raises(UserError, match=message):
        build(**args)


# Fine-tuning.


@pytest.mark.parametrize(
    "make",
    [
        lambda count: OwnModel(1, count),
        lambda count: UNet(1, [4], 1, [], 1, groups=2, condition_channels=count),
        lambda count: DiffusersUNet(1, 0, [4], 1, [], groups=2, condition_channels=count),
        lambda count: DiT(1, 0, 8, 1, 1, condition_channels=count),
    ],
    ids=["own", "unet", "diffusers_unet", "dit"],
)
def test_an_added_condition_starts_without_effect(make):
    plain = make(0).eval()
    for parameter in plain.parameters():
        nn.init.normal_(parameter, std=0.3)
    task = build(make(3), condition_channels=3)
    task.model.load_state_dict(task.adapt_weights(plain.state_dict(), {}))
    noisy, condition = random_images(2, 4, 8, 8).split([1, 3], 1)
    time = torch.tensor([10.0, 700.0])
    torch.testing.assert_close(task(noisy, time, condition), plain(noisy, time))


# Data.


@pytest.mark.parametrize("train", [True, False])
def test_both_sides_are_cut_and_mirrored_alike(train, tmp_path):
    keys = write_pairs(tmp_path, lambda target: target[::2, ::2, 1])
    data = listed(**keys, scale=2, image_size=[8, 28], flip=True)  # wider than the images
    assert (
        data.describe().items() >= {"channels": 3, "condition_channels": 1, "target_depth": "uint8"}.items()
    )
    samples = [data.load(data.items["train"][0], seed, train) for seed in range(8)]
    for each in samples:
        assert each.image.shape == (3, 8, 28)
        blocks = each.image[1, ::2].unflatten(1, (-1, 2))
        assert (blocks == each.condition[0, ..., None]).any(2).all()
    assert (len({each.image.numpy().tobytes() for each in samples}) > 1) == train


def test_conditions_are_made_from_a_folder_alone(tmp_path):
    root = write_pairs(tmp_path, np.invert, (8, 8, 3))["root"]
    grey = listed(root=root, condition_channels=1).dataset("val")[0]
    expected = np.asarray(Image.open(root / grey.name).convert("L")) / 127.5 - 1
    np.testing.assert_allclose(grey.condition[0], expected, atol=1.01 / 127.5)
    noisy = listed(root=root, degradation="noise", noise_sigma=25.5).dataset("val")[0]
    assert (noisy.condition - noisy.image).std() == pytest.approx(0.2, rel=0.2)
    assert listed(root=root, scale=4, degradation="real").dataset("train")[0].condition.shape == (3, 2, 2)


def test_the_ranges_of_damage_are_keys():
    settings = settings_of(*TINY, "data.degradation=real", "data.damage.jpeg_range=[40,50]")
    assert list(build_data(settings).pairs.degradation.ranges.first.jpeg_range) == [40, 50]


def test_mistaken_pairs_are_named(tmp_path):
    keys = write_pairs(tmp_path, lambda target: target[::2, ::2])
    with pytest.raises(UserError, match=r"ant\.png both the condition and the target"):
        listed(root=keys["root"])
    with pytest.raises(UserError, match="cannot be made from its targets"):
        listed(root=keys["root"], condition_channels=1, target_depth="uint8")
    with pytest.raises(UserError, match=r"is 12 x 10, but .* at task\.scale=1 needs 24 x 20"):
        listed(**keys)
    with pytest.raises(UserError, match=r"has no condition, .* data\.val_condition_root"):
        listed(**keys, scale=2, val_root=keys["condition_root"])
    (keys["condition_root"] / "bee.png").unlink()
    with pytest.raises(UserError, match="has no condition image named bee"):
        listed(**keys, scale=2)


# Commands.


@pytest.mark.slow
def test_fields_come_out_in_their_inputs_units(cli, tmp_path):
    random = np.random.default_rng(0)
    for name in ("may", "june", "july", "august"):
        kelvin = random.normal(290, 5, (20, 24)).astype(np.float32)
        for side, field in (("fine", kelvin), ("coarse", kelvin.reshape(10, 2, 12, 2).mean((1, 3)))):
            (tmp_path / side).mkdir(exist_ok=True)
            tifffile.imwrite(tmp_path / side / f"{name}.tif", field)
    data = (f"data.root={tmp_path / 'fine'}", f"data.condition_root={tmp_path / 'coarse'}")
    run = cli.run("train", *TINY, *data, "task.scale=2", "task.process=edm", f"run_dir={tmp_path / 'run'}")
    assert run.result["best"]["metrics"]["crps"] > 0
    weights = run.run_dir / "checkpoints/last.ckpt"
    assert not taskzoo.load_task(weights).sampler.clip
    out = tmp_path / "out"
    cli.run("predict", f"weights={weights}", f"input={tmp_path / 'coarse'}", f"output={out}")
    samples = np.stack([tifffile.imread(out / f"may_{copy:05d}.tif") for copy in range(4)])
    assert samples.shape == (4, 20, 24) and 280 < samples.mean() < 300
    np.testing.assert_allclose(tifffile.imread(out / "may_mean.tif"), samples.mean(0), atol=1e-3)
    np.testing.assert_allclose(tifffile.imread(out / "may_spread.tif"), samples.std(0, ddof=1), atol=1e-3)


@pytest.mark.slow
@pytest.mark.parametrize("model", ["unet", "diffusers_unet", "dit"])
def test_an_export_for_diffusers_says_what_it_is_and_reads_back(model, cli, tmp_path):
    keys = write_pairs(tmp_path, lambda target: target[::2, ::2, 0])
    data = [f"data.{name}={folder}" for name, folder in keys.items()]
    run = cli.run("train", *TINY, *data, "task.scale=2", f"model={model}", f"run_dir={tmp_path / 'run'}")
    weights, parts = run.run_dir / "checkpoints/last.ckpt", tmp_path / "parts"
    said = cli.run("export", f"weights={weights}", f"output={parts}", "format=diffusers").output
    assert "none takes an image beside the noise" in said
    ours, theirs = (
        taskzoo.predict(taskzoo.load_task(each, overrides=["task.sampling_steps=3"]), keys["condition_root"])[
            0
        ]
        for each in (weights, parts)
    )
    assert ours.samples.shape == (1, 4, 3, 20, 24)
    torch.testing.assert_close(theirs.samples, ours.samples, atol=2e-3, rtol=0)


@pytest.mark.slow
def test_published_weights_have_their_own_output_at_step_0(tmp_path):
    from diffusers import UNet2DModel

    try:
        folder = fetch_hub(HUB_MODEL, ["*.json", "*.safetensors"])
    except UserError as error:
        pytest.skip(str(error))
    keys = write_pairs(tmp_path, lambda target: target[..., 0], (32, 32, 3))
    data = [f"data.{name}={root}" for name, root in keys.items()]
    recipe = ("experiment=diffusion_finetune", f"weights=hf:{HUB_MODEL}", "task.condition=image")
    task = decided(tmp_path / "run", *recipe, *data, "trainer.accelerator=cpu")[2].task.eval()
    noisy, condition = random_images(2, 4, 32, 32).split([3, 1], 1)
    time = torch.tensor([10.0, 700.0])
    with torch.no_grad():
        published = UNet2DModel.from_pretrained(folder, low_cpu_mem_usage=False)(noisy, time).sample
        torch.testing.assert_close(task(noisy, time, condition), published, atol=1e-4, rtol=0)
        assert torch.equal(task(noisy, time, -condition), task(noisy, time, condition))
