"""Makes timm's networks. Building one never downloads, so a checkpoint opens without a connection.

A model builds its backbone with `create_backbone`, and calls `pretrained_state` from its `load_pretrained`.
"""

import difflib
import logging
from types import ModuleType
from typing import Any

import torch
from torch import Tensor, nn

from taskzoo.errors import UserError, import_extra

log = logging.getLogger(__name__)


def create_backbone(name: str, key: str = "model.backbone", **arguments: Any) -> nn.Module:
    """Return timm's network `name` with random weights.

    Args:
        name: an architecture with or without its weights' tag, such as `resnet18.a1_in1k`.
        key: the config key that named it, for messages.
        **arguments: those of `timm.create_model`, such as `features_only`.
    """
    network: nn.Module = _timm_knowing(name, key).create_model(name, pretrained=False, **arguments)
    return network


def pretrained_state(name: str, key: str = "model.backbone", **arguments: Any) -> dict[str, Tensor]:
    """Return the published weights of what `create_backbone` makes of the same arguments. They download once."""
    timm = _timm_knowing(name, key)
    advice = "To start from random weights, set model.pretrained=false."
    published = timm.get_pretrained_cfg(name)
    if published is None or not published.has_weights:
        raise UserError(f"{key}={name}: timm has no weights for it. {advice}")
    log.info("Starting from timm's weights %s (licence: %s).", name, published.license or "not stated")
    try:
        with torch.random.fork_rng(devices=[]):  # so that pretrained or not, the rest starts alike
            return dict(timm.create_model(name, pretrained=True, **arguments).state_dict())
    except Exception as error:  # the hub's errors derive from OSError, ValueError and its HTTP client's own
        cause = (str(error).strip().splitlines() or [type(error).__name__])[0]
        raise UserError(
            f"{key}={name}: its weights could not be loaded from Hugging Face or its local cache ({cause}) "
            f"Run the fetch command where there is a connection. {advice}"
        ) from None


def _timm_knowing(name: str, key: str) -> ModuleType:
    """Import timm, and refuse a name that it lacks. That includes `hf-hub:` names, which download to be built."""
    timm = import_extra("timm", "timm", f"{key}={name}")
    architecture, _, tag = name.partition(".")
    if not timm.is_model(architecture):
        nearest = difflib.get_close_matches(architecture, timm.list_models(), n=1)
        hint = f"Did you mean {nearest[0]}?" if nearest else "timm.list_models() lists them."
        raise UserError(f"{key}={name} is none of timm's architectures. {hint}")
    tagged = timm.list_pretrained(f"{architecture}.*")
    if tag and name not in tagged:
        raise UserError(
            f"{key}={name} names no weights of timm's. Choose from: {', '.join(tagged or [architecture])}."
        )
    return timm
