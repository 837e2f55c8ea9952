"""The Triton kernel of window attention: in Triton's interpreter, compiled ahead of time, and on a GPU."""

import itertools
import json
import os
import subprocess
import sys

import pytest
import torch

from benchmarks.window_kernel import TOLERANCES, largest_error
from taskzoo.errors import UserError
from taskzoo.models.cuda import window_attention
from taskzoo.models.swinir import SwinIR
from tests.runs import ROOT

triton = pytest.importorskip("triton")

#: Window, heads and depth: light SwinIR, the JPEG model, and the smallest block.
SHAPES = [(8, 6, 10), (7, 2, 30), (2, 1, 4)]
# The interpreter must be chosen before Triton is imported. It computes bfloat16 wrongly, so that is left to a GPU.
INTERPRETED = f"""
import json, torch
from benchmarks.window_kernel import largest_error
print(json.dumps({{
    name: [largest_error(*shape, shifted, getattr(torch, name), "cpu") for shape in {SHAPES} for shifted in (0, 1)]
    for name in ("float32", "float16")
}}))
"""


@pytest.mark.slow
def test_the_interpreter_matches_plain_attention_and_its_gradients():
    environment = os.environ | {"TRITON_INTERPRET": "1"}
    errors = json.loads(
        subprocess.check_output([sys.executable, "-c", INTERPRETED], env=environment, cwd=ROOT)
    )
    assert all(0 < error < 1e-5 for error in errors["float32"]), errors
    assert all(0 < error < 2e-3 for error in errors["float16"]), errors


@pytest.mark.slow
def test_a_layer_gives_the_same_by_the_kernel_and_traces_whole():
    script = """
import torch
from taskzoo.models.swinir.attention import WindowAttention
from taskzoo.models.swinir.windows import shift_mask
layer, windows = WindowAttention(12, 2, 4), torch.randn(8, 16, 12)
mask = shift_mask(8, 8, 4, windows.device)
results = []
for method in (layer.fused, torch.compile(layer.triton, backend="aot_eager", fullgraph=True)):
    output = method(windows, mask)
    results.append([output, *torch.autograd.grad(output.square().sum(), list(layer.parameters()))])
torch.testing.assert_close(*results, atol=1e-5, rtol=1e-5)
"""
    subprocess.run([sys.executable, "-c", script], env=os.environ | {"TRITON_INTERPRET": "1"}, check=True)


def test_a_window_beyond_the_kernel_is_refused():
    with pytest.raises(UserError, match="gpu_attention=torch"):
        SwinIR(depths=[1], window=16, gpu_attention="triton")


@pytest.mark.slow
@pytest.mark.parametrize("name", ["forward", "backward"])
@pytest.mark.parametrize(("capability", "dtype"), [(80, "bf16"), (80, "fp32"), (90, "bf16"), (90, "fp16")])
def test_it_compiles_for_a100_and_h100(name, capability, dtype):
    from triton.backends.compiler import GPUTarget

    from taskzoo.models.cuda import window_kernels

    kernel = getattr(window_kernels, name)
    constants = window_attention.constants(6, 10, 64, shifted=True)
    types = dict.fromkeys(("bias", "mask", "bias_gradients"), "*fp32") | dict.fromkeys(constants, "constexpr")
    types |= {"count": "i32", "masks": "i32", "scale": "fp32"}
    signature = {each: types.get(each, f"*{dtype}") for each in kernel.arg_names}
    compiled = triton.compile(
        triton.compiler.ASTSource(kernel, signature, constants), GPUTarget("cuda", capability, 32)
    )
    assert f"sm_{capability}" in compiled.asm["ptx"] and compiled.asm["cubin"]
    assert compiled.metadata.shared <= 99 * 1024  # what the smallest of these GPUs has


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_a_gpu_matches_plain_attention_and_its_gradients():
    for shape, shifted, dtype in itertools.product(SHAPES, (False, True), TOLERANCES):
        assert largest_error(*shape, shifted, dtype, "cuda") < TOLERANCES[dtype], (shape, shifted, dtype)
