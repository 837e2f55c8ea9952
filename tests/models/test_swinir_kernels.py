"""SwinIR's Triton kernels without a GPU: when they are launched, that they compile, and their interpreted results."""

import copy
import os
import subprocess
import sys
from functools import partial
from importlib import import_module
from pathlib import Path
from unittest import mock

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrizations
from torch.utils._python_dispatch import TorchDispatchMode

from benchmarks.swin_kernels import NETWORKS, network, results
from taskzoo.core.kernels import plain_float32
from taskzoo.core.protocols import HasKernels, offers
from taskzoo.engine.blocks import wrap_blocks
from taskzoo.engine.lora import add_adapters
from taskzoo.errors import UserError
from taskzoo.models.cuda import launching, swin_block, window_attention
from taskzoo.models.swinir import SwinIR
from tests.runs import ROOT

triton = pytest.importorskip("triton")

BLOCK = "block_kernels.forward"
ATTENTION = "window_kernels.forward"
#: What a program may use on sm_86, which has the least of the cards that are tested.
SHARED_BYTES = 99 * 1024


def replace_launching(monkeypatch, launch):
    monkeypatch.setattr(launching, "IS_INTERPRETED", True)
    monkeypatch.setattr(swin_block, "launch", launch)
    monkeypatch.setattr(window_attention, "launch", launch)


@pytest.fixture
def launched(monkeypatch):
    """Gives the names of the kernels that a model would launch on a GPU. None is run."""
    launch = mock.Mock()
    replace_launching(monkeypatch, launch)

    def names(model):
        launch.reset_mock()
        model(torch.rand(1, 3, 8, 8))
        return {call.args[0] for call in launch.call_args_list}

    return names


def switched_on(**arguments):
    model = network(**arguments)
    assert model.use_kernels(True)
    return model


@pytest.mark.parametrize(
    ("arguments", "kernel"),
    [
        ({}, BLOCK),
        ({"width": 63, "heads": 7, "mlp_ratio": 127 / 63}, BLOCK),
        ({"width": 64, "heads": 8, "mlp_ratio": 1}, ATTENTION),
        ({"width": 48, "heads": 3}, ATTENTION),
        ({"mlp_ratio": 128 / 60}, ATTENTION),
        ({"window": 7}, ATTENTION),
    ],
)
def test_the_switch_picks_the_kernels_that_fit_and_changes_no_key(launched, arguments, kernel):
    model = network(**arguments)
    keys = list(model.state_dict())
    assert offers(model, HasKernels) and not launched(model)
    assert model.use_kernels(True) and launched(model) == {kernel}
    assert list(model.state_dict()) == keys
    twin = copy.deepcopy(model)
    assert model.use_kernels(False) and not launched(model)
    assert launched(twin) == {kernel}


@pytest.mark.parametrize("arguments", [{"window": 16}, {"width": 65, "heads": 1}, {"depths": [0]}])
def test_some_networks_have_no_kernels(launched, arguments):
    model = network(**arguments)
    assert not model.use_kernels(True) and not launched(model)


def test_there_are_none_without_triton(monkeypatch):
    monkeypatch.setattr("taskzoo.models.swinir.network.HAS_TRITON", False)
    assert not network().use_kernels(True)


def test_a_cpu_takes_the_plain_path():
    plain, switched = (results(model, (1, 3, 8, 8)) for model in (network(), switched_on()))
    torch.testing.assert_close(switched, plain, rtol=0, atol=0)


@pytest.mark.parametrize("arguments", NETWORKS.values(), ids=NETWORKS)
def test_scores_never_use_them_and_half_precision_does(launched, arguments):
    model = switched_on(**arguments).eval()
    with torch.autocast("cpu", torch.bfloat16):
        assert launched(model)
        with plain_float32(torch.device("cpu")):
            assert not launched(model)


def test_gpu_attention_keeps_them_on(launched):
    model = network(gpu_attention="triton")
    assert not model.use_kernels(False) and launched(model) == {BLOCK}
    with pytest.raises(UserError, match="gpu_attention=torch"):
        SwinIR(depths=[1], window=16, gpu_attention="triton")


CHANGES = {
    "a replaced layer": lambda block: setattr(block, "norm1", nn.LayerNorm(60, eps=0.1)),
    "a parametrization": lambda block: parametrizations.spectral_norm(block.mlp.fc1),
    "a forward hook": lambda block: block.register_forward_hook(lambda *_: None),
    "a hook before": lambda block: block.attn.register_forward_pre_hook(lambda *_: None),
    "a backward hook": lambda block: block.mlp.register_full_backward_hook(lambda *_: None),
    "a layer's own forward": lambda block: setattr(block.mlp, "forward", partial(torch.sin)),
    "a block's own forward": lambda block: setattr(block, "forward", lambda tokens, *_: tokens),
}


@pytest.mark.parametrize("change", CHANGES.values(), ids=CHANGES)
def test_a_changed_block_takes_the_plain_path(launched, change):
    model = switched_on()
    change(model.blocks()[1])
    assert not launched(model) and not model.use_kernels(True)


def test_a_hook_on_all_modules_takes_the_plain_path(launched):
    model = switched_on()
    with nn.modules.module.register_module_forward_hook(lambda *_: None):
        assert not launched(model)
    assert launched(model)


