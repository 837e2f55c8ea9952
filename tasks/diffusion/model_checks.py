"""Checks a model against the task's arguments, and its output against its input."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from taskzoo.core.protocols import ProtocolT, offers, require
from taskzoo.datamodules.diffusion.module import MAX_SIDE
from taskzoo.errors import UserError, check_within, parse_size
from taskzoo.models.outputs import shape_in_words, wrong_output
from taskzoo.tasks.diffusion.process import Level
from taskzoo.tasks.diffusion.protocol import StatesChannels, StatesSizeMultiple

#: A condition: the model's further inputs by their keywords, each with the batch as its first axis.
Given = dict[str, Tensor]


def choose_shape(
    model: nn.Module, channels: int | None, image_size: int | Sequence[int], stride: int = 1
) -> tuple[int, int, int]:
    """Return the shape of what `model` denoises, whose sides are the images' over `stride`, or say why it cannot."""
    if channels is None:
        channels = require(model, StatesChannels, "task.channels=null").channels
    elif offers(model, StatesChannels) and channels != model.channels:
        raise UserError(f"task.channels={channels}, but the network has {model.channels}.")
    size = parse_size("task.image_size", image_size)
    check_within("task.image_size", max(size), 1, MAX_SIDE)
    multiple = stride * (size_multiple(model) or 1)
    if any(side % multiple for side in size):
        nearest = [max(1, (side + multiple // 2) // multiple) * multiple for side in size]
        raise UserError(
            f"task.image_size={image_size} does not fit this {type(model).__name__}"
            f"{' and its autoencoder' if stride > 1 else ''}: sides must be multiples of {multiple}. "
            f"The nearest valid size is {nearest[0] if isinstance(image_size, int) else nearest}."
        )
    return channels, size[0] // stride, size[1] // stride


def size_multiple(model: nn.Module) -> int | None:
    """Return what the model says that sides must be multiples of, or None if it does not say."""
    return model.size_multiple if offers(model, StatesSizeMultiple) else None


def require_transformer(model: nn.Module, protocol: Callable[..., ProtocolT], purpose: str) -> ProtocolT:
    """Do what `require` does, but point from one of our UNets to the network that serves."""
    if type(model).__module__.startswith("taskzoo.") and not offers(model, protocol):
        raise UserError(f"{purpose} needs a transformer, not a UNet. Add model=dit.")
    return require(model, protocol, purpose)


def check_hash(name: str, source: object, known: str | None, found: str) -> None:
    """Refuse another frozen network in the task's argument `name` than the one that the run has recorded."""
    if known not in (None, found):
        raise UserError(
            f"task.{name}: {source} is not the {name.removeprefix('text_')} that these weights were trained with: "
            f"its weights or its config differ. Name that one, or add task.{name}_hash=null to use this one regardless."
        )


def call_model(model: nn.Module, noisy: Tensor, time: Tensor, given: Given, **further: Any) -> Any:
    if "labels" in given:  # they go by position, so a model may call them what it likes
        return model(noisy, time, given["labels"], **further)
    return model(noisy, time, **given, **further)


def run_model(model: nn.Module, noisy: Tensor, level: Level, given: Given, **further: Any) -> Tensor:
    """Return the model's output in float32, or say what is wrong with it."""
    time = level.time if isinstance(level.time, Tensor) else torch.full((1,), level.time, device=noisy.device)
    output = call_model(model, level.input_scale * noisy, time.flatten().expand(len(noisy)), given, **further)
    if not isinstance(output, Tensor) or output.shape != noisy.shape:
        raise wrong_output(model, output, f"a tensor of {shape_in_words(noisy.shape)}, like its noisy input")
    return output.float()
