"""Tells a model that its output is not what the task needs. Only shapes are read, so no device is waited for."""

from collections.abc import Sequence

from torch import Tensor

from taskzoo.errors import UserError


def wrong_output(model: object, output: object, wanted: str) -> UserError:
    """Return the error for a `model` that gave `output`. `wanted` says what it should have given."""
    return UserError(f"model: {type(model).__name__} returned {_in_words(output)}, but must return {wanted}.")


def shape_in_words(shape: Sequence[int]) -> str:
    return " x ".join(map(str, shape)) or "one number"


def _in_words(output: object) -> str:
    if isinstance(output, Tensor):
        return f"a tensor of {shape_in_words(output.shape)}"
    if isinstance(output, tuple | list):
        return f"a {type(output).__name__} ({', '.join(map(_in_words, output))})"
    return "None" if output is None else f"an object of type {type(output).__name__}"
