import numpy as np
import pytest
import torch

from taskzoo.core.data.samples import collate
from taskzoo.datamodules.diffusion import DiffusionData
from taskzoo.errors import UserError
from taskzoo.models.unet import UNet
from taskzoo.tasks.diffusion import Diffusion
from taskzoo.tasks.diffusion.baseline import fit_statistics, linear_answer
from taskzoo.tasks.diffusion.process import DDPM
from taskzoo.tasks.diffusion.scores import Denoising

DIGITS = list("0123456789")


def build(classes=DIGITS, **args):
    torch.manual_seed(0)
    model = UNet(1, [8, 8], 1, [], heads=1, groups=2, dropout=0.0, num_classes=len(classes))
    for parameter in model.parameters():
        torch.nn.init.normal_(parameter, std=0.3)
    args = {"image_size": 8, "sampling_steps": 3, "conditional": bool(classes), "classes": classes} | args
    return Diffusion(model, **args).eval().requires_grad_(False)


@pytest.fixture(scope="module")
def samples():
    data = DiffusionData(image_size=8, conditional=True, demo=True, val_fraction=0.004)
    data.prepare_training()
    return list(map(data.dataset("val").__getitem__, range(7)))


def test_the_loss_is_a_mean_of_samples_that_ignore_their_batch(samples):
    task = build(prediction="v", min_snr=5, label_dropout=0.5)
    alone = torch.stack([task.loss(collate([sample]))["denoising"] for sample in samples])
    torch.testing.assert_close(task.loss(collate(samples))["denoising"], alone.mean())


def test_labels_are_hidden_at_the_rate_asked_for(samples):
    batch = collate(samples)._replace(label=torch.full((100,), 3), label_draw=torch.arange(100) / 100 + 0.005)
    assert build(label_dropout=0.25).condition.in_training(batch)["labels"].tolist() == [10] * 25 + [3] * 75


def with_estimate(task, estimate):
    """Make the model answer so that its estimate of the image is `estimate` of the noisy image's z / a."""
    level_of = task.process.level
    levels = []
    task.process.level = lambda position: levels.append(level_of(position)) or levels[-1]

    def forward(given, _time, _labels):
        level = levels[-1]
        noisy = given / level.input_scale
        image = estimate(noisy / level.a)
        return level.target(image, (noisy - level.a * image) / level.b)

    task.model.forward = forward
    return levels


OBJECTIVES = [
    {},
    {"prediction": "v", "min_snr": 1},
    {"schedule": "cosine"},
    {"process": "edm"},
    {"process": "flow"},
]


@pytest.mark.parametrize("options", OBJECTIVES, ids=str)
def test_the_loss_is_the_error_in_the_noise_whatever_the_objective(samples, options):
    """A network that always answers "the image is grey" gets that score, however it says so."""
    task, batch = build(**options), collate(samples)
    levels = with_estimate(task, torch.zeros_like)
    loss = task.predict(batch).scores["loss"]
    expected = sum((level.a / level.b * batch.image).square().mean((1, 2, 3)) / 4 for level in levels[:4])
    torch.testing.assert_close(loss, expected, rtol=1e-3, atol=0)


@pytest.mark.parametrize("options", OBJECTIVES, ids=str)
def test_one_denoiser_has_one_image_error_under_every_process(samples, options):
    task, other, batch = build(**options), build(process="edm", sigma_data=2), collate(samples)
    for each in (task, other):
        with_estimate(each, torch.tanh)
    ours, theirs = (each.predict(batch).scores["image_error"] for each in (task, other))
    torch.testing.assert_close(ours, theirs, rtol=1e-4, atol=0)
    with_estimate(task, torch.zeros_like)
    torch.testing.assert_close(
        task.predict(batch).scores["image_error"], batch.image.square().mean((1, 2, 3))
    )


def test_the_baseline_is_the_least_squares_line_of_each_pixel():
    torch.manual_seed(0)
    level = DDPM().level(200)
    images, noise = torch.rand(40_000, 1, 1, 2) * torch.tensor([0.5, 2]) - 1, torch.randn(40_000, 1, 1, 2)
    noisy = level.add_noise(images, noise)
    batches = ((part, torch.zeros(len(part))) for part in images.split(999))
    estimate = linear_answer(fit_statistics(batches, 0), noisy, level)
    for pixel in range(2):
        x, y = noisy[:, 0, 0, pixel].numpy(), noise[:, 0, 0, pixel].numpy()
        np.testing.assert_allclose(estimate[:, 0, 0, pixel], np.polyval(np.polyfit(x, y, 1), x), atol=0.03)


