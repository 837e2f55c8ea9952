"""Compiles and checkpoints a network block by block, in place, so that its keys stay as they are."""

import sysconfig
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch._functorch import config as functorch_config
from torch.nn.modules.batchnorm import _BatchNorm
from torch.utils.checkpoint import checkpoint

from taskzoo.core.protocols import HasBlocks, offers
from taskzoo.engine.hardware import missing_compiler
from taskzoo.engine.run import console
from taskzoo.engine.run.failures import in_short

Forward = Callable[..., Any]

SHAPES_PER_BLOCK_CLASS = 64
#: torch still calls its merged kernels experimental. tests/engine/test_cuda_code.py has checked them from here on.
FIRST_TORCH_THAT_MERGES = "2.14"


def compiling_obstacle(accelerator: str) -> str | None:
    """Say why `torch.compile` does not work here, or return None if a trial kernel compiles and runs."""
    if missing := missing_compiler(accelerator):
        return f"compiling needs {missing} and none was found"
    console.silence_libraries()  # nothing may come before a run's first line
    try:
        torch.compile(lambda values: values.sin() + 1)(torch.zeros(8, device=accelerator))
    except Exception as error:
        if not Path(sysconfig.get_path("include"), "Python.h").is_file():
            return "compiling needs Python.h, which comes with a package such as python3-dev"
        return f"a trial kernel did not compile ({in_short(error)})"
    return None


def compiling_helps(model: object, accelerator: str, precision: str) -> bool:
    """On a CPU, compiled steps measure no faster in float32, nor for networks that are mostly convolutions."""
    return accelerator == "cuda" or (precision != "32" and getattr(model, "compiles_well_on_cpu", False))


def _inductor_options(accelerator: str) -> dict[str, Any]:
    return {
        # Compiled blocks draw the random numbers that plain ones would, so that a trial can compare the two.
        "fallback_random": True,
        # Kernels that do not depend on each other, such as the casts of a block's weights, become one launch.
        "combo_kernels": accelerator == "cuda" and torch.__version__ >= FIRST_TORCH_THAT_MERGES,
    }


def wrap_blocks(
    model: nn.Module,
    compile_them: bool,
    checkpoint_them: bool,
    on_failure: Callable[[str], None] | None = None,
    accelerator: str = "cpu",
    frozen: Iterable[nn.Module] = (),
) -> None:
    """Replace the `forward` of each block. On a GPU, the blocks of `frozen` networks are compiled too.

    If a block fails compiled but works uncompiled, `on_failure` is told why, and all blocks run uncompiled from
    then on. Without it, the failure is raised.
    """
    if not (compile_them or checkpoint_them):
        return
    if compile_them:
        torch._dynamo.config.recompile_limit = SHAPES_PER_BLOCK_CLASS
        torch._dynamo.config.optimize_ddp = False  # blocks are smaller than DDP's buckets already
        # Otherwise a backward pass is compiled when it first runs, which is too late to do without.
        functorch_config.force_non_lazy_backward_lowering = True
    failures: list[str] = []

    def wrapped(forward: Forward) -> Forward:
        return partial(_recomputing, forward) if checkpoint_them else forward

    def compiled_if_possible(compiled: Forward, eager: Forward, /, *args: Any, **kwargs: Any) -> Any:
        if failures:
            return eager(*args, **kwargs)
        try:
            return compiled(*args, **kwargs)
        except Exception as error:
            if on_failure is None or isinstance(error, torch.OutOfMemoryError):
                raise
            cause = f"{type(args[0]).__name__} did not compile ({in_short(error)})"
        output = eager(*args, **kwargs)  # first, since a mistake in the block itself is not the compiler's
        failures.append(cause)
        on_failure(cause)
        return output

    blocks = list(model.blocks()) if offers(model, HasBlocks) else [model]
    if compile_them and accelerator == "cuda":
        blocks += [block for network in frozen if offers(network, HasBlocks) for block in network.blocks()]
    options = _inductor_options(accelerator)
    for block in blocks:
        forward = type(block).forward
        run = wrapped(forward)
        if compile_them:
            compiled = torch.compile(forward, dynamic=False, options=options)
            run = partial(compiled_if_possible, wrapped(compiled), run)
        # A partial of the block, not a closure, so that a deep copy runs on its own weights.
        block.forward = partial(run, block)


def _recomputing(run: Forward, block: nn.Module, *args: Any, **kwargs: Any) -> Any:
    if not (block.training and torch.is_grad_enabled()):
        return run(block, *args, **kwargs)

    def contexts() -> tuple[Any, Any]:
        return nullcontext(), _statistics_kept(block)

    return checkpoint(partial(run, block, **kwargs), *args, use_reentrant=False, context_fn=contexts)


@contextmanager
def _statistics_kept(block: nn.Module) -> Iterator[None]:
    """The second forward pass must not count in BatchNorm's running statistics."""
    buffers = [each for norm in block.modules() if isinstance(norm, _BatchNorm) for each in norm.buffers()]
    saved = [buffer.clone() for buffer in buffers]
    try:
        yield
    finally:
        for buffer, value in zip(buffers, saved, strict=True):
            buffer.data.copy_(value)
