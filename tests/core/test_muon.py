"""Muon against torch's own Muon and AdamW, and against a singular value decomposition."""

import copy

import pytest
import torch

from taskzoo.core.muon import Muon, orthogonalise
from taskzoo.core.step.gradients import clip_gradients, step_if_finite

SHAPES = [(24, 16), (24, 16), (16, 40), (16, 4, 3, 3), (20,), (15, 5, 3, 3), (32, 1, 3, 3), ()]


def fresh():
    torch.manual_seed(0)
    parameters = [torch.randn(shape) for shape in SHAPES]
    parameters[3] = parameters[3].contiguous(memory_format=torch.channels_last)
    return [each.requires_grad_() for each in parameters]


def run(optimizers, parameters, steps, spoilt=None):
    for step in steps:
        torch.manual_seed(step)
        for each in parameters:
            each.grad = torch.empty_like(each).copy_(torch.randn(each.shape))
        if step == spoilt:
            parameters[0].grad[0, 0] = torch.nan
        for optimizer in optimizers:
            step_if_finite(optimizer, clip_gradients(optimizer, None))


@pytest.mark.parametrize("shape", [(3, 16, 40), (3, 40, 16)])
def test_singular_vectors_stay_and_their_values_come_near_one(shape):
    torch.manual_seed(0)
    matrices = torch.randn(shape) * torch.tensor([1e-4, 1, 1e4])[:, None, None]
    left, _, right = torch.linalg.svd(matrices, full_matrices=False)
    core = left.mT @ orthogonalise(matrices, 5) @ right.mT
    values = core.diagonal(dim1=1, dim2=2)
    assert values.min() > 0.65 and values.max() < 1.25
    torch.testing.assert_close(core, values.diag_embed(), atol=1e-4, rtol=0)
    assert not orthogonalise(torch.zeros(shape), 5).any()


def test_matrices_and_kernels_step_as_in_torchs_muon_and_the_rest_as_in_adamw():
    ours, start, theirs = fresh(), fresh(), fresh()
    theirs[3] = theirs[3].detach().flatten(1).requires_grad_()
    run([Muon(ours, 0.05, weight_decay=0.1, scale=0.2)], ours, range(5))
    peers = [
        torch.optim.Muon(theirs[:4], 0.05, weight_decay=0.1, momentum=0.9, adjust_lr_fn="match_rms_adamw"),
        torch.optim.AdamW(theirs[4:], 0.05, weight_decay=0.1),
    ]
    run(peers, theirs, range(5))
    for number, (mine, first, peer) in enumerate(zip(ours, start, theirs, strict=True)):
        error = (mine - peer.view(mine.shape)).norm() / (mine - first).norm()
        assert error < (0.03 if number < 4 else 1e-5)  # torch iterates in bfloat16


def test_a_gradient_that_is_not_finite_and_a_reload_change_nothing():
    whole, parts = fresh(), fresh()
    run([Muon(whole, 0.05, weight_decay=0.1)], whole, [1, 2, 4])
    run([first := Muon(parts, 0.05, weight_decay=0.1)], parts, [1, 2, 3], spoilt=3)
    second = Muon(parts, 0.05, weight_decay=0.1)
    second.load_state_dict(copy.deepcopy(first.state_dict()))
    run([second], parts, [4])
    torch.testing.assert_close(parts, whole, atol=0, rtol=0)
