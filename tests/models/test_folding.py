import pytest
import torch
from torch import nn

from taskzoo.models.folding import conv_norm


@pytest.mark.parametrize("options", [{}, {"bias": False, "stride": 2}, {"groups": 2, "dilation": 2}])
def test_folds_only_where_frozen_and_gives_the_same_values_and_gradients(options):
    torch.manual_seed(0)
    conv, norm = nn.Conv2d(4, 6, 3, padding=1, **options), nn.BatchNorm2d(6).eval()
    for tensor in (norm.weight, norm.bias, norm.running_mean, norm.running_var):
        tensor.data.uniform_(0.5, 2)
    x, calls = torch.randn(2, 4, 16, 16, requires_grad=True), []
    expected = norm(conv(x))
    norm.register_forward_hook(lambda *_: calls.append(1))

    conv_norm(conv, norm, x)
    assert len(calls) == 1
    folded = conv_norm(conv.requires_grad_(False), norm.requires_grad_(False), x)
    assert len(calls) == 1
    torch.testing.assert_close(folded, expected)
    torch.testing.assert_close(*(torch.autograd.grad(each.square().mean(), x) for each in (folded, expected)))
    conv_norm(conv, norm.train(), x)
    assert len(calls) == 2
