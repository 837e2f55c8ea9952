import numpy as np
import pytest
import torch
from torch.distributions import Laplace

from taskzoo.losses.flow import mixture_loss
from taskzoo.losses.unsupervised_flow import VISIBILITIES, Census, smoothness
from taskzoo.metrics.flow import photometric_error
from tests.flow_files import texture


def constant(x, y, size=(20, 24)):
    return torch.tensor([x, y], dtype=torch.float32)[None, :, None, None].repeat(1, 1, *size)


def moved_frames():
    first = torch.from_numpy(texture(20, 24)).permute(2, 0, 1)[None]
    return first, first.roll((1, 2), (2, 3))


def test_census_is_the_papers_formula_pixel_by_pixel():
    first, second = np.random.RandomState(0).rand(2, 9, 10) / 50
    visible = np.random.RandomState(1).rand(9, 10)
    costs = np.zeros((3, 4))
    for y, x in np.ndindex(3, 4):
        steps = [255 * (image[y : y + 7, x : x + 7] - image[y + 3, x + 3]) for image in (first, second)]
        squares = np.subtract(*(step / np.sqrt(0.81 + step**2) for step in steps)) ** 2
        costs[y, x] = ((squares / (0.1 + squares)).sum() + 0.01) ** 0.4
    first, second, weights = (
        torch.tensor(each, dtype=torch.float32)[None, None] for each in (first, second, visible)
    )
    found = Census(first, second)(constant(0, 0, (9, 10)), weights)
    assert float(found) == pytest.approx(np.average(costs, weights=visible[3:-3, 3:-3]), rel=1e-4)


def test_census_leads_to_the_true_flow_whatever_the_brightness():
    first, second = moved_frames()
    census = Census(first, second + 0.2)
    visible = torch.zeros(1, 1, 20, 24)
    visible[..., :15, :18] = 1  # where no window reaches the pixels that rolled round
    assert float(census(constant(2, 1), visible)) == pytest.approx(0.01**0.4, abs=1e-3)
    shift = torch.tensor([1.6, 1.3], requires_grad=True)
    census(shift[None, :, None, None].expand(1, 2, 20, 24), visible).backward()
    assert shift.grad[0] < 0 < shift.grad[1]


def test_smoothness_forgives_edges_of_the_image_and_at_order_2_a_steady_change():
    flat = torch.zeros(1, 3, 16, 16)
    ramp = constant(0, 0, (16, 16))
    ramp[:, 0] = 0.5 * torch.arange(16)
    assert float(smoothness(ramp, flat, 1)) == pytest.approx(
        0.5 / 4, abs=1e-3
    )  # one component along one axis
    assert float(smoothness(ramp, flat, 2)) == pytest.approx(1e-3)
    step = (ramp >= 4).float()
    assert smoothness(step, step[:, :1], 1) < 1e-3 < 0.02 < smoothness(step, flat, 1)
    assert smoothness(ramp[..., :3, :3], flat[..., :3, :3], 2) == 0


@pytest.mark.parametrize("method", ["splat", "consistency"])
def test_what_a_moving_square_covers_is_hidden(method):
    forward = constant(0, 0)
    backward = constant(0, 0)
    forward[:, 0, 5:10, 5:10] = 3
    backward[:, 0, 5:10, 8:13] = -3
    wanted = torch.ones(1, 1, 20, 24)
    wanted[..., 5:10, 10:13] = 0
    torch.testing.assert_close(VISIBILITIES[method](forward, backward), wanted)


def test_photometric_error_cannot_be_escaped_by_leaving_the_frame():
    first, second = moved_frames()
    observed = torch.zeros(1, 20, 24, dtype=torch.bool)
    observed[:, :-1, :-2] = True
    still, true, away = (
        photometric_error(constant(*flow), first, second, observed) for flow in ((0, 0), (2, 1), (99, 0))
    )
    assert float(still) == pytest.approx(float((first - second).abs()[..., :-1, :-2].mean()), rel=1e-4)
    assert true < 1e-6 and away > still


def test_mixture_loss_is_a_likelihood_over_known_pixels_and_survives_extremes():
    torch.manual_seed(0)
    flow, mixture = torch.randn(2, 1, 2, 4, 4)
    mixture = mixture.abs()
    truth = torch.zeros(1, 2, 4, 4)
    valid = torch.rand(1, 4, 4) < 0.5
    share = mixture[:, :1].sigmoid()
    wide, narrow = (Laplace(0, scale).log_prob(flow).exp() for scale in (mixture[:, 1:].exp(), 1))
    wanted = -(share * wide + (1 - share) * narrow).log()[:, :, valid[0]].mean()
    truth[:, :, ~valid[0]] = torch.nan
    torch.testing.assert_close(mixture_loss([flow] * 2, [mixture] * 2, truth, valid, gamma=0.5), 1.5 * wanted)
    assert mixture_loss(
        [1e4 * flow], [mixture * torch.tensor([1e3, 0])[:, None, None]], truth, valid
    ).isfinite()
    assert mixture_loss([flow], [mixture], truth, valid & False) == 0
