"""The constructors of the sr, flow and diffusion tasks refuse meaningless numbers by name."""

import math

import pytest
from torch import nn

from taskzoo.errors import UserError
from taskzoo.tasks.diffusion import Diffusion
from taskzoo.tasks.flow import OpticalFlow
from taskzoo.tasks.sr import SuperResolution


class AnyNetwork(nn.Module):
    def forward(self, first, second=None, labels=None):
        return first


KEYS = {
    SuperResolution: "scale channels",
    OpticalFlow: "channels iterations train_iterations gamma max_flow",
    Diffusion: "image_size channels timesteps min_snr label_dropout sampling_steps eta guidance preview_count "
    "metric_samples sigma_data shift strength repaints",
}


def build(task, **args):
    return task(AnyNetwork(), **{"channels": 3} | args)


@pytest.mark.parametrize(
    ("task", "key"), [(task, key) for task, keys in KEYS.items() for key in keys.split()]
)
def test_each_number_has_limits(task, key):
    may_be_infinite = key in ("max_flow", "min_snr")
    build(task, **{key: math.inf} if may_be_infinite else {})
    for value in [-1, 10**30, math.nan] + [math.inf] * (not may_be_infinite):
        with pytest.raises(UserError, match=f"task.{key}="):
            build(task, **{key: value})


@pytest.mark.parametrize("ends", [[1e-20, 0.02], [0.9, 0.99], [0.1, math.nan], [0.1]])
def test_betas_must_leave_both_noise_and_signal(ends):
    with pytest.raises(UserError, match="task.beta_range="):
        build(Diffusion, beta_range=ends)