@pytest.mark.slow
def test_lora_keeps_only_the_attention_kernel(launched):
    pytest.importorskip("peft")
    light, wide = (switched_on(**each) for each in NETWORKS.values())
    add_adapters(light, 2)
    add_adapters(wide, 2)
    assert not launched(light) and not light.use_kernels(True)
    assert launched(wide) == {ATTENTION}


def test_fused_blocks_pass_by_the_engines_wrappers(launched, monkeypatch):
    compiled = mock.Mock()
    monkeypatch.setattr(torch, "compile", lambda *_, **__: compiled)
    model = switched_on()
    wrap_blocks(model, compile_them=True, checkpoint_them=True)
    assert launched(model) == launched(copy.deepcopy(model)) == {BLOCK}
    assert not compiled.called


class Operations(TorchDispatchMode):
    """Keeps each operation's name and result."""

    def __init__(self):
        super().__init__()
        self.seen = []

    def __torch_dispatch__(self, operation, _types, args=(), kwargs=None):
        self.seen.append((operation.name(), operation(*args, **(kwargs or {}))))
        return self.seen[-1][1]


@pytest.mark.usefixtures("launched")
def test_a_block_saves_as_much_as_a_checkpoint_and_nothing_without_gradients():
    def saved_bytes(model):
        with Operations() as operations, torch.autocast("cpu", torch.bfloat16):
            model(torch.rand(1, 3, 8, 8))
        outputs = [result for name, result in operations.seen if name == "taskzoo::swin_block"]
        return [sum(each.nbytes for each in saved) for _, *saved in outputs]

    model = switched_on()
    assert saved_bytes(model) == [64 * (64 + 2) * 4] * 2
    with torch.no_grad():
        assert saved_bytes(model) == [0, 0]
    assert saved_bytes(model.requires_grad_(False)) == [0, 0]


@pytest.mark.usefixtures("launched")
def test_a_step_neither_reads_a_value_nor_makes_a_tensor_on_the_host():
    model = switched_on(drop_path=0.3)
    with Operations() as operations:
        model(torch.rand(2, 3, 9, 9)).sum().backward()
    names = {name for name, _ in operations.seen}
    assert "taskzoo::swin_block_backward" in names
    assert not names & {"aten::_local_scalar_dense", "aten::lift_fresh", "aten::nonzero"}


@pytest.mark.slow
@pytest.mark.usefixtures("launched")
@pytest.mark.parametrize("arguments", NETWORKS.values(), ids=NETWORKS)
def test_an_export_has_none_of_them(arguments):
    program = torch.export.export(switched_on(**arguments), (torch.rand(1, 3, 9, 9),))
    targets = {str(node.target) for node in program.graph.nodes}
    assert "aten.gelu.default" in targets and not any("taskzoo" in each for each in targets)


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32], ids=str)
@pytest.mark.parametrize("capability", [80, 86, 90])
def test_they_compile_as_they_are_launched_and_once_for_all_sizes(monkeypatch, capability, dtype):
    driver = mock.Mock()
    driver.get_current_target.return_value = triton.backends.compiler.GPUTarget("cuda", capability, 32)
    driver.get_current_device.return_value = capability  # Triton keeps a target for each device
    monkeypatch.setattr(triton.runtime.driver, "_active", driver)
    compiled = {}

    def compile_only(name, grid, *arguments, **options):
        file, function = name.split(".")
        kernel = getattr(import_module(f"taskzoo.models.cuda.{file}"), function)
        binary = kernel.warmup(*arguments, grid=grid, **options)
        compiled[binary.hash] = binary

    replace_launching(monkeypatch, compile_only)
    for shape in [(2, 3, 16, 32), (1, 3, 8, 8), (3, 3, 24, 8)]:
        results(switched_on(), shape, dtype)
    assert len(compiled) == 6  # two of the four differ by the shift
    with torch.no_grad(), torch.autocast("cpu", dtype, enabled=dtype != torch.float32):
        switched_on()(torch.rand(1, 3, 8, 8))
    results(switched_on(width=180), (2, 3, 16, 16), dtype)
    assert len(compiled) == 12
    for binary in compiled.values():
        assert f"sm_{capability}" in binary.asm["ptx"] and binary.asm["cubin"], binary.name
        assert binary.metadata.shared <= SHARED_BYTES, binary.name
        assert "tt.atomic" not in binary.asm["ttir"], binary.name


def interpreted(*words):
    """The interpreter must be chosen before Triton is imported, so it needs a process of its own."""
    environment = os.environ | {"TRITON_INTERPRET": "1"}
    done = subprocess.run([sys.executable, *words], env=environment, cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def test_a_small_network_matches_in_the_interpreter():
    script = """
from benchmarks.swin_kernels import largest_error, network
print(largest_error(network(width=12, heads=2, drop_path=0.5), (4, 3, 5, 7)))
"""
    assert 0 < float(interpreted("-c", script)) < 1e-5


@pytest.mark.slow
def test_the_tests_for_a_gpu_pass_in_the_interpreter():
    file = Path(__file__).with_name("test_swinir_kernels_run.py")
    assert " passed" in interpreted("-m", "pytest", "-q", "-m", "gpu", "-p", "no:cacheprovider", str(file))
