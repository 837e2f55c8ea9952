"""Runs `train` on the simulated GPU, with the kernels that Inductor writes for CUDA in Triton's interpreter.

TRITON_INTERPRET=1 python -m tests.engine.interpreted_cuda TOOL KEY=VALUE ...
"""

import collections
import os
import sys
from functools import partialmethod
from importlib import import_module

import numpy as np
import torch
import triton.language as tl
from torch.utils._python_dispatch import _disable_current_modes
from triton.runtime.interpreter import InterpreterBuilder, TensorHandle

from tests import simulated

LIBDEVICE = (
    "rsqrt",
    "sqrt",
    "erf",
    "exp",
    "log",
    "log1p",
    "tanh",
    "floor",
    "ceil",
    "sin",
    "cos",
    "isnan",
    "pow",
)


def compile_without_driver():
    """Answer what Inductor and its code would ask of the driver."""

    def allocate(shape, strides, dtype):
        return torch.empty_strided(shape, strides, dtype=dtype, device="cuda")

    card = torch.cuda.get_device_properties()
    vars(card).update(
        gcnArchName="", regs_per_multiprocessor=65536, max_threads_per_multi_processor=2048, warp_size=32
    )
    vars(import_module("torch.utils._triton")).update(
        has_triton=lambda: True, triton_hash_with_backend=lambda: "simulated"
    )
    # Tracing would compute small constants on the real device.
    import_module("torch._subclasses").FakeTensorMode.may_turn_const = lambda *_: False
    vars(torch._C)["_cuda_getCurrentRawStream"] = lambda _: 0
    vars(torch._C._dynamo.guards)["_empty_strided_cuda"] = allocate
    settings = {
        "compile_threads": 1,
        "fx_graph_cache": False,
        "shape_padding": False,  # it times each product on the GPU
        "joint_graph_constant_folding": False,  # it computes on the real device
        "alignment_asserts": False,
    }
    import_module("torch._inductor.config").load_config(settings)


def by_torch(name):
    """The interpreter has no libdevice."""

    def function(*operands):
        arrays = np.broadcast_arrays(*(each.handle.data for each in operands))
        result = getattr(torch, name)(*map(torch.tensor, arrays)).numpy()
        like = max(operands, key=lambda each: each.handle.data.size)
        kind = like.type.with_element_ty(tl.int1) if result.dtype == bool else like.type
        return tl.tensor(TensorHandle(result, kind.scalar), kind)

    return function


def interpret_kernels():
    """Returns the count of launches, which grows as they happen."""
    import simcuda
    from torch._inductor import config
    from torch._inductor.runtime import runtime_utils, triton_helpers
    from torch._inductor.runtime.triton_heuristics import CachingAutotuner

    launches = collections.Counter()
    original = CachingAutotuner.run

    def run(kernel, *arguments, **options):
        launches["merged" if "combo_grid_meta" in kernel.inductor_meta else "single"] += 1
        with _disable_current_modes():
            on_host = [simcuda.lower(each) if torch.is_tensor(each) else each for each in arguments]
            original(kernel, *on_host, **options)

    CachingAutotuner.run = run
    config.size_asserts = True
    # Attention saves placeholders of other shapes than CUDA's, which nothing reads.
    torch._C._dynamo.guards.assert_size_stride_grouped = lambda *_: None
    torch._C._dynamo.guards.assert_size_stride = runtime_utils.assert_tensor_metadata = lay_out
    # The interpreter's atomics read past the end of a mask that is broadcast without a copy.
    InterpreterBuilder.create_broadcast = lambda _, value, shape: TensorHandle(
        np.broadcast_to(value.data, shape).copy(), value.dtype.scalar
    )
    triton_helpers.set_driver_to_gpu = lambda: None
    vars(triton_helpers.libdevice).update({name: by_torch(name) for name in LIBDEVICE})
    return launches


def lay_out(tensor, shape, strides, *_):
    """The simulation's CPU kernels may choose another layout than the one that Inductor expects of CUDA's."""
    if tensor is not None and tensor.shape == shape and tensor.stride() != strides:
        tensor.set_(tensor.new_empty_strided(shape, strides).copy_(tensor))


def fill_zeros(task):
    """A layer that starts at zero lets no gradient through."""
    generator = torch.Generator().manual_seed(0)
    for parameter in task.model.parameters():
        if not parameter.any():
            parameter.data.copy_(0.1 * torch.randn(parameter.shape, generator=generator))


if __name__ == "__main__":
    simulated.install(sys.argv.pop(1))  # before Inductor is imported, which keeps the functions that it finds
    from taskzoo.cli.train import main
    from taskzoo.core.task import Task
    from taskzoo.engine import blocks

    compile_without_driver()
    launches = interpret_kernels()
    blocks.compiling_obstacle = lambda _: None
    # From this scale, the first step is taken.
    torch.amp.GradScaler.__init__ = partialmethod(torch.amp.GradScaler.__init__, init_scale=256)
    Task.on_train_start = fill_zeros
    main()
    print(f"merged kernels: {launches['merged']}", flush=True)
    os._exit(0)  # the simulation does not survive torch's destructors
