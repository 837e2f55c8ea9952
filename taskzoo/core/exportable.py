"""What a task may say about its network, so that `export` can write it in other forms."""

from pathlib import Path
from typing import Any, ClassVar

from torch import Tensor

from taskzoo.core.networks import ModelT, NetworkOwner
from taskzoo.core.protocols import offers
from taskzoo.core.published import Publishable, Signature
from taskzoo.errors import UserError


class Exportable(NetworkOwner[ModelT]):
    """All of it is optional. `example_inputs` is enough for an ONNX export."""

    #: The values of `export format=` for which `export_folder` writes a folder.
    folder_formats: ClassVar[tuple[str, ...]] = ()

    def forward(self, *tensors: Tensor) -> Any:
        """The exportable graph."""
        return self.network(*tensors)

    def example_inputs(self, count: int) -> tuple[Tensor, ...]:
        """Random inputs for `forward`, as a batch of `count`."""
        raise UserError(f"{type(self).__name__} defines no example_inputs, so it has no ONNX export.")

    def signature(self) -> Signature:
        """Names and ranges of what `forward` takes and gives."""
        return Signature({"input": "as example_inputs gives it"}, {"output": "as forward gives it"})

    def published_layout(self) -> dict[str, Any]:
        """The network's weights as its authors save them, for tools that read their files."""
        if not offers(self.network, Publishable):
            raise UserError(
                f"{type(self.network).__name__} has no method published_layout(), so it cannot be written in "
                "its authors' layout. Use .safetensors or .onnx."
            )
        return self.network.published_layout()

    def export_folder(self, folder_format: str, folder: Path) -> dict[str, Any]:
        """Fill the empty `folder` and check the result. The plain values returned go into its `FOLDER_NOTES`."""
        raise NotImplementedError

    def embeddable(self) -> dict[str, dict[str, Tensor]]:
        """Frozen weights that an export may carry, by the name of the argument that holds their path.

        They are stored as `<argument>.<key>`, and on loading that argument points at the export itself.
        """
        return {}
