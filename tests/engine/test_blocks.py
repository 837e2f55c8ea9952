import copy

import pytest
import torch

from taskzoo.engine import blocks
from taskzoo.models.swinir import SwinIR


def test_frozen_blocks_are_compiled_too_with_options_that_torch_knows(monkeypatch):
    requests = []
    monkeypatch.setattr(torch, "compile", lambda forward, **given: requests.append(given["options"]))
    model, frozen = (SwinIR(width=4, depths=[depth], heads=1, window=4) for depth in (1, 2))
    blocks.wrap_blocks(model, True, False, accelerator="cuda", frozen=[frozen, torch.nn.ReLU()])
    assert len(requests) == len([*model.blocks(), *frozen.blocks()])
    assert requests[0].keys() <= set(torch._inductor.list_options())


@pytest.mark.slow
@pytest.mark.parametrize("checkpointed", [False, True])
def test_compiled_swinir_has_the_eager_gradients_in_bf16(checkpointed):
    """This is what `compile=auto` runs on a CPU, with backward passes of our own inside the graph."""
    torch.manual_seed(0)
    eager = SwinIR(width=20, depths=[2], heads=2, window=4, drop_path=0)
    for parameter in eager.parameters():
        parameter.data.add_(0.1 * torch.randn_like(parameter))
    compiled, images = copy.deepcopy(eager), torch.rand(2, 3, 12, 16)
    blocks.wrap_blocks(compiled, compile_them=True, checkpoint_them=checkpointed)
    for model in (eager, compiled):
        with torch.autocast("cpu", torch.bfloat16):
            model(images).square().mean().backward()
    for (name, wanted), found in zip(eager.named_parameters(), compiled.parameters(), strict=True):
        assert (found.grad - wanted.grad).norm() < 0.05 * wanted.grad.norm(), name
