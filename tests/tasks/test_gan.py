"""The GAN task's penalties, draws, groups and files, each against a plain formula or a file that is not ours."""

import math

import numpy as np
import pytest
import torch
from PIL import Image
from scipy.stats import wasserstein_distance
from torch.nn import functional

import taskzoo
from taskzoo.core.data.samplers import StepSampler
from taskzoo.datamodules.gan import GANBatch
from taskzoo.engine.build import build_data
from taskzoo.engine.plan import plan_batches
from taskzoo.errors import UserError
from taskzoo.io.tensor_files import read_weights
from taskzoo.metrics.patches import LEAST_SPREAD, PatchDistance
from taskzoo.models.stylegan2 import StyleGAN2
from taskzoo.models.stylegan2.discriminator import Discriminator
from taskzoo.models.stylegan2.noise import seeded_normal
from taskzoo.models.stylegan2.pretrained import find_discriminator, hash_generator, read_generator
from taskzoo.tasks.gan import GAN, augment, styles
from taskzoo.tasks.inversion.demo import DIGITS_GAN
from tests.configs import decided, settings_of
from tests.inversion_files import generator_state, save, write_photos
from tests.runs import checkpoint, column, distance

TINY = ("task=gan", "preset=tiny", "trainer.accelerator=cpu", "precision=32")
SEEDS = torch.arange(8) * 7919 + 5


def small_task(**arguments):
    torch.manual_seed(0)
    task = GAN(StyleGAN2([6, 4], 8, 2), **{"image_size": 8} | arguments)
    task.load_for("fit")
    return task


def batch_of(side=8):
    image = torch.rand(8, 3, side, side, generator=torch.Generator().manual_seed(0)) * 2 - 1
    return GANBatch(list("abcdefgh"), SEEDS, image, None)


def gradients(loss, network):
    found = torch.autograd.grad(loss, list(network.parameters()), retain_graph=True, materialize_grads=True)
    return torch.cat([each.flatten() for each in found])


def assert_same_gradients(ours, plain, network):
    ours, plain = gradients(ours, network), gradients(plain, network)
    assert plain.norm() > 0 and (ours - plain).norm() < 1e-4 * plain.norm()


def test_both_losses_and_r1_have_the_plain_formulas_gradients():
    task, batch = small_task(r1_weight=3.0, losses={"gan": 1.0}), batch_of()
    task.stepper.set_phase(16)
    ours = task.step_loss(batch)

    def judge(images):
        return task.adversary.discriminator(
            augment.augmented(images, SEEDS + styles.AUGMENTATION, task.augment)
        )

    fake = task.model(styles.mixed_codes(task.model, SEEDS, 0.9), task.model.draw_noise(SEEDS))
    slopes = torch.autograd.functional.jacobian(
        lambda real: judge(real).sum(), batch.image, create_graph=True
    )
    r1 = 16 * 3.0 / 2 * slopes.square().sum((1, 2, 3)).mean()
    plain = (functional.softplus(judge(fake)) + functional.softplus(-judge(batch.image))).mean()
    assert_same_gradients(ours, functional.softplus(-judge(fake)).mean(), task.model)
    assert_same_gradients(ours, plain + r1, task.adversary)
    assert gradients(r1, task.adversary).norm() > 0.01 * gradients(plain, task.adversary).norm()
    task.stepper.set_phase(17)
    assert_same_gradients(task.step_loss(batch), plain, task.adversary)


def test_path_length_has_the_plain_formulas_gradient():
    task = small_task()
    task.mean_path_length.fill_(0.3)
    ours = task.loss(batch_of())["path_length"]
    penalties = []
    for seed in SEEDS[[0, 1, 4, 5], None]:
        probe = seeded_normal(seed + styles.PROBE, 3 * 64).view(1, 3, 8, 8) / math.sqrt(64)
        codes = styles.mixed_codes(task.model, seed, 0.9)
        image = task.model(codes, task.model.draw_noise(seed))
        (slopes,) = torch.autograd.grad(image, codes, probe, create_graph=True)
        penalties.append(4 * 2 * (slopes.square().sum(2).mean().sqrt() - 0.3) ** 2)
    assert_same_gradients(ours, torch.stack(penalties).mean(), task.model)
    assert all(each.training for each in task.model.modules())
    task.stepper.set_phase(5)
    assert "path_length" not in task.loss(batch_of())