def test_guidance_extrapolates_from_the_answer_without_labels():
    noisy, labels = torch.randn(2, 1, 8, 8), torch.tensor([4, 9])
    plain, labelled = (build().pipeline.denoise(noisy, 100, each) for each in (None, {"labels": labels}))
    assert (plain - labelled).abs().max() > 1e-3
    torch.testing.assert_close(
        build(guidance=3).pipeline.denoise(noisy, 100, {"labels": labels}), plain + 3 * (labelled - plain)
    )


def test_an_image_depends_on_its_seed_and_number_alone():
    task = build(sampler="ddpm", prediction="v")
    images = task.sample(5, seed=3)
    torch.testing.assert_close(task.sample(3, seed=3, batch_size=2), images[:3], atol=1e-4, rtol=0)
    torch.testing.assert_close(task.sample(5, seed=3, class_name=4)[4], images[4])
    assert (task.sample(5, seed=4) - images).abs().mean() > 0.02


@pytest.mark.parametrize("wanted", [None, 3, 20])
def test_the_samples_for_a_distance_ignore_the_batch_size(samples, wanted):
    task = build(metrics="kid", metric_samples=wanted, prediction="v")
    results = []
    for size in (2, 7):
        parts = [
            part
            for at in range(0, 7, size)
            for part in task.predict(collate(samples[at : at + size])).generated
        ]
        results.append((torch.cat([images for images, _ in parts]), [s for _, seeds in parts for s in seeds]))
    assert len(set(results[0][1])) == len(results[0][0]) == (wanted or 7)
    torch.testing.assert_close(results[0], results[1], atol=1e-4, rtol=0)


def test_previews_show_the_same_noise_each_time(samples):
    task = build()
    first, second = (task.preview(collate([sample]), Denoising({})) for sample in samples[:2])
    assert first.keys() == {"samples", "trajectory"}
    torch.testing.assert_close(first, second, atol=0, rtol=0)


@pytest.mark.parametrize(("before", "after"), [([], ["a"]), (["a", "b"], []), (["a", "b"], ["b", "c", "d"])])
def test_fine_tuning_on_other_classes_starts_from_the_same_function(before, after):
    old, new, inputs = build(before), build(after), (torch.randn(1, 1, 8, 8), torch.tensor([300.0]))
    new.model.load_state_dict(new.adapt_weights(old.model.state_dict(), {"classes": before}))
    torch.testing.assert_close(new(*inputs), old(*inputs))
    for label, name in enumerate(after):
        earlier = torch.tensor([before.index(name)]) if name in before else None
        torch.testing.assert_close(new(*inputs, torch.tensor([label])), old(*inputs, earlier))


@pytest.mark.parametrize(
    ("args", "words"),
    [
        ({"image_size": 7}, "nearest valid size is 8"),
        ({"image_size": [8, 1]}, r"nearest valid size is \[8, 2\]"),
        ({"image_size": "big"}, "task.image_size=big"),
        ({"timesteps": 20}, "shortest valid one is 21"),
        ({"timesteps": 50, "sampling_steps": 51}, "nearest valid value is 50"),
        ({"classes": [], "guidance": 2}, "task.conditional=true"),
        ({"label_dropout": 0, "guidance": 2}, "label_dropout above 0"),
        ({"class_name": "cat"}, "task.class_name=cat is not an option"),
        ({"classes": [], "conditional": True}, "Classes are learnt in training"),
        ({"process": "emd"}, "task.process=emd is not an option"),
        ({"shift": 3}, "It is for task.process=flow"),
        ({"noise_draw": [0, 1]}, "is for edm and flow"),
        ({"process": "edm", "noise_draw": "uniform"}, "task.process=flow also takes uniform"),
        ({"process": "flow", "spacing": "quadratic"}, "task.spacing=quadratic is not an option"),
        ({"schedule": "cosine", "sampler": "heun", "spacing": "uniform"}, "Use task.spacing=auto"),
        ({"strength": 0}, "task.strength=0 must be greater than 0"),
        ({"sampler": "dim"}, "Did you mean ddim"),
        ({"metrics": ["fd_dino"]}, "Did you mean fd_dinov2"),
    ],
)
def test_wrong_settings_are_refused_with_the_fix(args, words):
    with pytest.raises(UserError, match=words):
        build(**args)
