"""`compile=auto` survives any failure to compile, and says so."""

import copy

import pytest
import torch
import yaml
from torch import nn
from torch._dynamo.backends.common import aot_autograd

from taskzoo.engine import blocks
from tests.runs import distance

#: Has the compiler fail on a graph of more than ten nodes, after a trial that it passed.
BROKEN_COMPILER = """
import functools, torch
from taskzoo.engine import blocks
from taskzoo.engine.fast import trial
def backend(graph, _inputs, **_):
    if len(graph.graph.nodes) > 10:
        raise OSError("the compiler broke")
    return graph.forward
torch.compile = functools.partial(torch.compile, backend=backend)
blocks.missing_compiler = lambda _: None
trial.is_long = trial.compiling_helps = lambda *_: True
trial.verdicts.remembered = lambda *_, **__: {"gain": 2.0}
"""
SHORT = (
    "task=sr",
    "preset=tiny",
    "trainer.accelerator=cpu",
    "trainer.max_steps=2",
    "trainer.limit_val_batches=1",
)


@pytest.fixture(scope="module")
def uncompiled(cli, tmp_path_factory):
    return cli.run("train", *SHORT, "compile=false", f"run_dir={tmp_path_factory.mktemp('eager')}").run_dir


def test_auto_goes_on_uncompiled_and_records_that(uncompiled, cli, tmp_path):
    done = cli.run("train", *SHORT, f"run_dir={tmp_path}", patch=BROKEN_COMPILER)
    (warning,) = [line for line in done.output.splitlines() if "running uncompiled" in line]
    assert "SwinBlock did not compile" in warning
    assert yaml.safe_load((tmp_path / "config.yaml").read_text())["compile"] is False
    assert distance(tmp_path, uncompiled) == 0


def test_compile_true_stops_with_the_cause(cli, tmp_path):
    message = cli.fails("train", *SHORT, "compile=true", f"run_dir={tmp_path}", patch=BROKEN_COMPILER)
    assert "the compiler broke" in message and "compile=false" in message


def test_a_missing_python_header_is_named(monkeypatch, tmp_path):
    def broken(_function):
        raise RuntimeError("gcc returned non-zero exit status 1")

    monkeypatch.setattr(torch, "compile", broken)
    monkeypatch.setattr(blocks, "missing_compiler", lambda _: None)
    monkeypatch.setattr(blocks.sysconfig, "get_path", lambda _: tmp_path)
    assert "python3-dev" in blocks.compiling_obstacle("cpu")


class Block(nn.Linear):
    def forward(self, features):
        return super().forward(features).sin().cos()


@pytest.fixture
def no_backward_compiler(monkeypatch):
    def broken(*_):
        raise OSError("no backward kernel")

    backend = aot_autograd(fw_compiler=lambda graph, _: graph, bw_compiler=broken)
    real = torch.compile
    monkeypatch.setattr(
        torch, "compile", lambda function, **options: real(function, backend=backend, **options)
    )
    yield
    torch.compiler.reset()


@pytest.mark.parametrize("checkpointed", [False, True])
def test_a_backward_pass_that_does_not_compile_is_survived(checkpointed, no_backward_compiler):
    eager = Block(3, 3)
    wrapped = copy.deepcopy(eager)
    causes = []
    blocks.wrap_blocks(wrapped, True, checkpointed, causes.append)
    for model in (eager, wrapped, eager, wrapped):
        model(torch.ones(2, 3)).sum().backward()
    assert torch.equal(wrapped.weight.grad, eager.weight.grad)
    assert len(causes) == 1 and "no backward kernel" in causes[0]


def test_a_mistake_in_a_block_is_not_blamed_on_the_compiler(no_backward_compiler):
    causes = []
    blocks.wrap_blocks(block := Block(3, 3), True, False, causes.append)
    with pytest.raises(RuntimeError, match="cannot be multiplied"):
        block(torch.ones(2, 4))
    assert causes == []
