"""Lets an object say how it was built, so that a checkpoint from a user's own Trainer describes itself."""

import inspect
import json
import pkgutil
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Self

from torch import nn

from taskzoo.core.checkpoint import FORMAT_1_MODELS, Checkpoint, Part, without_extra_losses
from taskzoo.core.weights import check_described
from taskzoo.errors import UserError
from taskzoo.io.tensor_files import read_weights

#: Arguments that are live objects, and are not needed to use the weights.
NOT_DESCRIBED = ("model", "extra_losses")


class RemembersArguments:
    """A mixin that keeps the plain values that its constructor was called with."""

    _built_with: dict[str, Any] | None

    def __new__(cls, *args: Any, **kwargs: Any) -> Self:
        instance = super().__new__(cls)
        names = list(inspect.signature(cls.__init__).parameters)[1:]
        given = dict(zip(names, args, strict=False)) | kwargs
        object.__setattr__(instance, "_built_with", _plain(given))
        return instance


def _plain(arguments: Mapping[str, Any]) -> dict[str, Any] | None:
    def simplify(value: Any) -> Any:
        if isinstance(value, Path):
            return str(value.expanduser().absolute())
        return dict(value) if isinstance(value, Mapping) else value.tolist()

    try:
        described = {name: value for name, value in arguments.items() if name not in NOT_DESCRIBED}
        return dict(json.loads(json.dumps(described, default=simplify)))
    except (AttributeError, TypeError, ValueError):
        return None


def part_of(built: object) -> Part | None:
    """Return how to build `built` again, or None if that is not known."""
    if not isinstance(built, RemembersArguments) or built._built_with is None:
        return None
    return Part(None, built._built_with, f"{type(built).__module__}.{type(built).__qualname__}")


def saved_arguments(path: Path, with_model: bool) -> dict[str, Any]:
    """Return the arguments of the task in a checkpoint, and among them a new `model` of the saved kind."""
    checkpoint = Checkpoint(read_weights(path).contents, path)
    description = checkpoint.description
    if description.recipe.get("parameters", {}).get("lora_rank"):
        raise UserError(f"{path} holds low-rank adapters. Use taskzoo.load_task, which merges them.")
    arguments = without_extra_losses(description.task.args) if description.task else {}
    return arguments | ({"model": _our_model(description.model, checkpoint)} if with_model else {})


def our_model_class(part: Part) -> type[nn.Module] | None:
    """Return the class of a saved model if it is one of taskzoo's, which a file may name."""
    target = str(part.target or FORMAT_1_MODELS.get(str(part.name)))
    try:
        found = pkgutil.resolve_name(target) if target.startswith("taskzoo.models.") else None
    except (ImportError, AttributeError, ValueError):  # a later version's
        return None
    return found if isinstance(found, type) and issubclass(found, nn.Module) else None


def _our_model(part: Part | None, checkpoint: Checkpoint) -> nn.Module:
    if part is None or (factory := our_model_class(part)) is None:
        raise UserError(
            f"{checkpoint.path} holds a model that is not one of taskzoo's. Build it, and pass it as model=."
        )
    check_described(factory, part.args, checkpoint.network, checkpoint.path)
    return factory(**part.args)
