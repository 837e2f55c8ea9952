"""The CPU's kernels against torch's ordinary calls, through the switch that their benchmark uses."""

import pkgutil
from importlib import import_module

import pytest
import torch

from benchmarks.kernels import KERNELS, Switch
from taskzoo.models import cpu
from taskzoo.models.swinir import SwinIR


def test_every_kernel_has_a_benchmark():
    names = [each.name for each in pkgutil.iter_modules(cpu.__path__)]
    kernels = {name for name in names if hasattr(import_module(f"{cpu.__name__}.{name}"), "applies")}
    assert kernels == KERNELS.keys()


def swinir():
    return SwinIR(width=8, depths=[2], heads=2, window=4, drop_path=0), [torch.rand(2, 3, 8, 12)]


def traced_swinir():
    model, inputs = swinir()
    for block in model.blocks():
        block.compile(backend="eager", fullgraph=True)
    return model, inputs


@pytest.mark.parametrize(("name", "build"), [("bias_lookup", traced_swinir), ("window_attention", swinir)])
def test_a_model_computes_the_same_with_a_kernel_on_and_off(name, build):
    torch.manual_seed(0)
    model, inputs = build()
    switch = Switch(name)
    results = []
    for on in (True, False):
        switch.has_run = False
        with switch.turned(on):
            output = model(*inputs)
        assert switch.has_run == on
        results.append([output, *torch.autograd.grad(output.square().mean(), list(model.parameters()))])
    torch.testing.assert_close(*results, atol=1e-4, rtol=1e-3)
