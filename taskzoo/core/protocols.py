"""Compares a model with a Protocol, so that no task needs to know its model's class."""

import inspect
from collections.abc import Callable
from typing import Any, Protocol, TypeGuard, TypeVar, cast

from torch import nn
from typing_extensions import get_protocol_members

from taskzoo.errors import UserError

ProtocolT = TypeVar("ProtocolT")


class HasBlocks(Protocol):
    """A model that names its repeated units, for compiling, activation checkpointing and layer-wise decay."""

    def blocks(self) -> list[nn.Module]:
        """Return them from the input to the output."""


class HasKernels(Protocol):
    """A model with fused GPU kernels of its own. They are off until the engine turns them on."""

    def use_kernels(self, on: bool) -> bool:
        """Switch them for training and inference, and return whether this network has any to use.

        Deep copies keep the switch. Scores must not depend on it.
        """


class HasPretrainedParts(Protocol):
    """A model that starts from published weights, which its constructor must not need."""

    def load_pretrained(self) -> None:
        """Download and load them. Only `fetch` and a new run without `weights=` call this."""


def offers(model: object, protocol: Callable[..., ProtocolT]) -> TypeGuard[ProtocolT]:
    """Whether `model` has every member of `protocol`. Use it for what a task can do without."""
    return not _shortcomings(model, cast(type, protocol))


def require(model: object, protocol: Callable[..., ProtocolT], purpose: str) -> ProtocolT:
    """Return `model`, or name what it lacks of `protocol`. `purpose` is the key or task that needs it."""
    if not isinstance(model, nn.Module):
        raise UserError(f"model: {purpose} needs a torch.nn.Module, not a {type(model).__name__}.")
    if shortcomings := _shortcomings(model, cast(type, protocol)):
        raise UserError(
            f"model: {type(model).__name__} cannot serve {purpose}, because {' and '.join(shortcomings)}. "
            f"See {protocol.__module__}.{protocol.__name__}."
        )
    return cast(ProtocolT, model)


def _shortcomings(model: object, protocol: type) -> list[str]:
    found = []
    for name in sorted(get_protocol_members(protocol)):
        wanted = getattr(protocol, name, None)
        if not inspect.isfunction(wanted):
            if not hasattr(model, name):
                found.append(f"it has no attribute {name}")
            continue
        arguments = _required_arguments(wanted)[1:]
        keywords = inspect.getfullargspec(wanted).kwonlyargs
        call = f"{name}({', '.join(f'{each}=...' if each in keywords else each for each in arguments)})"
        method = _own_method(model, name)
        if method is None:
            found.append(f"it has no method {call}")
        elif not _can_take(method, [each for each in arguments if each not in keywords], keywords):
            found.append(f"its {name}({', '.join(_required_arguments(method))}) cannot be called as {call}")
    return found


def _own_method(model: object, name: str) -> Callable[..., Any] | None:
    method = getattr(model, name, None)
    is_placeholder = getattr(method, "__func__", None) is nn.Module.forward
    # A submodule is callable too, and may happen to have a method's name, such as `blocks`.
    return method if callable(method) and not is_placeholder and not isinstance(method, nn.Module) else None


def _required_arguments(function: Callable[..., Any]) -> list[str]:
    parameters = inspect.signature(function).parameters.values()
    named = (each for each in parameters if each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD))
    return [each.name for each in named if each.default is each.empty]


def _can_take(method: Callable[..., Any], arguments: list[str], keywords: list[str]) -> bool:
    try:
        inspect.signature(method).bind(*arguments, **dict.fromkeys(keywords))
    except TypeError:
        return False
    return True
