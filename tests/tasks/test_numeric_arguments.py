"""The constructors of the sr, flow and diffusion tasks refuse meaningless numbers by name."""

import inspect
import math
import typing

import pytest
from torch import nn

from taskzoo.datamodules.flow.winds import CONVERSIONS
from taskzoo.errors import UserError
from taskzoo.losses.flow import DISTANCES
from taskzoo.losses.unsupervised_flow import VISIBILITIES
from taskzoo.metrics.distances import NETWORKS
from taskzoo.models.style_encoder.network import INITIALISERS
from taskzoo.models.style_encoder.trunks import TRUNK_STARTS
from taskzoo.tasks.diffusion import Diffusion
from taskzoo.tasks.diffusion.sampling import USUAL_STEPS
from taskzoo.tasks.flow import OpticalFlow
from taskzoo.tasks.inversion import Inversion
from taskzoo.tasks.keypoints import Keypoints
from taskzoo.tasks.keypoints.outputs.writer import LABEL_FORMATS
from taskzoo.tasks.sr import SuperResolution


class AnyNetwork(nn.Module):
    def forward(self, first, second=None, labels=None):
        return first


KEYS = {
    SuperResolution: "scale channels",
    OpticalFlow: "channels iterations train_iterations gamma max_flow vector_step outlier_threshold min_correlation",
    Diffusion: "image_size channels timesteps min_snr label_dropout sampling_steps eta guidance preview_count "
    "metric_samples sigma_data shift strength repaints max_tokens repa_block "
    "scale condition_channels samples_per_input",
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


def choices(annotation):
    inner = typing.get_args(annotation)
    return (
        set(inner) if typing.get_origin(annotation) is typing.Literal else set().union(*map(choices, inner))
    )


@pytest.mark.parametrize(
    ("task", "key", "implemented"),
    [
        (OpticalFlow, "loss", ["auto", "mixture", "unsupervised", *DISTANCES]),
        (OpticalFlow, "visibility", VISIBILITIES),
        (OpticalFlow, "wind_conversion", CONVERSIONS),
        (Inversion, "init", ["none", *INITIALISERS]),
        (Inversion, "trunk_start", ["random", *TRUNK_STARTS]),
        (Keypoints, "output_formats", LABEL_FORMATS),
        (Diffusion, "sampler", USUAL_STEPS),
        (Diffusion, "metrics", NETWORKS),
    ],
)
def test_an_argument_offers_the_choices_that_are_implemented(task, key, implemented):
    assert choices(inspect.signature(task.__init__).parameters[key].annotation) == set(implemented)


@pytest.mark.parametrize("ends", [[1e-20, 0.02], [0.9, 0.99], [0.1, math.nan], [0.1]])
def test_betas_must_leave_both_noise_and_signal(ends):
    with pytest.raises(UserError, match=r"task.beta_range(\.1)?="):
        build(Diffusion, beta_range=ends)
