"""Gives a published UNet's tensors our names, and checks that they are the network that was described."""

from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from taskzoo.errors import UserError
from taskzoo.models.unet.network import UNet


def translate(
    tensors: Mapping[str, Tensor],
    names: Iterable[tuple[str, str]],
    model_args: Mapping[str, Any],
    file: Path,
    config: Path,
) -> dict[str, Tensor]:
    """Return the state of the UNet that `config` describes. `names` gives their name for each module."""
    mismatch = f"{file} is not the network that {config} describes"
    if len(model_args["widths"]) * model_args["depth"] > len(tensors):
        raise UserError(f"{mismatch}: it has far too few tensors.")
    try:
        with torch.device("meta"):
            wanted = UNet(**model_args).state_dict()
    except UserError as error:
        raise UserError(f"{config} describes no valid network: {error}") from error
    their_names = dict(names)  # only now, as an absurd depth would have made them countless
    state = {}
    unused = dict(tensors)
    for key, blank in wanted.items():
        module, _, kind = key.rpartition(".")
        theirs = f"{their_names[module]}.{kind}"
        if theirs not in unused:
            raise UserError(f"{mismatch}: it lacks the tensor {theirs}.")
        tensor = unused.pop(theirs)
        # Their 1-D convolutions are our linear layers.
        state[key] = tensor.squeeze(2) if tensor.ndim == 3 else tensor
        if state[key].shape != blank.shape:
            raise UserError(f"{mismatch}: {theirs} is {list(tensor.shape)}, not {list(blank.shape)}.")
    if unused:
        raise UserError(
            f"{mismatch}: {len(unused)} tensors have no place in it, such as {next(iter(unused))}."
        )
    return state
