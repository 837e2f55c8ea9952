"""Packed samples, which leave the loader's workers as bytes and random draws, and become floats on the device."""

from collections.abc import Sequence
from itertools import chain
from typing import Any, Protocol, TypeGuard, TypeVar

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

BatchT_co = TypeVar("BatchT_co", covariant=True)

CPU = torch.device("cpu")


class Packed(Protocol[BatchT_co]):
    """A NamedTuple that is stacked like any sample. Its tensors and numbers move to the device; the rest stays."""

    def unpack(self) -> BatchT_co:
        """Return the batch that this stack stands for, without waiting for the device.

        Each sample's result must follow from its own fields alone.
        """


def is_packed(sample: object) -> TypeGuard[Packed[Any]]:
    return hasattr(sample, "unpack")


def in_few_buffers(field: Any) -> Any:
    """Put the tensors inside a list into one buffer for each dtype, since a worker opens a file for each buffer."""
    if not isinstance(field, list):
        return field
    tensors = [leaf for leaf in tree_leaves(field) if isinstance(leaf, Tensor)]
    parts = {}
    for dtype in {each.dtype for each in tensors}:
        flat = [each.flatten() for each in tensors if each.dtype == dtype]
        parts[dtype] = iter(torch.cat(flat).split([len(each) for each in flat]))
    return tree_map_only(Tensor, lambda each: next(parts[each.dtype]).view(each.shape), field)


def moved(batch: Any, device: torch.device) -> Any:
    return tree_map_only(Tensor, lambda tensor: tensor.to(device, non_blocking=True), batch)


def unpack_on(stack: Any, device: torch.device) -> Any:
    """Return the batch of a packed stack, on `device`. Any other stack is left as and where it is."""
    if not is_packed(stack):
        return stack
    with torch.autocast(device.type, enabled=False):
        return moved(stack, device).unpack()


def unpack_together(stacks: Sequence[Any], device: torch.device) -> Any:
    """Return one batch of all the stacks' samples, in order."""
    if len(stacks) == 1:
        return unpack_on(stacks[0], device)
    batches = [moved(unpack_on(stack, device), device) for stack in stacks]
    return type(batches[0])(*map(_joined, zip(*batches, strict=True)))


def _joined(parts: Sequence[Any]) -> Any:
    if isinstance(parts[0], Tensor):
        return torch.cat(list(parts))
    return None if all(part is None for part in parts) else list(chain(*parts))


def to_unit(pixels: Tensor) -> Tensor:
    """Return 8-bit or 16-bit pixels as floats in 0..1, and floats as they are."""
    if pixels.is_floating_point():
        return pixels
    return pixels.float().div_(torch.iinfo(pixels.dtype).max)
