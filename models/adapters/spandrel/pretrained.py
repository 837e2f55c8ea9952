"""Reads the files that spandrel knows."""

import inspect
import logging
from importlib.util import find_spec
from typing import Any

import torch
from torch import Tensor

from taskzoo.core.published import Imported
from taskzoo.errors import UserError, import_extra, install_advice
from taskzoo.io.tensor_files import WeightsFile, strip_prefixes
from taskzoo.models.adapters.spandrel.architectures import architectures, task_arguments
from taskzoo.models.adapters.spandrel.network import SpandrelNetwork, check_purpose

log = logging.getLogger(__name__)

#: Where files keep a state dict, the better first.
WRAPPERS = ("params_ema", "params-ema", "params", "model_state_dict", "state_dict", "model", "net")


def recognise(file: WeightsFile) -> Imported | None:
    """Return the file's network, with the arguments that spandrel infers from its tensors."""
    if find_spec("spandrel") is None:
        log.warning(
            "If %s is an upscaler, it needs the 'spandrel' extra. %s", file.path, install_advice("spandrel")
        )
        return None
    if (descriptor := _descriptor(file)) is None:
        return None
    check_purpose(descriptor, f"weights: {file.path}")
    network = descriptor.model
    name = next(name for name, each in architectures().items() if each.network is type(network))
    followed = task_arguments(descriptor.scale, descriptor.input_channels)
    defaults = architectures()[name].defaults
    arguments = {
        key: list(value) if isinstance(value, tuple) else value
        for key, value in network.hyperparameters.items()
        # Layer classes are always the defaults. Without the scale, fine-tuning can choose another.
        if key in defaults and not callable(value) and value != followed.get(key, inspect.Parameter.empty)
    }
    task_args: dict[str, Any] = {"scale": descriptor.scale, "channels": descriptor.input_channels}
    model_args = {"architecture": name, "arguments": arguments} | task_args
    if descriptor.purpose == "FaceSR" or descriptor.tiling.name != "SUPPORTED":
        task_args["tile"] = None
    if descriptor.tiling.name == "DISCOURAGED":
        log.info("spandrel advises against tiling %s, so images run whole unless task.tile is set.", name)
    state = {SpandrelNetwork.library_prefix + key: value for key, value in network.state_dict().items()}
    return Imported("spandrel", model_args, state, task_args)


def _descriptor(file: WeightsFile) -> Any:
    spandrel = import_extra("spandrel", "spandrel", f"Reading {file.path}")
    wrapped = next(
        (each for each in map(file.contents.get, WRAPPERS) if isinstance(each, dict)), file.contents
    )
    named = spandrel.canonicalize_state_dict({str(key): value for key, value in wrapped.items()})
    tensors = {key: value for key, value in named.items() if isinstance(value, Tensor)}
    # As they are first, since the keys of ESRGAN and DnCNN begin with `model.`, as those of Lightning's files do.
    inner = {key.removeprefix("model."): value for key, value in tensors.items()}
    for state in (tensors, inner, strip_prefixes(tensors)):
        try:
            with torch.random.fork_rng(devices=[]):
                return spandrel.MAIN_REGISTRY.load(state)
        except spandrel.UnsupportedModelError:
            continue
        except Exception as error:
            cause = " ".join(str(error).split())[:300]
            raise UserError(
                f"weights: {file.path} looks like one of spandrel's networks, but spandrel cannot load it "
                f"({type(error).__name__}: {cause}). It may be damaged, or a variant that spandrel does not know."
            ) from None
    return None
