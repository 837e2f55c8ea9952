"""DeepSpeed refuses an optimizer of the user's own that steps otherwise on flat slices."""

import pytest
import torch

from taskzoo.engine.config.components import Component
from taskzoo.errors import UserError


class Elementwise(torch.optim.AdamW):
    pass


class Factored(torch.optim.Adafactor):
    pass


class ForMatrices(torch.optim.Muon):
    pass


class ByLayer(torch.optim.SGD):
    def step(self, closure=None):
        for weight in self.param_groups[0]["params"]:
            weight.grad /= weight.grad.norm()
        super().step(closure)


def test_an_own_optimizer_is_tried_on_slices():
    pytest.importorskip("deepspeed")
    from taskzoo.engine.distributed.deepspeed import _check_optimizer

    def check(kind):
        _check_optimizer(Component.of("optimizer", {"_target_": f"{__name__}.{kind.__name__}", "lr": 1e-3}))

    check(Elementwise)
    for kind in (Factored, ForMatrices, ByLayer):
        with pytest.raises(UserError, match="flattens the weights"):
            check(kind)