def test_a_batch_has_the_gradient_of_its_groups():
    task, batch = small_task(r1_weight=1.0), batch_of()
    halves = (
        GANBatch(batch.name[part], SEEDS[part], batch.image[part], None) for part in (slice(4), slice(4, 8))
    )
    assert_same_gradients(task.step_loss(batch), sum(map(task.step_loss, halves)) / 2, task)


def test_mixing_crosses_over_at_any_inner_layer():
    codes = styles.mixed_codes(StyleGAN2([2] * 3, 4, 1), torch.arange(4000) * 104729, 0.9)
    changes = (codes[:, 1:] != codes[:, :-1]).any(2)
    assert changes.sum(1).max() == 1
    assert changes.float().mean(0).tolist() == pytest.approx([0.9 / 5] * 5, abs=0.02)


def test_augmentations_cover_their_ranges():
    draws = torch.rand(2000, 3, generator=torch.Generator().manual_seed(0))
    image = torch.zeros(2000, 3, 16, 16)
    image[:, :, 8, 5] = 1
    places = {tuple(each) for each in augment.shift(image, draws)[:, 0].nonzero()[:, 1:].tolist()}
    assert places == {(8 + down, 5 + right) for down in range(-2, 3) for right in range(-2, 3)}
    assert augment.shift(torch.ones_like(image), draws).sum((2, 3)).min() == 14 * 14
    holes = (augment.cutout(torch.ones_like(image), draws) == 0).sum((2, 3))
    assert (holes.min(), holes.max()) == (4 * 4, 8 * 8)
    photo = batch_of().image[:1]
    torch.testing.assert_close(augment.colour(photo, torch.tensor([[0.75, 0.5, 0.5]])), photo + 0.25)
    grey = augment.colour(photo, torch.tensor([[0.5, 0.0, 1.0]]))
    torch.testing.assert_close(grey[:, 0], 1.5 * photo.mean(1) - 0.5 * photo.mean())


@pytest.mark.parametrize("world", [2, 3, 6])
def test_each_rank_gets_whole_groups(world):
    def groups(rank, world):
        draws = list(StepSampler(50, 24, lambda: range(1, 3), 0, rank, world, together=4))
        return {tuple(draws[start : start + 4]) for start in range(0, len(draws), 4)}

    assert set().union(*(groups(rank, world) for rank in range(world))) == groups(0, 1)


def test_the_plan_keeps_groups_whole_or_refuses():
    settings = settings_of("task=gan", "preset=full", "data.batch_size=6", "data.global_batch_size=24")
    assert plan_batches(settings, 2).per_device == 4
    with pytest.raises(UserError, match="data.batch_size.*2 sample.*groups of 4"):
        plan_batches(settings, 12)


@pytest.mark.parametrize(
    ("side", "rate", "widths"), [(256, 2.5e-3, [512, 256, 128, 64]), (1024, 2e-3, [256, 128, 64, 32])]
)
def test_the_recipe_follows_the_image_size(side, rate, widths):
    settings = settings_of("task=gan", "preset=full", f"task.image_size={side}")
    with torch.device("meta"):
        model = StyleGAN2(**settings.model.arguments)
    assert (settings.optimizer.get("lr"), model.widths[-4:]) == (rate, widths)


