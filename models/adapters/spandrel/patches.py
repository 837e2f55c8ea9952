"""Changes to the layers of spandrel's networks, for what the library never does: training and exporting."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from taskzoo.core.tracing import is_exporting


class OnDevice(TorchFunctionMode):
    """Has one function of torch make its tensors on `device`. `with torch.device(...)` would split a compiled block."""

    def __init__(self, function: Callable[..., Any], device: torch.device) -> None:
        super().__init__()
        self.function = function
        self.device = device

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        placed = {"device": self.device} if func is self.function else {}
        return func(*args, **{**(kwargs or {}), **placed})


def build_masks_on_device(network: nn.Module) -> None:
    """HAT and its kin build a mask on the CPU in each step. Copying it would make the host wait for the GPU."""
    for layer in _layers_with(network, "calculate_mask"):
        layer.calculate_mask = partial(_mask_beside_weights, layer)


def fold_before_export(network: nn.Module) -> None:
    """SPAN folds its branches into one kernel at each call, which an export cannot trace."""
    for layer in _layers_with(network, "update_params"):
        type(layer).update_params(layer)
        layer.update_params = partial(_fold_unless_exporting, layer)


def _layers_with(network: nn.Module, method: str) -> list[Any]:
    return [layer for layer in network.modules() if hasattr(layer, method)]


def _mask_beside_weights(layer: Any, *args: Any, **kwargs: Any) -> Any:
    with OnDevice(torch.zeros, next(layer.parameters()).device):
        return type(layer).calculate_mask(layer, *args, **kwargs)


def _fold_unless_exporting(layer: Any) -> None:
    if not is_exporting():
        type(layer).update_params(layer)
