import copy

import pytest
import torch

from taskzoo.engine import blocks
from taskzoo.engine.distributed.strategies import strategy_class
from taskzoo.errors import UserError
from taskzoo.models.swinir import SwinIR
from tests.configs import settings_of


def choose(task, *arguments, accelerator="cpu", precision="bf16", steps=2000):
    settings = settings_of(f"task={task}", "preset=full", *arguments)
    shards_weights = strategy_class(settings).shards_weights(settings)
    return blocks.choose_compile(settings, accelerator, precision, steps, shards_weights)


@pytest.mark.parametrize(
    ("arguments", "options", "compiles"),
    [
        ("sr", {}, True),
        ("sr", {"steps": 1999}, False),
        ("sr preset=demo", {}, False),
        ("sr", {"precision": "32"}, False),
        ("keypoints", {}, False),
        ("keypoints compile=true", {"steps": 1}, True),
        ("keypoints", {"precision": "32", "accelerator": "cuda"}, True),
        ("keypoints compile=false", {"accelerator": "cuda"}, False),
        ("keypoints strategy=deepspeed strategy.stage=3", {"accelerator": "cuda"}, False),
    ],
)
def test_compiling_is_chosen_where_it_pays(arguments, options, compiles, monkeypatch):
    monkeypatch.setattr(blocks, "compiling_obstacle", lambda _: None)
    assert choose(*arguments.split(), **options) is compiles


def test_a_missing_compiler_is_reported(monkeypatch, caplog):
    monkeypatch.setattr(blocks, "missing_compiler", lambda _: "a C++ compiler")
    with pytest.raises(UserError, match="compile=false"):
        choose("sr", "compile=true")
    with caplog.at_level("INFO", blocks.log.name):
        assert not choose("sr")
    assert "running uncompiled" in caplog.text


@pytest.mark.parametrize(
    ("arguments", "accelerator", "obstacle"),
    [
        ([], "cpu", "without an NVIDIA GPU"),
        (["strategy=deepspeed"], "cuda", "with strategy=deepspeed"),
        (["activation_checkpointing=true"], "cuda", "with activation_checkpointing=true"),
    ],
)
def test_graphs_are_refused_where_they_cannot_work(arguments, accelerator, obstacle):
    with pytest.raises(UserError, match=f"compile=graphs cannot work {obstacle}"):
        choose("sr", "compile=graphs", *arguments, accelerator=accelerator)


@pytest.mark.parametrize("asked", ["auto", "graphs"])
def test_only_graphs_asks_torch_for_cuda_graphs_and_frozen_blocks_follow(asked, monkeypatch):
    requests = []
    monkeypatch.setattr(blocks, "compiling_obstacle", lambda _: None)
    monkeypatch.setattr(torch, "compile", lambda forward, **given: requests.append(given["options"]))
    model, frozen = (SwinIR(width=4, depths=[depth], heads=1, window=4) for depth in (1, 2))
    chosen = choose("sr", f"compile={asked}", accelerator="cuda")
    blocks.wrap_blocks(model, chosen, False, accelerator="cuda", frozen=[frozen, torch.nn.ReLU()])
    assert len(requests) == len([*model.blocks(), *frozen.blocks()])
    assert {options["triton.cudagraphs"] for options in requests} == {asked == "graphs"}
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