def rosinality_discriminator(widths):
    """A `d` entry."""
    torch.manual_seed(0)
    first, last = widths[-1], widths[0]
    shapes = {"convs.0.0.weight": (first, 3, 1, 1), "convs.0.1.bias": (first,)}
    for index, (wide, narrow) in enumerate(zip(widths[::-1], widths[-2::-1], strict=False), 1):
        block = {"conv1.0.weight": (wide, wide, 3, 3), "conv1.1.bias": (wide,), "conv2.0.kernel": (4, 4)}
        block |= {"conv2.1.weight": (narrow, wide, 3, 3), "conv2.2.bias": (narrow,), "skip.0.kernel": (4, 4)}
        block["skip.1.weight"] = (narrow, wide, 1, 1)
        shapes |= {f"convs.{index}.{name}": shape for name, shape in block.items()}
    shapes |= {"final_conv.0.weight": (last, last + 1, 3, 3), "final_conv.1.bias": (last,)}
    shapes |= {"final_linear.0.weight": (last, 16 * last), "final_linear.0.bias": (last,)}
    shapes |= {"final_linear.1.weight": (1, last), "final_linear.1.bias": (1,)}
    return {name: torch.randn(shape) for name, shape in shapes.items()}


def plain_logits(state, images):
    """The paper's discriminator on one group, with explicit filters."""
    taps = torch.tensor([1.0, 3, 3, 1])

    def layer(values, weight, bias=None, halves=False):
        kernel = state[f"{weight}.weight"] / math.sqrt(state[f"{weight}.weight"][0].numel())
        pad = kernel.shape[-1] // 2
        if halves:
            blur = (taps[:, None] * taps / 64).expand(values.shape[1], 1, 4, 4)
            values = functional.conv2d(values, blur, padding=pad + 1, groups=len(blur))
        values = functional.conv2d(
            values, kernel, bias and state[f"{bias}.bias"], 1 + halves, pad * (not halves)
        )
        return 2**0.5 * functional.leaky_relu(values, 0.2) if bias else values

    values = layer(images, "convs.0.0", "convs.0.1")
    for name in ("convs.1", "convs.2"):
        inner = layer(values, f"{name}.conv1.0", f"{name}.conv1.1")
        inner = layer(inner, f"{name}.conv2.1", f"{name}.conv2.2", halves=True)
        values = (inner + layer(values, f"{name}.skip.1", halves=True)) / 2**0.5
    values = torch.cat([values, values.std(0, correction=0).mean().expand(len(values), 1, 4, 4)], 1)
    values = layer(values, "final_conv.0", "final_conv.1").flatten(1)
    for index in (0, 1):
        weight, bias = (state[f"final_linear.{index}.{name}"] for name in ("weight", "bias"))
        values = values @ weight.T / math.sqrt(values.shape[1]) + bias
        values = values if index else 2**0.5 * functional.leaky_relu(values, 0.2)
    return values


def test_fine_tuning_takes_both_networks_of_rosinalitys_file(tmp_path):
    generator, state = generator_state([8, 8, 4]), rosinality_discriminator([6, 5, 3])
    file = save(tmp_path / "both.pt", {"g_ema": generator, "d": state})
    task = decided(tmp_path, f"weights={file}", "preset=tiny", "task.deviation_group=4")[2].task
    images = batch_of(16).image
    wanted = torch.cat([plain_logits(state, group) for group in images.split(4)])
    torch.testing.assert_close(task.adversary.discriminator(images), wanted, rtol=1e-4, atol=1e-4)
    assert hash_generator(task.ema) == hash_generator(read_generator(file))


def test_nvidias_discriminator_is_read_whole(reference):
    file = read_weights(reference("stylegan2_ada_32").path.with_suffix(".pkl"))
    network = Discriminator([4] * 4)
    network.load_state_dict(find_discriminator(file))
    stored = file.contents["D"]["state"]["_modules"]["b8"]["state"]["_modules"]["conv1"]["state"]
    assert torch.equal(network.blocks[2].second.weight, stored["_parameters"]["weight"])


