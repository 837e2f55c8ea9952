"""`experiment=sr_finetune`, and the terms of `task.losses` as the task applies them."""

import pytest
import torch
from torch import nn

from taskzoo.commands.comparable import baselines_differ
from taskzoo.datamodules.sr.batch import SuperResolutionBatch
from taskzoo.errors import UserError
from taskzoo.io.images import read_pixels
from taskzoo.losses import pixels
from taskzoo.tasks.sr import SuperResolution
from tests.configs import settings_of
from tests.inversion_files import alexnet_state
from tests.runs import TINY, column, distance, result, signal_in_step
from tests.simulated import waits_by_step
from tests.tasks.test_sr_adversarial import seeded_vgg

WITHOUT_NETWORKS = [f"task.losses.{name}=1" for name in ("ms_ssim", "colour", "fft", "ldl")]


def task_and_batch(channels=3, side=6, **arguments):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Conv2d(channels, 4 * channels, 1), nn.PixelShuffle(2))
    high = torch.rand(2, channels, 2 * side, 2 * side)
    task = SuperResolution(model, channels=channels, **arguments)
    task.load_for("fit")
    return task, SuperResolutionBatch(["a", "b"], [0, 1], high[..., ::2, ::2], high)


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("networks")
    seeded_vgg("D", folder / "vgg16.pth")
    torch.save(alexnet_state(), folder / "alexnet.pth")
    return {f"{name}_file": folder / f"{name}.pth" for name in ("alexnet", "vgg16")}


def test_ldl_spares_what_beats_the_average_in_training_only():
    task, batch = task_and_batch(losses={"ldl": 2}, ema_decay=0.9)
    nn.init.constant_(task.ema[0].bias, 0.3)
    output = task.model(batch.low)
    spared, whole = (2 * pixels.ldl(output, batch.high, *given) for given in ([task.ema(batch.low)], []))
    assert 0 < task.loss(batch)["ldl"] == spared < whole
    assert task.eval().validation_loss(batch, output)["ldl"] == whole


@pytest.mark.slow
@pytest.mark.parametrize("channels", [1, 3])
def test_lpips_and_dists_train_on_the_distances_that_are_scored(channels, files):
    """test_sr_adversarial.py checks those against torchmetrics."""
    weights = {"lpips": 2, "dists": 3}
    task, batch = task_and_batch(channels, losses=weights, **files)
    assert task.idle_arguments().keys().isdisjoint(files)
    with torch.autocast("cpu", torch.bfloat16):
        terms, output = task.loss(batch), task.model(batch.low)
    images = [each.float().expand(-1, 3, -1, -1).split(1) for each in (output, batch.high)]
    for name, weight in weights.items():
        alone = torch.cat([task.perceptual.distance(name, *pair) for pair in zip(*images, strict=True)])
        torch.testing.assert_close(terms[name], weight * alone.mean(), rtol=1e-4, atol=0)
        (gradient,) = torch.autograd.grad(terms[name], task.model[0].weight, retain_graph=True)
        assert gradient.isfinite().all() and gradient.any()


@pytest.mark.parametrize(("name", "channels"), [("colour", 1), ("colour", 4), ("lpips", 2), ("dists", 4)])
def test_a_term_that_cannot_take_the_channels_is_refused(name, channels):
    with pytest.raises(UserError, match=f"task.losses.{name} needs RGB.* task.channels={channels}"):
        task_and_batch(channels, losses={name: 1})


@pytest.mark.slow
def test_no_term_makes_a_gpu_wait(files, gpu, tmp_path):
    keys = [*WITHOUT_NETWORKS, "task.losses.lpips=1", "task.losses.dists=1", "precision=bf16"]
    keys += [f"task.{name}={file}" for name, file in files.items()]
    keys += ["data.degradation=mild", "data.damage.clean_prob=0.3", "trainer.deterministic=true"]
    keys += ["trainer.val_check_interval=4", "trainer.limit_val_batches=1", "data.batch_size=2"]
    gpu.run("train", *TINY, *keys, f"run_dir={tmp_path / 'run'}", waits=tmp_path / "waits")
    waits = waits_by_step(tmp_path / "waits")
    assert waits[1] and not waits[2] | waits[3]


def test_the_demo_shortens_the_recipe_and_keeps_its_damage():
    full, demo = (settings_of("experiment=sr_finetune", f"preset={preset}") for preset in ("full", "demo"))
    assert demo.trainer.max_steps < full.trainer.max_steps / 10
    assert demo.data.get("degradation") == "mild" and demo.task.get("show_start")


def test_runs_from_different_files_still_compare():
    def scored(bicubic, start):
        return {"baselines": {"bicubic": {"psnr": bicubic}, "starting model": {"psnr": start}}}

    assert not baselines_differ(scored(25, 26), scored(25, 28), "psnr")
    assert baselines_differ(scored(25, 26), scored(24, 26), "psnr")


@pytest.mark.slow
@pytest.mark.parametrize("adapters", [[], ["parameters.lora_rank=2"]], ids=["whole", "lora"])
def test_the_starting_model_is_scored_and_shown_also_after_resuming(adapters, cli, tmp_path):
    first, whole, parts = (tmp_path / name for name in ("first", "whole", "parts"))
    cli.run("train", *TINY, "trainer.limit_val_batches=1", f"run_dir={first}")
    start = first / "checkpoints" / "last.ckpt"
    keys = ["experiment=sr_finetune", "preset=tiny", f"weights={start}", "optimizer.lr=0.01", *adapters]
    keys += ["trainer.max_steps=4", "data.patch_size=8", "trainer.limit_val_batches=2"]
    cli.run("train", *keys, f"run_dir={whole}")
    assert cli.start("train", *keys, f"run_dir={parts}", patch=signal_in_step(2)).wait().codes == [143]
    start.unlink()
    assert "starting model" in cli.run("train", f"resume={parts}").output.partition("Validation, on")[2]
    assert distance(parts, whole) == 0
    before, after = column(whole, "val/psnr").values()
    assert result(parts)["baselines"]["starting model"]["psnr"] == pytest.approx(before, abs=1e-3)
    assert abs(after - before) > 0.01

    def panels(file):
        picture = read_pixels(file, 3)
        return [picture[:, picture.shape[1] * index // 5 :][:, 20:100] for index in range(5)]

    earliest, *_, latest = sorted((parts / "previews").rglob("*.png"))
    is_kept = [(old == new).all() for old, new in zip(panels(earliest), panels(latest), strict=True)]
    assert is_kept == [True, True, True, False, True]
