"""Every process under every sampler, on a mixture of two Gaussians, whose denoiser is known exactly."""

import math
from collections import deque

import pytest
import torch

from taskzoo.tasks.diffusion.process import DDPM, EDM, RectifiedFlow
from taskzoo.tasks.diffusion.sampling import Sampler

WEIGHTS, MEANS, VARIANCES = torch.tensor([[0.3, 0.7], [-0.6, 0.4], [0.01, 0.0225]], dtype=torch.float64)
PROCESSES = {"ddpm": DDPM(), "cosine": DDPM("cosine", prediction="v"), "edm": EDM(), "flow": RectifiedFlow()}
STEPS = 10


def exact(noisy, a, b):
    """The expected image, given z = a x + b n."""
    spread = a**2 * VARIANCES + b**2
    offset = noisy.double()[..., None] - a * MEANS
    shares = (WEIGHTS.log() - spread.log() / 2 - offset**2 / (2 * spread)).softmax(-1)
    return (shares * (MEANS + a * VARIANCES * offset / spread)).sum(-1)


def sample(sampler, noise):
    def denoise(noisy, position):
        level = sampler.process.level(position)
        return exact(noisy, level.a, level.b)

    return deque(sampler.trajectory(denoise, noise), 1)[0].clean


# What a perfect network of each kind answers, written as in the papers and not through `Level`.


def noise_in(noisy, sigma, a=1.0):
    return (noisy - a * exact(noisy, a, a * sigma)) / (a * sigma)


def scaled_noise_in(noisy, sigma):
    return noise_in(noisy, sigma, 1 / math.hypot(1, sigma))


def edm_output(noisy, sigma):
    spread = math.hypot(sigma, 0.5)
    return (exact(noisy, 1, sigma) - 0.25 / spread**2 * noisy) / (0.5 * sigma / spread)


def velocity(noisy, time):
    return (noisy - exact(noisy, 1 - time, time)) / time


def peer(diffusers, process, method):
    """Return the scheduler, its sigma at each evaluation, the network that it expects, and its start's scale."""
    if process == "flow":
        if method == "euler":
            scheduler = diffusers.FlowMatchEulerDiscreteScheduler(shift=3.0)
            scheduler.set_timesteps(sigmas=[1 - index / STEPS for index in range(STEPS)])
        else:
            scheduler = diffusers.FlowMatchHeunDiscreteScheduler()
            scheduler.set_timesteps(STEPS)
        return scheduler, scheduler.sigmas[:-1], velocity, 1
    if process == "edm" and method != "heun":
        kind = diffusers.EDMEulerScheduler if method == "euler" else diffusers.EDMDPMSolverMultistepScheduler
        scheduler = kind() if method == "euler" else kind(lower_order_final=False)
        scheduler.set_timesteps(STEPS)
        return scheduler, scheduler.sigmas[:-1], edm_output, scheduler.init_noise_sigma
    if method == "heun":
        scheduler = diffusers.HeunDiscreteScheduler(beta_start=1e-4, beta_end=0.02, use_karras_sigmas=True)
        scheduler.set_timesteps(STEPS)
        if process == "edm":  # it has no Heun class, so this one gets the levels of its Euler class
            scheduler.sigmas = peer(diffusers, "edm", "euler")[0].sigmas.repeat_interleave(2)[1:-1]
        return scheduler, scheduler.sigmas[:-1], noise_in, math.hypot(1, scheduler.sigmas[0])
    if method == "dpmpp_2m":
        scheduler = diffusers.DPMSolverMultistepScheduler(
            lower_order_final=False, timestep_spacing="trailing"
        )
    else:
        scheduler = diffusers.DDIMScheduler(clip_sample=False, timestep_spacing="trailing")
    scheduler.set_timesteps(STEPS)
    return (
        scheduler,
        (1 / scheduler.alphas_cumprod[scheduler.timesteps].double() - 1).sqrt(),
        scaled_noise_in,
        1,
    )