def test_the_patch_distance_is_scipys_and_shows_a_broken_network():
    real, generated = batch_of().image, batch_of().image.flip(0) ** 3 + 0.2
    metric = PatchDistance(8, ["swd"])
    metric.update(real, True)
    for part in generated.split(3):
        metric.update(part, False)
    ours, theirs = (
        functional.conv2d(each, metric.directions).transpose(0, 1).flatten(1) for each in (generated, real)
    )
    distance = np.mean([wasserstein_distance(*pair) for pair in zip(ours, theirs, strict=True)])
    spread = float((theirs - theirs.median(1, keepdim=True).values).abs().mean())
    assert float(metric.compute()["swd"]) == pytest.approx(distance / (spread + LEAST_SPREAD), rel=0.01)
    metric.update(generated * torch.nan, False)
    assert metric.compute()["swd"].isnan()


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        (["task.image_size=24"], "task.image_size=24"),
        (["model.widths=[8,8]"], r"model.widths=\[8, 8\] is for images of 8 px"),
        (["task.discriminator_widths=[8]"], "task.discriminator_widths"),
        (["task.losses.path_length=0", "task.path_length_every=2"], "path_length_every=2 has no effect"),
        (["task.losses.gan=0"], "task.losses.gan=0 leaves nothing"),
        (["task.interpolation_steps=4"], "It is for predict"),
    ],
)
@pytest.mark.slow
def test_what_cannot_work_is_refused_by_name(keys, message, tmp_path):
    with pytest.raises(UserError, match=message):
        decided(tmp_path, *TINY, *keys)


@pytest.fixture(scope="module")
def run(cli, tmp_path_factory):
    keys = (
        "task.deviation_group=4",
        "trainer.max_steps=5",
        "trainer.log_every_n_steps=1",
        "model.conv_clamp=9",
    )
    keys += ("task.r1_weight=auto", "optimizer.eps=1e-2")
    return keys, cli.run("train", *TINY, *keys, f"run_dir={tmp_path_factory.mktemp('gan') / 'run'}").run_dir


@pytest.mark.slow
def test_two_ranks_agree_on_groups_of_four_and_on_the_running_means(run, cli, tmp_path):
    keys, alone = run
    keep = f"""
import torch
from taskzoo.tasks.gan import GAN
def keep(task, *_):
    state = task.mean_path_length, task.model.latent_avg, task.adversary.r1_weight
    torch.save(state, {str(tmp_path)!r} + f"/{{task.global_rank}}.pt")
GAN.on_train_batch_end = keep
"""
    cli.run("train", *TINY, *keys, f"run_dir={tmp_path / 'run'}", ranks=2, patch=keep)
    assert distance(tmp_path / "run", alone) < 1e-5
    first, second = (torch.load(tmp_path / f"{rank}.pt") for rank in (0, 1))
    torch.testing.assert_close(first, second, rtol=0, atol=0)
    assert first[2] == pytest.approx(0.0002 * 16**2 / 8)
    lengths = column(alone, "train/path_length")
    wanted = 0.99 * 0.01 * lengths[1] + 0.01 * lengths[5]
    assert float(checkpoint(alone)["state_dict"]["mean_path_length"]) == pytest.approx(wanted, rel=1e-4)


@pytest.mark.slow
def test_truncation_and_interpolation(run, cli, tmp_path):
    weights = run[1] / "checkpoints" / "last.ckpt"

    def samples(count, *overrides):
        return torch.cat(list(taskzoo.predict(taskzoo.load_task(weights, overrides=overrides), count=count)))

    generator = taskzoo.load_model(weights)
    average = (generator(generator.latent_avg[None]).clamp(-1, 1) + 1) / 2
    torch.testing.assert_close(samples(2, "task.truncation=0"), average.expand(2, -1, -1, -1))
    assert (generator.latent_avg - generator.estimate_average()).norm() < 0.1 * generator.latent_avg.norm()
    plain, walk = samples(3), samples(9, "task.interpolation_steps=4")
    torch.testing.assert_close(walk[::4], plain)
    assert 0 < (walk[1] - walk[0]).norm() < (walk[2] - walk[0]).norm() < (walk[4] - walk[0]).norm()
    cli.run("predict", f"weights={weights}", "count=9", "task.interpolation_steps=4", f"output={tmp_path}")
    written = np.array(Image.open(tmp_path / "00002.png"))
    np.testing.assert_allclose(written, 255 * walk[2].permute(1, 2, 0), atol=0.51)
    assert "reads none" in cli.fails(
        "predict", f"weights={weights}", f"input={tmp_path / '00002.png'}", f"output={tmp_path / 'no'}"
    )


