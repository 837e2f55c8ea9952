import pytest
import torch

from taskzoo.models.cpu import convolution, weight_gradient


@pytest.mark.parametrize(
    "options", [{"padding": 1}, {"stride": 2, "bias": False}, {"stride": 2, "padding": 1}]
)
@pytest.mark.parametrize(("kernel", "width"), [(3, 12), (3, 31), ((1, 5), 47), ((5, 1), 12)])
def test_gradients_equal_pytorchs(options, kernel, width, monkeypatch):
    monkeypatch.setattr(weight_gradient, "SLOW_WEIGHT_GRADIENT", True)
    torch.manual_seed(0)
    conv = convolution.Conv2d(64, 5, kernel, **options)
    x = torch.randn(2, 64, 9, width).contiguous(memory_format=torch.channels_last).requires_grad_()
    ours, theirs = conv(x), torch.nn.Conv2d.forward(conv, x)
    assert type(ours.grad_fn) is not type(theirs.grad_fn) and torch.equal(ours, theirs)
    gradients = (
        torch.autograd.grad(each.relu_().square().mean(), [x, *conv.parameters()]) for each in (ours, theirs)
    )
    torch.testing.assert_close(*gradients)


def test_autocast_gives_pytorchs_output_and_gradients():
    torch.manual_seed(0)
    conv = convolution.Conv2d(8, 5, 3, padding=1)
    x = torch.randn(2, 8, 9, 7).contiguous(memory_format=torch.channels_last).requires_grad_()
    with torch.autocast("cpu", torch.bfloat16):
        ours, theirs = conv(x), torch.nn.Conv2d.forward(conv, x)
    torch.testing.assert_close(ours, theirs)
    found, wanted = (
        torch.autograd.grad(each.float().square().sum(), [x, *conv.parameters()]) for each in (ours, theirs)
    )
    torch.testing.assert_close(found, wanted)
    assert found[1].is_contiguous()  # as the weight is: fused optimizers pair them by address
