import copy

import pytest
import torch

from taskzoo.engine import blocks
from taskzoo.engine.config import tree
from taskzoo.errors import UserError
from taskzoo.models.swinir import SwinIR


def config_of(task, **changes):
    return tree.compose("train", {"task": task}) | {"preset": "full", "precision": "bf16"} | changes


@pytest.mark.parametrize(
    ("task", "changes", "accelerator", "steps", "compiles"),
    [
        ("sr", {}, "cpu", 2000, True),
        ("sr", {}, "cpu", 1999, False),
        ("sr", {"preset": "demo"}, "cpu", 2000, False),
        ("sr", {"precision": "32"}, "cpu", 2000, False),
        ("keypoints", {}, "cpu", 2000, False),
        ("keypoints", {"compile": True}, "cpu", 1, True),
        ("keypoints", {"precision": "32"}, "cuda", 2000, True),
        ("keypoints", {"compile": False}, "cuda", 2000, False),
        ("keypoints", {"strategy": {"stage": 3}}, "cuda", 2000, False),
    ],
)
def test_compiling_is_chosen_where_it_pays(task, changes, accelerator, steps, compiles, monkeypatch):
    monkeypatch.setattr(blocks, "missing_compiler", lambda _: None)
    assert blocks.choose_compile(config_of(task, **changes), accelerator, steps) is compiles


def test_a_missing_compiler_is_reported(monkeypatch, caplog):
    monkeypatch.setattr(blocks, "missing_compiler", lambda _: "a C++ compiler")
    with pytest.raises(UserError, match="compile=false"):
        blocks.choose_compile(config_of("sr", compile=True), "cpu", 2000)
    with caplog.at_level("INFO", blocks.log.name):
        assert not blocks.choose_compile(config_of("sr"), "cpu", 2000)
    assert "running uncompiled" in caplog.text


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