@pytest.mark.slow
def test_inversion_and_fine_tuning_take_the_checkpoint(run, cli, tmp_path):
    weights, export = run[1] / "checkpoints" / "last.ckpt", tmp_path / "gan.safetensors"
    cli.run("export", f"weights={weights}", f"output={export}")
    for file in (weights, export):
        generator = read_generator(file)
        assert generator.conv_clamp == 9
        torch.testing.assert_close(generator.state_dict(), taskzoo.load_model(weights).state_dict())
    assert (
        cli.run(
            "train",
            "task=inversion",
            "preset=tiny",
            f"task.generator={weights}",
            f"run_dir={tmp_path / 'encoder'}",
        ).result["step"]
        == 4
    )
    tuned = decided(tmp_path, *TINY, f"weights={weights}", "seed=3")[2].task.adversary.state_dict(
        prefix="adversary."
    )
    assert all(torch.equal(each, checkpoint(run[1])["state_dict"][name]) for name, each in tuned.items())
    assert "no usable discriminator" in cli.run("train", *TINY, f"weights={export}").output


@pytest.mark.slow
def test_nvidias_snapshot_is_fine_tuned_on_a_folder(reference, cli, tmp_path):
    file = reference("stylegan2_ada_32").path.with_suffix(".pkl")
    keys = (
        f"data.root={write_photos(tmp_path / 'photos', 12)}",
        "trainer.max_steps=2",
        "task.metric_samples=8",
    )
    done = cli.run("train", f"weights={file}", *keys, f"run_dir={tmp_path / 'run'}")
    assert "discriminator starts from that file" in done.output and done.result["skipped_steps"] == 0


@pytest.mark.slow
def test_fid_and_kid_are_scored_beside_the_lead(run, cli):
    stand_in = """
from torch import nn
from taskzoo.metrics import distances
class Features(nn.Module):
    width, other_weights = 12, ""
    def __init__(self, file):
        super().__init__()
    def forward(self, images):
        return nn.functional.adaptive_avg_pool2d(images, 2).flatten(1)
distances.InceptionFeatures = distances.NETWORKS["fid"] = distances.NETWORKS["kid"] = Features
"""
    keys = (f"weights={run[1]}/checkpoints/last.ckpt", "task.metrics=[fid,kid]", "task.metric_samples=30")
    alone, shared = (
        cli.run("eval", *keys, ranks=ranks, patch=stand_in).result["metrics"] for ranks in (1, 2)
    )
    assert alone["generated_samples"] == 30 and alone["fid"] > 0 and alone["kid"] > 0
    assert shared == pytest.approx(alone, rel=1e-4)


@pytest.mark.slow
def test_a_full_size_step_at_256_px_takes_both_penalties(cli, tmp_path):
    keys = (
        f"data.root={write_photos(tmp_path / 'photos', 3, (256, 256))}",
        "data.batch_size=2",
        "task.metric_samples=2",
    )
    no_preview = "from taskzoo.tasks.gan import task\ntask.PREVIEWED = 1"
    done = cli.run(
        "train",
        "task=gan",
        *keys,
        "trainer.max_steps=1",
        "precision=32",
        f"run_dir={tmp_path / 'run'}",
        patch=no_preview,
    )
    assert done.result["skipped_steps"] == 0
    assert checkpoint(done.run_dir)["state_dict"]["model.convs.11.conv.weight"].shape == (1, 64, 64, 3, 3)
    assert all(
        column(done.run_dir, f"train/{name}")[1] > 0 for name in ("loss_path_length", "discriminator_r1")
    )


@pytest.mark.slow
def test_the_inversion_demo_inverts_a_gan_that_has_not_seen_its_held_out_digits(tmp_path):
    prepared = decided(tmp_path, "task=inversion")[2]
    assert hash_generator(prepared.task.generator) == hash_generator(read_generator(DIGITS_GAN))
    data = build_data(settings_of(f"weights={DIGITS_GAN}", command="eval"))
    data.prepare_training()
    assert data.held_out == prepared.data.held_out
