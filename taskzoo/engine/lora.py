"""Low-rank fine-tuning through peft, and the merging of its adapters into plain weights."""

import copy
import functools
import re
from collections.abc import Mapping
from typing import Any

from torch import Tensor, nn

from taskzoo.core.checkpoint import Checkpoint
from taskzoo.errors import UserError, import_extra

ADAPTER = "default"
_DOWN = f".lora_A.{ADAPTER}.weight"
_UP = f".lora_B.{ADAPTER}.weight"


def add_adapters(model: nn.Module, rank: int, kept_whole: frozenset[str] = frozenset()) -> None:
    """Freeze `model`, and give each linear and convolutional layer that was being trained an adapter.

    The layers named in `kept_whole` have no pretrained weights to adapt, so they are trained in full.
    """
    peft = import_extra("peft", "lora", "parameters.lora_rank")
    whole = [each for name, each in model.named_parameters() if name in kept_whole and each.requires_grad]
    layers = {
        name: layer
        for name, layer in model.named_modules()
        if isinstance(layer, nn.Linear | nn.Conv2d)
        and getattr(layer, "groups", 1) == 1
        and getattr(layer, "padding_mode", "zeros") == "zeros"
        and layer.weight.requires_grad
        and f"{name}.weight" not in kept_whole
    }
    if not layers:
        raise UserError(
            "parameters.lora_rank: this model has no linear or convolutional layer left to adapt."
        )
    # With alpha equal to the rank the update is not scaled, so a checkpoint needs nothing else to be merged.
    config = peft.LoraConfig(r=rank, lora_alpha=rank, target_modules="|".join(map(re.escape, layers)))
    own_classes = {name: type(layer) for name, layer in layers.items()}
    # peft makes an adapter by calling the layer's own class, whose constructor may take other arguments.
    for layer in layers.values():
        layer.__class__ = nn.Linear if isinstance(layer, nn.Linear) else nn.Conv2d
    peft.inject_adapter_in_model(config, model, ADAPTER)
    for name, layer in layers.items():
        layer.__class__ = own_classes[name]
        wrapper = model.get_submodule(name)
        wrapper.__class__ = _with_adapted_weight(wrapper.__class__)  # type: ignore[arg-type]
    for parameter in whole:
        parameter.requires_grad_(True)


@functools.cache
def _with_adapted_weight(peft_layer: Any) -> Any:
    """Some networks read a layer's weight instead of calling it, and peft would give them the frozen one."""

    class Adapted(peft_layer):  # type: ignore[misc]
        @property
        def weight(self) -> Tensor:
            base: Tensor = self.base_layer.weight
            return base + _update(self.lora_A[ADAPTER].weight, self.lora_B[ADAPTER].weight)

        def forward(self, *args: Any, **kwargs: Any) -> Any:
            base = self.base_layer
            if type(base).forward in (nn.Linear.forward, nn.Conv2d.forward):
                return super().forward(*args, **kwargs)
            # A forward of its own may pad or reshape in ways that peft cannot know, so it gets the adapted weight.
            twin = copy.copy(base)
            twin._parameters = {name: getattr(base, name) for name in base._parameters} | {
                "weight": self.weight
            }
            return twin.forward(*args, **kwargs)

        def __getattr__(self, name: str) -> Any:
            try:
                return super().__getattr__(name)
            except AttributeError:  # a stride, say
                return getattr(super().__getattr__("base_layer"), name)

    return Adapted


def _update(down: Tensor, up: Tensor) -> Tensor:
    return (up.flatten(1) @ down.flatten(1)).view(len(up), *down.shape[1:])


def merged_state(state: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Return the state dict of the network without adapters that computes the same. It needs no peft."""
    adapted = [key.removesuffix(_DOWN) for key in state if key.endswith(_DOWN)]
    merged = dict(state)
    for layer in adapted:
        update = _update(merged.pop(layer + _DOWN), merged.pop(layer + _UP))
        for key in [key for key in merged if key.startswith(f"{layer}.base_layer.")]:
            merged[layer + key.removeprefix(f"{layer}.base_layer")] = merged.pop(key)
        merged[f"{layer}.weight"] = merged[f"{layer}.weight"] + update
    return merged


def trained_whole(checkpoint: Checkpoint) -> frozenset[str]:
    """Return the names of the model's tensors that a run with adapters has been training in full."""
    names = (name.removeprefix("model.") for name in checkpoint.trained_names)
    return frozenset(name for name in names if not name.endswith((_DOWN, _UP)))
