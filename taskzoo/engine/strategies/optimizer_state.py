"""Loads a checkpoint's optimizer state, which is always that of one plain, unsharded optimizer."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

ParameterState = Mapping[str, Any]


def is_elementwise(value: object) -> bool:
    return isinstance(value, Tensor) and value.ndim > 0


def load_state(optimizer: Optimizer, states: Mapping[Tensor, ParameterState]) -> None:
    """Give each parameter its state. The rate, decay and kernels stay those of the present config."""
    parameters = [each for group in optimizer.param_groups for each in group["params"]]
    own = {
        index: {key: _laid_out_like(value, parameter) for key, value in states[parameter].items()}
        for index, parameter in enumerate(parameters)
        if parameter in states
    }
    optimizer.load_state_dict({"state": own, "param_groups": optimizer.state_dict()["param_groups"]})


def _laid_out_like(value: Any, parameter: Tensor) -> Any:
    # Fused kernels walk a parameter and its state by memory address.
    if is_elementwise(value) and value.shape == parameter.shape:
        return torch.empty_like(parameter).copy_(value)
    return value.clone() if isinstance(value, Tensor) else value


def restore_optimizer(optimizer: Any, saved: Mapping[str, Any]) -> None:
    """For a plain optimizer, or one that a ZeroRedundancyOptimizer holds this rank's part of."""
    parameters = [each for group in optimizer.param_groups for each in group["params"]]
    states = {parameters[index]: state for index, state in saved["state"].items()}
    load_state(getattr(optimizer, "optim", optimizer), states)
