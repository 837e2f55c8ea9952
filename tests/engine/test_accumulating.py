"""Gradients add up over micro-batches."""

import torch

from taskzoo.core.step.gradients import summed_at_once


def test_summing_at_once_is_autograds_sum_also_for_parameters_that_a_pass_leaves_out():
    torch.manual_seed(0)
    inputs = torch.randn(3, 5)
    ours, theirs = ([torch.ones(5, requires_grad=True) for _ in range(4)] for _ in range(2))
    for row, used in zip(inputs, [(0, 1), (0, 2), (0, 1, 2)], strict=True):
        with summed_at_once(ours):
            sum(ours[index] @ row for index in used).backward()
        sum(theirs[index] @ row for index in used).backward()
        torch.testing.assert_close(
            [each.grad for each in ours], [each.grad for each in theirs], atol=0, rtol=0
        )
