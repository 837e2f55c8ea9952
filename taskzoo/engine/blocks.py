"""Compiles and checkpoints a network block by block, in place, so that its keys stay as they are."""

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.nn.modules.batchnorm import _BatchNorm
from torch.utils.checkpoint import checkpoint

from taskzoo.core.protocols import HasBlocks, offers
from taskzoo.engine.config.settings import Settings
from taskzoo.engine.hardware import missing_compiler
from taskzoo.errors import UserError

log = logging.getLogger(__name__)

STEPS_THAT_REPAY_COMPILING = 2000
SHAPES_PER_BLOCK_CLASS = 64


def choose_compile(
    settings: Settings, accelerator: str, precision: str, steps: int, shards_weights: bool
) -> bool:
    asked = settings.compile
    missing = missing_compiler(accelerator)
    if asked is True and missing:
        raise UserError(
            f"compile=true needs {missing}, and none was found. Install one, or set compile=false."
        )
    if asked is True and shards_weights:
        raise UserError("compile=true cannot work with strategy.stage=3. Use stage 2, or compile=false.")
    if asked != "auto":
        return bool(asked)
    if missing:
        log.info("compile=auto: running uncompiled, because compiling needs %s and none was found.", missing)
    repays = settings.preset == "full" and steps >= STEPS_THAT_REPAY_COMPILING
    helps = compiling_helps(settings.model.factory, accelerator, precision)
    return repays and helps and not (missing or shards_weights)


def compiling_helps(model: object, accelerator: str, precision: str) -> bool:
    """On a CPU, compiled steps measure no faster in float32, nor for networks that are mostly convolutions."""
    return accelerator == "cuda" or (precision != "32" and getattr(model, "compiles_well_on_cpu", False))


def wrap_blocks(model: nn.Module, compile_them: bool, checkpoint_them: bool) -> None:
    if not (compile_them or checkpoint_them):
        return
    blocks = model.blocks() if offers(model, HasBlocks) else [model]
    if compile_them:
        torch._dynamo.config.recompile_limit = SHAPES_PER_BLOCK_CLASS
        torch._dynamo.config.optimize_ddp = False  # blocks are smaller than DDP's buckets already
    for block in blocks:
        run = type(block).forward
        if compile_them:
            run = torch.compile(run, dynamic=False)
        # A partial of the block, not a closure, so that a deep copy runs on its own weights.
        block.forward = partial(_recomputing, run, block) if checkpoint_them else partial(run, block)


def _recomputing(run: Callable[..., Any], block: nn.Module, *args: Any, **kwargs: Any) -> Any:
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
