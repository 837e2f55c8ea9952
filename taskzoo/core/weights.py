"""Loads tensors into a network without passing any over."""

import inspect
import itertools
import logging
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_parameter_registration_hook

from taskzoo.core.annotations import check_kind
from taskzoo.errors import UserError
from taskzoo.io.kinds import some

log = logging.getLogger(__name__)

#: A network may have twice the tensors and numbers of its file, and these, before it is too large to just try.
SPARE_TENSORS = 500
SPARE_NUMBERS = 20_000_000


def load_exactly(module: nn.Module, state: Mapping[str, Tensor], source: str | Path) -> None:
    """Load `state` into `module`, or name the tensors that are missing, unused or of another shape."""
    module.load_state_dict(_fitting(module, state, source))


def check_described(
    network: type[nn.Module], arguments: Mapping[str, Any], state: Mapping[str, Tensor], source: str | Path
) -> None:
    """Refuse `arguments` that make no network, or one far larger than `state`, without allocating it."""
    parameters = inspect.signature(network.__init__).parameters
    known = {name: value for name, value in arguments.items() if name in parameters}
    count = itertools.count(1)

    def stop_if_too_deep(_module: nn.Module, _name: str, parameter: nn.Parameter) -> None:
        if parameter.is_meta and next(count) > 2 * len(state) + SPARE_TENSORS:
            raise UserError(f"it has far more layers than the file's {len(state):,} tensors could fill.")

    try:
        for name, value in known.items():
            check_kind(f"model.{name}", value, parameters[name].annotation)
        with register_module_parameter_registration_hook(stop_if_too_deep), torch.device("meta"):
            outline = network(**known)
    except (UserError, TypeError) as error:
        raise UserError(f"{source} describes a {network.__name__} that cannot be loaded: {error}") from None
    numbers = sum(each.numel() for each in (*outline.parameters(), *outline.buffers()))
    if numbers > 2 * sum(each.numel() for each in state.values()) + SPARE_NUMBERS:
        _fitting(outline, state, source)


def warn_of_other_names(
    model: nn.Module, kind: str, layer: str, old: Sequence[str], new: Sequence[str]
) -> None:
    """Say what fine-tuning does where the keypoints or classes change, and `model` has no `adapt_<kind>`."""
    if list(old) != list(new):
        log.warning(
            f"The weights learnt the {kind} %s, and this run has %s. %s has no method "
            f"adapt_{kind}(state, old, new) to match them by name. So layers whose shape changes are reset, "
            f"and {layer} whose shape stays starts from the old {kind}, in their order, and must relearn.",
            ", ".join(old) or "(none)",
            ", ".join(new) or "none",
            type(model).__name__,
        )


def _fitting(module: nn.Module, state: Mapping[str, Tensor], source: str | Path) -> Mapping[str, Tensor]:
    """Return `state` as `module` takes it, having compared their names and shapes."""
    own = module.state_dict()
    # Files from before PyTorch counted BatchNorm's batches lack the counter, which no output depends on.
    counters = {key: value for key, value in own.items() if key.endswith("num_batches_tracked")}
    state = {**counters, **state}
    faults = {
        "missing": [key for key in own if key not in state],
        "unused": [key for key in state if key not in own],
        "of another shape": [
            f"{key} is {tuple(state[key].shape)}, not {tuple(value.shape)}"
            for key, value in own.items()
            if key in state and state[key].shape != value.shape
        ],
    }
    lines = [f"  {len(keys)} {fault}: {some(keys, 5, '; ')}" for fault, keys in faults.items() if keys]
    if lines:
        heading = f"{source}: its tensors do not fit this {type(module).__name__}."
        raise UserError("\n".join([heading, *lines, "Check that the file and the model's settings match."]))
    return state