@pytest.mark.parametrize(
    ("process", "method"),
    [(process, method) for process in ("ddpm", "edm", "flow") for method in ("euler", "heun")]
    + [("ddpm", "ddim"), ("ddpm", "dpmpp_2m"), ("edm", "dpmpp_2m")],
)
def test_a_sampler_matches_its_diffusers_scheduler(process, method):
    scheduler, sigmas, network, scale = peer(pytest.importorskip("diffusers"), process, method)
    start = torch.linspace(-2.5, 2.5, 16).view(1, 1, 4, 4)
    theirs = scale * start
    for time, sigma in zip(scheduler.timesteps, sigmas.tolist(), strict=True):
        theirs = scheduler.step(network(theirs, sigma).float(), time, theirs).prev_sample
    shifted = (process, method) == ("flow", "euler")
    sampler = Sampler(RectifiedFlow(shift=3) if shifted else PROCESSES[process], method, STEPS, clip=False)
    levels = list(dict.fromkeys(sigmas.tolist()))
    if process == "edm" or shifted:  # here the grids are the same
        assert sampler.times == pytest.approx(levels, rel=1e-5)
    else:
        sampler.times = levels if process == "flow" else list(map(sampler.process.position_of, levels))
    gap = (sample(sampler, start.double) - theirs).abs().max()
    print(f"{process} {method}: {gap:.1e}")
    assert gap < 1e-5


@pytest.mark.parametrize("process", PROCESSES)
@pytest.mark.parametrize(
    ("method", "steps", "repeats"),
    [("euler", 400, 1), ("heun", 50, 1), ("dpmpp_2m", 100, 1), ("ddpm", 1000, 1), ("heun", 60, 2)],
)
def test_a_sampler_recovers_the_mixture(process, method, steps, repeats):
    generator = torch.Generator().manual_seed(0)
    sampler = Sampler(PROCESSES[process], method, steps, clip=False)
    count = 4000
    # The normal's quantiles have no sampling error, so only fresh noise needs the wider tolerance.
    first = [torch.special.ndtri((torch.arange(count, dtype=torch.float64) + 0.5) / count)]
    samples = sample(
        sampler.for_editing(1, repeats),
        lambda: first.pop() if first else torch.randn(count, generator=generator),
    )
    parts = samples[samples < -0.2], samples[samples >= -0.2]
    is_random = method == "ddpm" or repeats > 1
    print(process, method, repeats, len(parts[0]) / count, [float(part.var()) for part in parts])
    assert len(parts[0]) / count == pytest.approx(0.3, abs=0.025 if is_random else 0.005)
    assert [part.mean() for part in parts] == pytest.approx(MEANS.tolist(), abs=0.01)
    assert [part.var() for part in parts] == pytest.approx(
        VARIANCES.tolist(), rel=0.15 if is_random else 0.06
    )


def test_edm_has_the_papers_levels_and_preconditioning():
    sampler = Sampler(EDM(), "heun")
    assert len(sampler.times) == 18
    assert sampler.times[:3] + sampler.times[-2:] == pytest.approx(
        [80, 57.586, 40.786, 0.007528, 0.002], rel=1e-4
    )
    scheduler = pytest.importorskip("diffusers").EDMEulerScheduler(sigma_data=0.7)
    sigma = torch.tensor([0.01, 1, 50]).view(3, 1, 1, 1)
    level = EDM(0.7).level(sigma)
    image, noise = torch.randn(2, 3, 1, 2, 2, generator=torch.Generator().manual_seed(0))
    noisy = level.add_noise(image, noise)
    torch.testing.assert_close(level.input_scale * noisy, scheduler.precondition_inputs(noisy, sigma))
    torch.testing.assert_close(level.time, scheduler.precondition_noise(sigma))
    torch.testing.assert_close(
        scheduler.precondition_outputs(noisy, level.target(image, noise), sigma), image
    )


@pytest.mark.parametrize(
    ("process", "expected"), [(EDM(), (-1.2, 1.2)), (RectifiedFlow(), (0, 1)), (EDM(0.5, [0.4, 2]), (0.4, 2))]
)
def test_training_draws_a_normal_log_sigma(process, expected):
    level = process.training_level((torch.arange(5000) + 0.5) / 5000)
    log_sigma = (level.b / level.a).log()
    assert (log_sigma.mean(), log_sigma.std()) == pytest.approx(expected, abs=0.01)


@pytest.mark.parametrize("process", [*PROCESSES.values(), RectifiedFlow(noise_draw="uniform")])
def test_the_extreme_draws_give_finite_targets_and_weights(process):
    level = process.training_level(torch.tensor([0.0, 1.0]))
    values = (level.time, level.target(torch.ones(1), torch.ones(1)), level.min_snr_weight(math.inf))
    assert all(each.isfinite().all() for each in values)


@pytest.mark.parametrize("process", PROCESSES)
def test_heun_takes_two_evaluations_a_step_but_for_the_last(process):
    for steps in (1, 2, 8):
        calls = []
        sampler = Sampler(PROCESSES[process], "heun", steps)
        states = list(
            sampler.trajectory(
                lambda noisy, at, calls=calls: calls.append(at) or noisy.sin(), torch.ones(1).clone
            )
        )
        assert len(calls) == 2 * steps - 1 and states[-1].clean.isfinite()
