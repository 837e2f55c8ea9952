"""Real-ESRGAN's discriminator, perceptual loss and recipes, and the perceptual scores, beside their peers."""

from types import SimpleNamespace

import pytest
import torch
import torchvision
from torch import nn
from torch.nn import functional
from torchvision.models import vgg

from taskzoo.datamodules.sr.batch import SharpenedBatch
from taskzoo.errors import UserError
from taskzoo.losses.vgg import VGG19Loss
from taskzoo.models.unet_discriminator import SpectralConv, UNetDiscriminator
from taskzoo.tasks.sr import SuperResolution
from tests.configs import settings_of
from tests.runs import TINY, checkpoint, column, distance

GAN = (*TINY, "task.losses.gan=0.5", "model.drop_path=0", "trainer.limit_val_batches=1")


def doubling():
    return nn.Sequential(nn.Conv2d(3, 12, 1), nn.PixelShuffle(2))


def as_published(width):
    """The discriminator's layers as torch's own spectral norm keeps them."""
    shapes = [
        (1, 2, 4, 2),
        (2, 4, 4, 2),
        (4, 8, 4, 2),
        (8, 4, 3, 1),
        (4, 2, 3, 1),
        (2, 1, 3, 1),
        *[(1, 1, 3, 1)] * 2,
    ]
    inner = [
        nn.utils.spectral_norm(nn.Conv2d(width * inputs, width * outputs, kernel, stride, 1, bias=False))
        for inputs, outputs, kernel, stride in shapes
    ]
    layers = [nn.Conv2d(3, width, 3, padding=1), *inner, nn.Conv2d(width, 1, 3, padding=1)]
    return nn.ModuleDict({f"conv{index}": layer for index, layer in enumerate(layers)})


def run_published(layers, image):
    def conv(index, features):
        return functional.leaky_relu(layers[f"conv{index}"](features), 0.2)

    maps = [conv(0, image)]
    for index in (1, 2, 3):
        maps.append(conv(index, maps[-1]))
    features = maps.pop()
    for index in (4, 5, 6):
        features = conv(index, functional.interpolate(features, scale_factor=2, mode="bilinear")) + maps.pop()
    return layers["conv9"](conv(8, conv(7, features)))


def test_a_published_discriminator_loads_and_steps_as_under_torchs_spectral_norm(tmp_path):
    torch.manual_seed(0)
    theirs = as_published(4)
    torch.save({"params": theirs.state_dict()}, file := tmp_path / "netD.pth")
    task = SuperResolution(doubling(), losses={"gan": 1}, discriminator_file=file, discriminator_width=4)
    task.setup("fit")
    ours = task.adversary.discriminator
    image = torch.rand(2, 3, 16, 24)
    task.adversary.begin_step()
    for _ in range(3):
        wanted = run_published(theirs, image)
    torch.testing.assert_close(ours(image), wanted, rtol=0, atol=1e-6)
    gradients = [
        torch.autograd.grad(logits.sum(), conv.weight_orig)
        for logits, conv in ((ours(image), ours.conv2), (wanted, theirs["conv2"]))
    ]
    torch.testing.assert_close(*gradients)
    assert isinstance(ours.conv2, SpectralConv)
    assert ours(torch.rand(1, 3, 9, 21)).shape == (1, 1, 9, 21)
    assert sum(each.numel() for each in UNetDiscriminator().parameters()) == 4_376_897


def test_the_discriminator_sees_the_photo_and_the_losses_its_sharpened_twin():
    task = SuperResolution(doubling(), losses={"l1": 1, "gan": 1}, discriminator_width=2)
    task.load_for("fit")
    batch = SharpenedBatch([""], [0], torch.rand(1, 3, 4, 4), *torch.rand(2, 1, 3, 8, 8))
    assert task.loss(batch)["l1"] == functional.l1_loss(task.model(batch.low), batch.sharpened)
    assert task.stepper.reported["discriminator_real"] == task.adversary.discriminator(batch.high).mean()
    with pytest.raises(UserError, match="data.patch_size"):
        task.loss(SharpenedBatch([""], [0], torch.rand(1, 3, 3, 3), *torch.rand(2, 1, 3, 6, 6)))


def seeded_vgg(layers, file):
    torch.manual_seed(0)
    features = vgg.make_layers(vgg.cfgs[layers])
    for each in features:
        if isinstance(each, nn.Conv2d):
            each.weight.data *= 2.5  # or the deep layers would hardly vary
    torch.save(nn.ModuleDict({"features": features, "classifier": nn.Linear(1, 1)}).state_dict(), file)
    return features


@torch.no_grad()
def test_the_vgg19_loss_compares_maps_before_their_activation(tmp_path):
    features = seeded_vgg("E", file := tmp_path / "vgg19.pth")
    images = torch.rand(2, 1, 3, 16, 32)
    normalised = torchvision.models.VGG19_Weights.DEFAULT.transforms()
    inputs = torchvision.transforms.functional.normalize(images[:, 0], normalised.mean, normalised.std)
    weights = {2: 0.1, 7: 0.1, 16: 1, 25: 1, 34: 1}
    wanted = sum(
        weight * functional.l1_loss(*features[: last + 1](inputs)) for last, weight in weights.items()
    )
    torch.testing.assert_close(VGG19Loss.pretrained(file)(*images), wanted, rtol=1e-4, atol=0)


