import torch

from taskzoo.core.tracing import is_exporting


class Reporter(torch.nn.Module):
    def forward(self, zero):
        return zero + int(is_exporting())


def test_exporting_is_told_from_compiling():
    zero = torch.zeros(1)
    assert Reporter()(zero) == 0
    assert torch.compile(Reporter(), backend="eager", fullgraph=True)(zero) == 0
    assert torch.export.export(Reporter(), (zero,)).module()(zero) == 1
