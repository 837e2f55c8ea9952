"""The baselines of diffusion and inversion, their keys without effect, and what fine-tuning keeps."""

import math

import numpy as np
import pytest
import torch
from scipy import fft

from taskzoo.core.data.samples import collate
from taskzoo.datamodules.diffusion import DiffusionData
from taskzoo.engine import preparation
from taskzoo.engine.config.request import Request
from taskzoo.engine.configure import configure
from taskzoo.engine.distributed.cluster import Cluster
from taskzoo.engine.run.folder import RunFolder
from taskzoo.errors import UserError
from taskzoo.io.files import file_hash
from taskzoo.losses import lpips
from taskzoo.tasks.diffusion import baseline
from taskzoo.tasks.diffusion.process import DDPM
from tests.configs import settings_of
from tests.inversion_files import alexnet_state, batch_of, save, small_task
from tests.runs import ROOT
from tests.tasks.test_diffusion_task import build

FORMAT2 = ROOT / "tests/fixtures/format2"


def test_the_linear_baseline_is_the_least_squares_map_of_the_whole_image():
    torch.manual_seed(0)
    level = DDPM().level(200)
    images = (torch.randn(20_000, 12) @ torch.randn(12, 12) / 3 + 0.3).view(-1, 3, 2, 2)
    noisy = level.add_noise(images, noise := torch.randn_like(images))
    fitted = baseline.fit_statistics([(images, torch.zeros(len(images)))], 0)
    estimate = baseline.answers(fitted, None, noisy.device)["linear"](noisy, level)
    given = np.column_stack([noisy.flatten(1), np.ones(len(noisy))])
    wanted = given @ np.linalg.lstsq(given, noise.flatten(1).numpy())[0]
    assert np.abs(estimate.flatten(1).numpy() - wanted).mean() < 0.02


def test_on_large_images_it_is_a_wiener_filter():
    random = np.random.default_rng(0)
    deviations = 8 / (1 + np.add.outer(np.arange(20), np.arange(24)))
    images = fft.idctn(deviations * random.standard_normal((2000, 1, 20, 24)), axes=(2, 3), norm="ortho")
    images = torch.from_numpy(images).float()
    level = DDPM().level(200)
    fitted = baseline.fit_statistics([(images[200:], torch.zeros(1800))], 0)
    noisy = level.add_noise(images[:200], noise := torch.randn_like(images[:200]))
    error = (baseline.answers(fitted, None, noisy.device)["linear"](noisy, level) - noise).square().mean()
    signal = (level.a * deviations) ** 2
    assert error == pytest.approx((signal / (signal + level.b**2)).mean(), rel=0.05)


def test_on_digits_the_class_gives_the_strongest_baseline_and_older_weights_are_fitted_again():
    data = DiffusionData(image_size=8, conditional=True, demo=True, val_batch_size=512)
    data.prepare_training()
    task = build(schedule="cosine")
    task.baseline_state = {"mean": torch.zeros(1, 8, 8), "variance": torch.ones(1, 8, 8)}
    assert task.validator.needs_baseline_fit
    task.baseline_state = task.fit_baseline(data.plain_training_batches(2000))
    assert not task.validator.needs_baseline_fit
    batch = collate(list(map(data.dataset("val").__getitem__, range(100))))
    losses = {name: each.scores["loss"].mean() for name, each in task.baselines(batch).items()}
    assert losses["linear by class"] < 0.85 * losses["linear"] < 0.85**2 * losses["per-pixel linear"]


@torch.no_grad()
def test_inversion_has_baselines_that_see_their_input_and_need_no_training_data(tmp_path):
    task = small_task(tmp_path, stage="validate")
    codes = task.generator.draw_codes(torch.arange(1000, 1032))
    batch = batch_of(32)._replace(image=task.decode(codes).clamp(-1, 1))
    errors = {
        name: task.sample_scores(batch, each)["mse"].mean() for name, each in task.baselines(batch).items()
    }
    assert errors.keys() == {"nearest sample", "linear encoder"}
    assert max(errors.values()) < 0.8 * batch.image.var(0).mean()  # which is the mean image's


def test_only_the_published_files_give_lpips(tmp_path, monkeypatch):
    alexnet = save(tmp_path / "alexnet.pth", alexnet_state())
    assert lpips.LPIPS.pretrained(alexnet).score_name == "other_lpips"
    monkeypatch.setattr(lpips, "ALEXNET_HASHES", (file_hash(alexnet)[:8],))
    assert lpips.LPIPS.pretrained(alexnet).score_name == "lpips"
    heads = {f"lin{index}": torch.ones(1, width, 1, 1) for index, width in enumerate(lpips.WIDTHS)}
    assert lpips.LPIPS.pretrained(alexnet, save(tmp_path / "heads.pth", heads)).score_name == "other_lpips"


def test_imported_weights_get_every_baseline(cli, tmp_path):
    diffusers = pytest.importorskip("diffusers")
    blocks = {"down_block_types": ["DownBlock2D"], "up_block_types": ["UpBlock2D"], "block_out_channels": [8]}
    network = diffusers.UNet2DModel(8, 1, 1, **blocks, norm_num_groups=2)
    diffusers.DDPMPipeline(network, diffusers.DDPMScheduler()).save_pretrained(tmp_path)
    keys = (
        f"weights={tmp_path}",
        f"data.root={FORMAT2.with_name('format1') / 'frames'}",
        "task.preview_count=0",
    )
    result = cli.run("eval", *keys).result
    assert result["baselines"].keys() == {"per-pixel linear", "linear"}
    assert math.isfinite(result["baseline"]["loss"])


@pytest.mark.parametrize(
    ("keys", "advice"),
    [
        ("task=diffusion task.process=edm task.schedule=linear", "task.process=ddpm"),
        ("task=diffusion task.sigma_data=1", "task.process=edm"),
        ("task=diffusion task.conditional=false task.label_dropout=0.2", "task.conditional=true"),
        ("task=diffusion task.metric_samples=5", "task.metrics"),
        ("task=diffusion task.strength=0.5", "predict"),
        ("task=diffusion data.download=true", "data.dataset"),
        ("task=inversion task.r1_weight=1", "task.losses.gan"),
        ("task=inversion task.progressive_start=5", "model=e4e"),
        ("task=inversion task.tune_lr=0.1", "task.tune_steps"),
        ("task=inversion data.generated_samples=9", "data.root"),
    ],
)
def test_a_key_without_effect_stops_the_run(tmp_path, keys, advice):
    invocation = configure(Request.of("train", [*keys.split(), "preset=tiny", "logger=none"]))
    with pytest.raises(UserError, match=f"{keys.split()[-1].partition('=')[0]}.* has no effect.*{advice}"):
        preparation.decide(invocation, Cluster(invocation.settings, invocation.request), RunFolder(tmp_path))


def test_fine_tuning_keeps_the_noise_that_the_weights_know(tmp_path):
    contents = torch.load(FORMAT2 / "diffusion.ckpt", weights_only=True)
    known = {"process": "flow", "noise_draw": "uniform", "shift": 3.0, "clip": False}
    contents["taskzoo"]["task"]["args"] |= known
    keys = (f"weights={save(tmp_path / 'flow.ckpt', contents)}", "experiment=diffusion_finetune")
    assert known.items() <= settings_of(*keys).task.arguments.items()
    assert settings_of(*keys, "task.process=ddpm").task.get("shift") == 1