@torch.no_grad()
def test_the_further_scores_agree_with_torchmetrics(tmp_path, monkeypatch):
    from torchmetrics.functional.image import dists, lpips, peak_signal_noise_ratio

    vgg16 = nn.ModuleDict({"features": seeded_vgg("D", tmp_path / "vgg16.pth")})
    monkeypatch.setattr(dists, "vgg16", lambda weights: vgg16)
    with torch.device("meta"):
        alexnet = torchvision.models.AlexNet().features
    for layer in alexnet.to_empty(device="cpu"):
        getattr(layer, "reset_parameters", lambda: None)()
    torch.save(nn.ModuleDict({"features": alexnet}).state_dict(), tmp_path / "alexnet.pth")
    monkeypatch.setattr(lpips, "_get_tv_model_features", lambda *_, **__: alexnet)
    files = {f"{name}_file": tmp_path / f"{name}.pth" for name in ("alexnet", "vgg16")}
    task = SuperResolution(doubling(), metrics=["psnr_rgb", "lpips", "dists"], **files)
    task.load_for("validate")
    truth = torch.randint(40, 200, (2, 3, 33, 40)) / 255
    # A tint that leaves Y nearly as it is, and in the second image noise.
    output = truth + torch.tensor([20, -12, 9]).view(3, 1, 1) / 255
    output[1] += torch.randint(-20, 20, (3, 33, 40)) / 255
    scores = task.sample_scores(SimpleNamespace(high=truth), output + 0.4 / 255)
    inner = [each[..., 2:-2, 2:-2] for each in (output, truth)]
    wanted = {
        "psnr_rgb": peak_signal_noise_ratio(*inner, 1.0, reduction="none", dim=(1, 2, 3)),
        "other_lpips": lpips.learned_perceptual_image_patch_similarity(
            output, truth, "alex", "none", normalize=True
        ),
        "other_dists": dists.DISTSNetwork()(output, truth),
    }
    for name, values in wanted.items():
        torch.testing.assert_close(scores[name].float(), values.flatten(), rtol=1e-3, atol=1e-6)
    assert scores["psnr"][0] > 60 > 26 > scores["psnr_rgb"][0]
    assert [task.maximises(name) for name in wanted] == [True, False, False]
    tiny, tiny_truth = torch.rand(2, 1, 1, 3, 5)
    scores = task.sample_scores(SimpleNamespace(high=tiny_truth), tiny)
    assert all(each.isfinite().all() for each in scores.values())


def test_the_second_stage_builds_on_the_first():
    first, second = (settings_of(f"experiment={name}") for name in ("sr_real", "sr_real_gan"))
    assert first.data.arguments == second.data.arguments
    assert first.model.get("architecture") == second.model.get("architecture") == "ESRGAN"
    assert {name for name, weight in second.task.get("losses").items() if weight} == {"l1", "vgg19", "gan"}
    assert second.checkpoint.monitor in second.task.get("metrics")


@pytest.mark.slow
def test_deepspeed_trains_both_networks_as_ddp_does_if_nothing_is_clipped(cli, tmp_path):
    """DDP is the reference as it forms the same batches. Unclipped, other batches' rounding grows past 1e-5."""
    settings = [
        *GAN,
        "optimizer.eps=1e-2",
        "task.discriminator_lr=1e-2",
        "data.batch_size=2",
        "data.global_batch_size=8",
    ]
    cli.run("train", *settings, "strategy=ddp", f"run_dir={tmp_path / 'ddp'}", ranks=2)
    groups = checkpoint(tmp_path / "ddp")["optimizer_states"][0]["param_groups"]
    assert [group["name"] for group in groups] == ["default", "discriminator"]
    for stage in (1, 2):
        shared = ["strategy=deepspeed", f"strategy.stage={stage}", f"run_dir={tmp_path / str(stage)}"]
        cli.run("train", *settings, *shared, ranks=2)
        assert distance(tmp_path / str(stage), tmp_path / "ddp") < 1e-5
    for name in ("ddp", "2"):
        cli.run("train", f"resume={tmp_path / name}", "trainer.max_steps=6", ranks=2)
    assert distance(tmp_path / "2", tmp_path / "ddp") < 1e-5


@pytest.mark.slow
def test_a_run_keeps_its_discriminator_to_itself(cli, tmp_path):
    run = cli.run(
        "train", *GAN, "task.metrics=[psnr_rgb]", "checkpoint.monitor=psnr_rgb", f"run_dir={tmp_path / 'a'}"
    )
    assert run.result["monitor"] == {"metric": "psnr_rgb", "mode": "max"}
    assert column(run.run_dir, "train/discriminator_loss") and not column(run.run_dir, "val/loss_gan")
    assert "cannot switch" in cli.fails(
        "train", f"resume={run.run_dir}", "task.losses.gan=0", "trainer.max_steps=6"
    )
    last = run.run_dir / "checkpoints" / "last.ckpt"
    still = ["task.discriminator_lr=0", f"task.discriminator_file={last}", f"run_dir={tmp_path / 'b'}"]
    cli.run("train", *GAN, f"weights={last}", *still)
    key = "adversary.discriminator.conv3.weight_orig"
    assert torch.equal(*(checkpoint(tmp_path / name)["state_dict"][key] for name in "ab"))
    cli.run("export", f"weights={last}", f"output={tmp_path / 'model.safetensors'}")
    assert b"conv9" not in (tmp_path / "model.safetensors").read_bytes()
