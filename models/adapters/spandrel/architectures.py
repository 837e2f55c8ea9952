"""Finds spandrel's network classes by name, and builds them from plain arguments."""

import functools
import importlib
import inspect
import math
from collections.abc import Mapping
from contextlib import nullcontext
from typing import Any, NamedTuple

import torch
from torch import nn

from taskzoo.core.bounds import MAX_WIDTH
from taskzoo.errors import UserError, check_choice, import_extra, suggestion
from taskzoo.models.adapters.spandrel.patches import OnDevice

#: What the classes call the arguments that follow `task.scale` and `task.channels`.
SCALE_KEYS = ("scale", "upscale", "up_scale", "upscale_factor", "upscaling_factor")
CHANNEL_KEYS = (
    *("in_ch", "in_chans", "in_channels", "in_nc", "inp_channels", "num_in_ch", "dd_in"),
    *("out_ch", "out_channels", "out_nc", "num_out_ch", "img_channel", "n_colors"),
)

_TRANSFORMER = {
    "embed_dim": 180,
    "depths": [6] * 6,
    "num_heads": [6] * 6,
    "window_size": 16,
    "mlp_ratio": 2.0,
    "upsampler": "pixelshuffle",  # without one, some of them do not enlarge at all
}
#: The published sizes, where spandrel's defaults are others. Saved runs rely on these, so they never change.
PUBLISHED_SIZES: dict[str, dict[str, Any]] = {
    "ATD": _TRANSFORMER | {"embed_dim": 210, "num_tokens": 128, "reducted_dim": 20},
    "DAT": {"depth": [6] * 6, "num_heads": [6] * 6, "split_size": [8, 32], "expansion_factor": 2.0},
    "DRCT": _TRANSFORMER,
    "HAT": _TRANSFORMER,
    "OmniSR": {"res_num": 5},
    "RealPLKSR": {"layer_norm": True},
    "SAFMN": {"dim": 36},
    "SPAN": {"norm": False},  # with it, a new network's outputs reach 34, and grey fails
    "Swin2SR": _TRANSFORMER | {"window_size": 8},
}
#: These mix in tensors that are always on the CPU, so they cannot be built on the meta device.
NEVER_OUTLINED = ("IPT", "RCAN")


class Architecture(NamedTuple):
    network: type[nn.Module]
    #: spandrel's object that turns a state dict of this class into a descriptor.
    reader: Any

    @property
    def defaults(self) -> dict[str, Any]:
        parameters = inspect.signature(self.network.__init__).parameters
        return {name: each.default for name, each in parameters.items() if name != "self"}


@functools.cache
def architectures() -> dict[str, Architecture]:
    """Return each network by the name under which `spandrel.architectures` offers it."""
    found = {}
    with torch.device("cpu"):  # the first call may be for an outline on the meta device
        spandrel = import_extra("spandrel", "spandrel", "This model")
    for entry in spandrel.MAIN_REGISTRY:
        module = importlib.import_module(type(entry.architecture).__module__)
        for name in module.__all__:
            if isinstance(each := getattr(module, name), type) and issubclass(each, nn.Module):
                found[name] = Architecture(each, entry.architecture)
    return found


def build(name: str, scale: int, channels: int, arguments: Mapping[str, Any]) -> nn.Module:
    """Return a new network of the published size, but for what `arguments` change."""
    check_choice("model.architecture", name, architectures())
    architecture = architectures()[name]
    defaults = architecture.defaults | PUBLISHED_SIZES.get(name, {})
    for key, value in arguments.items():
        if key not in defaults:
            raise UserError(f"model.arguments.{key} is not a key of {name}. {suggestion(key, defaults)}")
        _check_value(f"model.arguments.{key}", value, defaults[key])
    followed = {
        key: value
        for key, value in task_arguments(scale, channels).items()
        if key in defaults and not isinstance(defaults[key], list)
    }
    cpu = torch.device("cpu")
    try:
        # Networks read their rates of stochastic depth from a `linspace`, which has no values on the meta device.
        with OnDevice(torch.linspace, cpu), cpu if name in NEVER_OUTLINED else nullcontext():
            return architecture.network(**PUBLISHED_SIZES.get(name, {}) | followed | dict(arguments))
    except Exception as error:  # the classes check little, and fail in any way
        raise UserError(
            f"spandrel cannot build {name} with {in_words(scale, channels, arguments)}: {error!r}."
        ) from None


def task_arguments(scale: int, channels: int) -> dict[str, int]:
    return dict.fromkeys(SCALE_KEYS, scale) | dict.fromkeys(CHANNEL_KEYS, channels)


def in_words(scale: int, channels: int, arguments: Mapping[str, Any]) -> str:
    given = (f"model.arguments.{key}={value}" for key, value in arguments.items())
    return ", ".join([f"task.scale={scale}", f"task.channels={channels}", *given])


def _check_value(key: str, value: Any, default: Any) -> None:
    """Refuse a number that cannot be meant."""
    if isinstance(value, list | tuple):
        example = default[0] if isinstance(default, list | tuple) and default else None
        for index, each in enumerate(value):
            _check_value(f"{key}.{index}", each, example)
        return
    is_number = type(value) in (int, float)
    if is_number and not (math.isfinite(value) and 0 <= value <= MAX_WIDTH):
        raise UserError(f"{key}={value} must be from 0 to {MAX_WIDTH:,}.")
    if type(default) in (int, float) and value is not None and not is_number:
        raise UserError(f"{key}={value} must be a number, such as {default}.")
