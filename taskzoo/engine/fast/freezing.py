"""Finds what a recording would freeze: the batch's Python values, work on the host, and the weights' addresses."""

import random
import traceback
import warnings
from collections.abc import Hashable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NoReturn

import numpy as np
import torch
from torch import Tensor, nn

from taskzoo.errors import UserError


class Unrecordable(UserError):
    def __init__(self, cause: str) -> None:
        super().__init__(f"compile=graphs cannot work, because {cause}. Set compile=true.")
        self.cause = cause


# The batch.


class _Withheld(Sequence[Any]):
    """Stands for a field that a replay cannot renew. Its length belongs to the batch's shape, so that may be read."""

    def __init__(self, field: str, length: int) -> None:
        self.field = field
        self.length = length

    def __len__(self) -> int:
        return self.length

    def __getitem__(self, _index: Any) -> NoReturn:
        raise Unrecordable(f"the loss reads batch.{self.field}, which is no tensor on the GPU")


def _is_on(device: torch.device, value: object) -> bool:
    return isinstance(value, Tensor) and value.device.type == device.type


def shape_of(batch: Any, device: torch.device) -> tuple[Any, ...]:
    """Return a value that is equal for the batches that one recording can take."""
    fields = (
        (each.shape, each.stride(), each.dtype) if _is_on(device, each) else each is None for each in batch
    )
    return type(batch), len(batch.name), *fields


def static_copy(batch: Any, device: torch.device) -> Any:
    """Return the batch that a graph reads."""

    def copied(field: str, value: Any) -> Any:
        if _is_on(device, value):
            return value.clone()
        return None if value is None else _Withheld(field, len(batch.name))

    return type(batch)(*map(copied, batch._fields, batch))


def refill(static: Any, batch: Any) -> None:
    for kept, new in zip(static, batch, strict=True):
        if isinstance(kept, Tensor):
            kept.copy_(new)


# The networks.


def layout_of(modules: Sequence[nn.Module]) -> list[Hashable]:
    """Return what a graph takes for granted, and what a strategy or a callback may change between steps."""
    tensors = (
        (each.data_ptr(), each.requires_grad)
        for module in modules
        for each in (*module._parameters.values(), *module._buffers.values())
        if each is not None
    )
    return [*(module.training for module in modules), *tensors]


# The host.


@contextmanager
def refusing_host_work(modules: Sequence[nn.Module], device: torch.device) -> Iterator[None]:
    """Around a pass that has run before: refuse it if it waits for the GPU, or changes anything on the host."""
    before = _host_state(modules, device)
    try:
        with _raising_at_waits():
            yield
    except RuntimeError as error:
        if "synchronizing" not in str(error):
            raise
        raise Unrecordable(f"{_line_outside_torch(error)} makes the host wait for the GPU") from error
    if changes := [change for (_, change), _ in _host_state(modules, device).items() - before.items()]:
        raise Unrecordable(f"each step {min(changes)}, which a replay would not")


@contextmanager
def _raising_at_waits() -> Iterator[None]:
    earlier = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings(action="ignore"):  # that this mode is a prototype
        torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode(earlier)


def _line_outside_torch(error: Exception) -> str:
    frames = traceback.extract_tb(error.__traceback__)
    last = [each for each in frames if not each.filename.startswith(tuple(torch.__path__))][-1]
    return f"line {last.lineno} of {Path(last.filename).name}"


def _host_state(modules: Sequence[nn.Module], device: torch.device) -> dict[tuple[int, str], Hashable]:
    """Return each value by its owner, and by the words for a change of it."""
    state: dict[tuple[int, str], Hashable] = {
        (0, "draws from Python's random"): random.getstate(),
        (0, "draws from numpy.random"): repr(np.random.get_state()),
    }
    if device.type != "cpu":
        state[0, "draws random numbers on the CPU"] = torch.get_rng_state().numpy().tobytes()
    for module in modules:
        plain = {name: each for name, each in vars(module).items() if isinstance(each, int | float | str)}
        buffers = {name: each.data_ptr() for name, each in module.named_buffers(recurse=False)}
        for name, value in (plain | buffers).items():
            state[id(module), f"sets {type(module).__name__}.{name}"] = value
    return state
