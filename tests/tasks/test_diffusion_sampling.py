from collections import deque

import pytest
import torch

from taskzoo.errors import UserError
from taskzoo.tasks.diffusion.process import DDPM
from taskzoo.tasks.diffusion.sampling import Sampler, SeededNoise

SCHEDULES = ["linear", "cosine"]


def draw(sampler, denoise, *shape):
    generator = torch.Generator().manual_seed(0)
    return deque(sampler.trajectory(denoise, lambda: torch.randn(shape, generator=generator)), 1)[0].clean


def by_sines(process):
    return lambda noisy, position: process.level(position).clean_estimate(noisy, noisy.sin())


@pytest.mark.parametrize(
    ("schedule", "expected"),
    [("linear", [0.9999, 0.0785872, 4.03583e-5]), ("cosine", [0.9999587, 0.4938436, 2.42877e-9])],
)
def test_schedules_have_the_published_values(schedule, expected):
    process = DDPM(schedule)
    assert [process.level(step).a ** 2 for step in (0, 499, 999)] == pytest.approx(expected, rel=2e-6)


@pytest.mark.parametrize("spacing", ["uniform", "quadratic"])
def test_grids_fall_strictly_from_the_last_step_to_zero(spacing):
    for timesteps in (21, 100, 1000):
        for count in {*range(2, min(timesteps, 120)), timesteps}:
            times = DDPM(timesteps=timesteps).grid(count, spacing)
            assert (len(times), times[0], times[-1]) == (count, timesteps - 1, 0)
            assert times == sorted(set(times), reverse=True)


@pytest.mark.parametrize(("schedule", "timesteps"), [("linear", 1000), ("cosine", 1000), ("linear", 4000)])
@pytest.mark.parametrize(
    "options",
    [{"method": "ddim"}, {"method": "ddim", "eta": 1.0}, {"method": "ddpm", "variance": "large"}, {}],
    ids=["eta0", "eta1", "large", "dpmpp"],
)
def test_every_step_count_is_finite(schedule, timesteps, options):
    process = DDPM(schedule, timesteps)
    for steps in range(1, 101):
        sampler = Sampler(process, steps=steps, **options)
        sample = draw(sampler, by_sines(process), 8)
        assert sample.isfinite().all(), steps


@pytest.mark.parametrize("schedule", SCHEDULES)
@pytest.mark.parametrize(
    ("options", "tolerance"),
    [
        ({"method": "ddpm"}, 0.04),
        ({"method": "ddpm", "variance": "large"}, 0.04),
        ({"method": "ddim", "steps": 1000}, 0.03),
        ({"method": "ddim", "steps": 1000, "eta": 0.5}, 0.03),
        ({"method": "dpmpp_2m", "steps": 50}, 0.03),
        ({"method": "dpmpp_2m"}, 0.06),
    ],
    ids=str,
)
def test_the_exact_denoiser_of_a_gaussian_gives_its_mean_and_variance(schedule, options, tolerance):
    mean, variance, process = 0.3, 0.25, DDPM(schedule)

    def exact(noisy, step):
        level = process.level(step)
        return mean + level.a * variance * (noisy - level.a * mean) / (level.a**2 * variance + level.b**2)

    samples = draw(Sampler(process, clip=False, **options), exact, 40_000)
    print(f"{schedule} {options}: mean {samples.mean():.4f}, variance {samples.var():.4f}")
    assert samples.mean().item() == pytest.approx(mean, abs=0.01)
    assert samples.var().item() == pytest.approx(variance, rel=tolerance)


@pytest.mark.parametrize("variance", ["small", "large"])
@pytest.mark.parametrize("prediction", ["noise", "v"])
def test_ddpm_follows_diffusers(variance, prediction):
    diffusers = pytest.importorskip("diffusers")
    scheduler = diffusers.DDPMScheduler(
        num_train_timesteps=50,
        beta_schedule="squaredcos_cap_v2",
        variance_type=f"fixed_{variance}",
        prediction_type={"noise": "epsilon", "v": "v_prediction"}[prediction],
    )
    generator = torch.Generator().manual_seed(0)
    theirs = torch.randn(1, 1, 4, 4, generator=generator)
    for step in scheduler.timesteps:
        theirs = scheduler.step(theirs.sin(), step, theirs, generator=generator).prev_sample
    process = DDPM("cosine", 50, prediction=prediction)
    sampler = Sampler(process, "ddpm", variance=variance)
    ours = draw(sampler, by_sines(process), 1, 1, 4, 4)
    torch.testing.assert_close(ours, theirs, atol=1e-4, rtol=0)


@pytest.mark.parametrize("prediction", ["noise", "v"])
def test_targets_and_min_snr_weights_follow_diffusers(prediction):
    scheduler = pytest.importorskip("diffusers").DDPMScheduler()
    process, step = DDPM(prediction=prediction), torch.tensor([3, 100, 900])
    level = process.level(step.view(-1, 1, 1, 1))
    image, noise = torch.randn(2, 3, 1, 2, 2)
    target = scheduler.get_velocity(image, noise, step) if prediction == "v" else noise
    torch.testing.assert_close(level.target(image, noise), target, atol=1e-4, rtol=0)
    snr = (scheduler.alphas_cumprod / (1 - scheduler.alphas_cumprod))[step]
    weight = snr.clamp(max=5) / (snr + (prediction == "v"))
    torch.testing.assert_close(level.min_snr_weight(5).flatten(), weight, atol=0, rtol=1e-3)


def test_an_images_noise_depends_on_all_of_its_seed_and_nothing_else():
    together, alone = (SeededNoise(seeds, (2, 2), "cpu") for seeds in ([1, 1 + 2**40], [1 + 2**40]))
    for _ in range(2):
        first, second = together()
        assert torch.equal(second, alone()[0])
        assert not torch.equal(first, second)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"steps": 1001}, "nearest valid value is 1000"),
        ({"steps": 0}, "nearest valid value is 1"),
        ({"eta": 0.5}, "task.sampler=ddim"),
        ({"variance": "large"}, "task.sampler=ddpm"),
    ],
)
def test_wrong_sampler_settings_are_refused(options, words):
    with pytest.raises(UserError, match=words):
        Sampler(DDPM(), **options)


def test_the_shortest_linear_schedule_is_named_and_works():
    with pytest.raises(UserError, match="shortest valid one is 21"):
        DDPM("linear", 20)
    process = DDPM("linear", 21)
    sampler = Sampler(process)
    assert draw(sampler, by_sines(process), 8).isfinite().all()
