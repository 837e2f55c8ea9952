"""Counts one step of a script on the simulated GPU: `python counter.py RESULT_FILE SCRIPT [ARGUMENT ...]`.

It imports nothing of taskzoo, so it counts any release in the same way. Tensors have their real shapes and no
values. Inductor writes its CUDA code as usual, and that code runs, but each Triton kernel in it is only counted.
"""

import json
import os
import runpy
import sys
from importlib import import_module
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import register_optimizer_step_post_hook

#: The first step makes the optimizer's state, and is logged. The second is the first with an EMA update before it.
COUNTED_STEP = 3


class CountedKernel:
    def __init__(self, simulator: Any) -> None:
        self.simulator = simulator

    def run(self, *_: Any, **__: Any) -> None:
        self.simulator.state.kernels["triton"] += 1


def drop_values(simulator: Any) -> None:
    """Keep only shapes on the simulated GPU. What the host reads back is 1."""

    def copy(source: Tensor, **options: Any) -> Any:
        if source.is_meta and options.get("device") == simulator.CPU:
            return torch.ones(source.shape, dtype=options.get("dtype") or source.dtype)
        return torch.ops.aten._to_copy(source, **options)

    simulator.state.host = torch.device("meta")
    simulator.CUDA_ONLY["_to_copy"] = copy
    simulator.CUDA_ONLY["_local_scalar_dense"] = lambda tensor: torch.ones((), dtype=tensor.dtype).item()


def compile_without_driver() -> None:
    """Answer what Inductor and its code would ask of the driver."""

    def allocate(shape: Any, strides: Any, dtype: torch.dtype) -> Tensor:
        return torch.empty_strided(shape, strides, dtype=dtype, device="cuda")

    card = torch.cuda.get_device_properties()
    vars(card).update(
        gcnArchName="", regs_per_multiprocessor=65536, max_threads_per_multi_processor=2048, warp_size=32
    )
    vars(import_module("torch.utils._triton")).update(
        has_triton=lambda: True, triton_hash_with_backend=lambda: "counted"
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
        "size_asserts": False,  # shapes without values do not keep a convolution's layout
        "alignment_asserts": False,
    }
    import_module("torch._inductor.config").load_config(settings)


def count_a_step(simulator: Any, result: Path) -> None:
    """Write down what is launched between two steps of the optimizer, and end the process."""
    steps = 0

    def after_step(*_: Any) -> None:
        nonlocal steps
        steps += 1
        if steps == COUNTED_STEP:
            result.write_text(json.dumps(+simulator.state.kernels))
            os._exit(0)
        simulator.state.kernels.clear()

    register_optimizer_step_post_hook(after_step)


def main() -> None:
    result, *sys.argv = sys.argv[1:]
    simulator: Any = import_module("simcuda")
    simulator.install()
    simulator.waited = lambda _: None
    drop_values(simulator)
    compile_without_driver()
    import_module("torch._inductor.async_compile").AsyncCompile.triton = lambda *_, **__: CountedKernel(
        simulator
    )
    count_a_step(simulator, Path(result))
    runpy.run_path(sys.argv[0], run_name="__main__")


if __name__ == "__main__":
    main()
