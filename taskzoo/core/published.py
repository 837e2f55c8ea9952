"""How a task describes files that come from elsewhere, and graphs that go elsewhere."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, Protocol

from torch import Tensor, nn

from taskzoo.core.protocols import offers
from taskzoo.errors import UserError
from taskzoo.io.tensor_files import WeightsFile

#: In a folder that `export` has written: its entries, and what their format has no place for.
FOLDER_NOTES = "taskzoo.json"


@dataclass(frozen=True)
class Imported:
    """A published weights file, in our terms."""

    model: str  # an option of the `model` config group
    model_args: dict[str, Any]
    state: dict[str, Tensor]  # exactly the keys of that model's state dict
    task_args: dict[str, Any] = field(default_factory=dict)
    #: The state dict of the task's discriminator, where the file has one.
    discriminator: dict[str, Tensor] = field(default_factory=dict)


#: The task's arguments that the user typed.
TypedArgs = Mapping[str, Any]
#: Translates a file in one published layout, and returns None for any other.
Reader = Callable[[WeightsFile, TypedArgs], Imported | None]


class Publishable(Protocol):
    """A model that `export output=FILE.pth` can write."""

    def published_layout(self) -> dict[str, Any]:
        """Return the weights as the network's authors save them."""


def published_layout(network: nn.Module) -> dict[str, Any]:
    """Return the network's weights as its authors save them, for tools that read their files."""
    if not offers(network, Publishable):
        raise UserError(
            f"{type(network).__name__} has no method published_layout(), so it cannot be written in "
            "its authors' layout. Use .safetensors or .onnx."
        )
    return network.published_layout()


class WrapsLibrary(Protocol):
    """A model around a library's network. Its safetensors export is laid out so that the library reads it too."""

    #: What the model's state dict has before each of the library's own names.
    library_prefix: str

    def state_for_library(self) -> dict[str, Tensor]:
        """Return the model's state dict, ready for the library to use."""


@dataclass(frozen=True)
class Signature:
    """The inputs and outputs of `Task.forward` in order, each with its layout and range in words."""

    inputs: dict[str, str]
    outputs: dict[str, str]
    #: Height and width of the 4-D inputs may be any multiple of this; None where they are fixed.
    size_multiple: int | None = None
