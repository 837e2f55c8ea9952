"""A step with a non-finite gradient leaves no trace, under every optimizer."""

import pytest
import torch

from taskzoo.engine.config import tree
from taskzoo.engine.distributed.precision import step_if_finite
from taskzoo.engine.optimization import optimizer_factory
from tests.configs import settings_of


@pytest.fixture
def empty_tensors_hold_nan():
    torch.use_deterministic_algorithms(True)
    yield
    torch.use_deterministic_algorithms(False)


@pytest.mark.usefixtures("empty_tensors_hold_nan")
@pytest.mark.parametrize("name", tree.options("optimizer"))
def test_training_goes_on_as_if_it_had_not_happened(name):
    make = optimizer_factory(settings_of(f"optimizer={name}").optimizer)

    def weights_after(*gradients):
        weight = torch.nn.Parameter(torch.ones(3))
        optimizer = make([weight])
        for gradient in gradients:
            weight.grad = torch.tensor([1.0, -2.0, gradient])
            step_if_finite(optimizer, clip=1.0)
        return weight.detach()

    clean = weights_after(0.5, 3.0)
    assert (clean != 1).all()
    assert torch.equal(weights_after(torch.inf, 0.5, torch.nan, 3.0), clean)
