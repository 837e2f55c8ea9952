import pytest
import torch

from taskzoo.losses.flow import DISTANCES, multiscale_loss, sequence_loss

SIDES = {sequence_loss: [64] * 3, multiscale_loss: [16, 8, 4, 2, 1]}
each_loss = pytest.mark.parametrize("loss", SIDES)
each_distance = pytest.mark.parametrize("distance", DISTANCES.values())


def outputs(loss, batch):
    return [torch.randn(batch, 2, side, side, requires_grad=True) for side in SIDES[loss]]


@each_loss
@each_distance
@pytest.mark.parametrize("blank, valid", [(1e9, False), (torch.nan, True), (torch.inf, True)])
def test_a_wholly_masked_sample_has_zero_gradient(loss, distance, blank, valid):
    flows, truth = outputs(loss, 2), torch.randn(2, 2, 64, 64)
    mask = torch.ones(2, 64, 64, dtype=bool)
    truth[1], mask[1] = blank, valid
    both = loss(flows, truth, mask, distance)
    both.backward()
    alone = loss([flow[:1] for flow in flows], truth[:1], mask[:1], distance)
    torch.testing.assert_close(both, alone / 2)
    assert all(flow.grad[0].isfinite().all() and flow.grad[0].any() for flow in flows)
    assert not any(flow.grad[1].any() for flow in flows)


@each_loss
@each_distance
def test_sparse_truth_is_not_blended_with_its_gaps(loss, distance):
    valid = torch.rand(1, 64, 64, generator=torch.Generator().manual_seed(0)) < 0.3
    truth = torch.where(valid[:, None], 5.0, -99.0).expand(1, 2, 64, 64)
    flows = [torch.full_like(flow, 5.0, requires_grad=True) for flow in outputs(loss, 1)]
    perfect = loss(flows, truth, valid, distance)
    perfect.backward()
    assert perfect < 1e-3 and all(flow.grad.isfinite().all() for flow in flows)
    assert loss([flow + 1 for flow in flows], truth, valid, distance) > 0.1


def test_long_flow_is_cut_off_but_counts_in_the_divisor():
    truth = torch.tensor([[3.0, 120.0], [4.0, 160.0]]).view(1, 2, 1, 2)
    flows, valid = [torch.zeros_like(truth)] * 2, torch.ones(1, 1, 2, dtype=bool)
    assert sequence_loss(flows, truth, valid, max_flow=200) == pytest.approx(1.8 * 7 / 4)
    assert sequence_loss(flows, truth, valid, max_flow=None) == pytest.approx(1.8 * 287 / 4)
