import numpy as np
import pytest
import torch
from torch.optim import lr_scheduler as peers

from taskzoo.core import schedules
from taskzoo.errors import UserError

STEPS = 40


def optimizer():
    return torch.optim.Adam([torch.nn.Parameter(torch.zeros(1))], lr=1.0)


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        (schedules.StepDecay("2ep", 0.5), lambda each: peers.StepLR(each, 10, 0.5)),
        (
            schedules.MultiStepDecay([3, "1ep", "50%"], 0.3),
            lambda each: peers.MultiStepLR(each, [3, 5, 20], 0.3),
        ),
        (schedules.Cosine(0.1), lambda each: peers.CosineAnnealingLR(each, STEPS, 0.1)),
        (schedules.OneCycle(0.9), lambda each: peers.OneCycleLR(each, 1.0, STEPS, pct_start=0.9)),
        (
            schedules.OneCycle(0.05, "linear"),
            lambda each: peers.OneCycleLR(each, 1.0, STEPS, pct_start=0.05, anneal_strategy="linear"),
        ),
        (schedules.Schedule(warmup=8, warmup_start=0.2), lambda each: peers.LinearLR(each, 0.2, 1.0, 8)),
    ],
)
def test_schedules_equal_torchs(ours, theirs):
    ours.bind(STEPS, steps_per_epoch=5)
    peer = theirs(adam := optimizer())
    for step in range(STEPS):
        assert ours.factor(step) == pytest.approx(adam.param_groups[0]["lr"])
        assert (ours.momentum(step) or 0.9) == pytest.approx(adam.param_groups[0]["betas"][0])
        adam.step()
        peer.step()


@pytest.mark.parametrize("mode", ["min", "max"])
def test_plateau_equals_torchs_across_a_resume(mode):
    settings = {"mode": mode, "patience": 2, "cooldown": 1, "threshold": 0.01}
    ours, peer = (
        schedules.Plateau(gamma=0.5, **settings),
        peers.ReduceLROnPlateau(adam := optimizer(), factor=0.5, **settings),
    )
    for step, value in enumerate(np.random.default_rng(0).uniform(1, 2, STEPS), start=1):
        ours.observe({"loss": value}, step)
        peer.step(value)
        state, ours = ours.state_dict(), schedules.Plateau(gamma=0.5, **settings)
        ours.load_state_dict(state)
        assert ours.factor(step) == pytest.approx(adam.param_groups[0]["lr"])
    assert ours.factor(STEPS) < 0.1


def test_the_main_schedule_starts_after_the_warm_up():
    schedule = schedules.StepDecay(2, 0.5, warmup=4, warmup_shape="cosine", warmup_start=0.0)
    schedule.bind(10, 1)
    assert [schedule.factor(step) for step in (0, 2, 4, 5, 6)] == pytest.approx([0, 0.5, 1, 1, 0.5])


@pytest.mark.parametrize(
    ("length", "steps"), [(7, 7), (1e4, 10_000), ("3ep", 30), ("0.25 epochs", 3), (0.5, 5)]
)
def test_lengths(length, steps):
    assert schedules.to_steps("key", length, 10) == steps


@pytest.mark.parametrize("length", [-1, 2.5, "soon"])
def test_what_is_no_length(length):
    with pytest.raises(UserError, match="key="):
        schedules.to_steps("key", length, 10)
