import pytest
import torch

from taskzoo.models.cpu import weight_gradient


@pytest.mark.parametrize(
    "options", [{"padding": 1}, {"stride": 2, "bias": False}, {"stride": 2, "padding": 1}]
)
@pytest.mark.parametrize(("kernel", "width"), [(3, 12), (3, 31), ((1, 5), 47), ((5, 1), 12)])
def test_gradients_equal_pytorchs(options, kernel, width, monkeypatch):
    monkeypatch.setattr(weight_gradient, "SLOW_WEIGHT_GRADIENT", True)
    torch.manual_seed(0)
    conv = weight_gradient.Conv2d(64, 5, kernel, **options)
    x = torch.randn(2, 64, 9, width).contiguous(memory_format=torch.channels_last).requires_grad_()
    ours, theirs = conv(x), torch.nn.Conv2d.forward(conv, x)
    assert type(ours.grad_fn) is not type(theirs.grad_fn) and torch.equal(ours, theirs)
    gradients = (
        torch.autograd.grad(each.relu_().square().mean(), [x, *conv.parameters()]) for each in (ours, theirs)
    )
    torch.testing.assert_close(*gradients)
