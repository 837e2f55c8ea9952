"""One of spandrel's networks behind the Protocol of super-resolution."""

import logging
from collections import Counter
from collections.abc import Iterator, Mapping
from fnmatch import fnmatchcase
from typing import Any

import torch
from torch import Tensor, nn

from taskzoo.core.arguments import RemembersArguments
from taskzoo.errors import UserError
from taskzoo.models.adapters.spandrel.architectures import architectures, build, in_words
from taskzoo.models.reflection import reflected_to

log = logging.getLogger(__name__)

#: Parameters that get no gradient in training, which DDP would wait for.
UNTRAINED = {"SPAN": ("*.eval_conv.*",)}
#: These are only convolutions, which run faster with the channels last in memory.
CHANNELS_LAST = ("Compact", "ESRGAN", "SPAN")
#: An export is tried on an image of this side, which holds several of any network's windows.
TRIAL_SIDE = 48
TRIAL_TOLERANCE = 1e-4


class SpandrelNetwork(nn.Module, RemembersArguments):
    """Enlarges N x C x H x W images in 0..1, of any size, by `scale`. The output is not clamped.

    Args:
        architecture: The name of a class in `spandrel.architectures`, such as `HAT` or `RealPLKSR`.
        scale: The factor by which each side grows.
        channels: The channels of the input and the output.
        arguments: Further keywords of that class. Without any, the network has its published size.
    """

    #: Before each of the library's own names in the state dict.
    library_prefix = "network."

    def __init__(
        self, architecture: str, scale: int = 2, channels: int = 3, arguments: Mapping[str, Any] | None = None
    ) -> None:
        super().__init__()
        self.architecture = architecture
        self.scale = scale
        self.channels = channels
        self.network = build(architecture, scale, channels, arguments or {})
        for name, parameter in self.network.named_parameters():
            if any(fnmatchcase(name, pattern) for pattern in UNTRAINED.get(architecture, ())):
                parameter.requires_grad_(False)
        if next(self.parameters()).is_meta:  # an outline, which only shows the tensors' shapes
            return
        descriptor = self._descriptor(in_words(scale, channels, arguments or {}))
        self.sizes = descriptor.size_requirements
        self.supports_half = descriptor.supports_half
        # Calling the descriptor would turn gradients off, and only this private member knows the networks that
        # take more than an image. Its default is left out, since a lambda would keep the model from being pickled.
        call = descriptor._call_fn
        self.call = call if call.__module__.startswith("spandrel.architectures") else None

    def _descriptor(self, settings: str) -> Any:
        """Return what spandrel makes of the network's tensors, having compared that with what was asked for."""
        try:
            with torch.random.fork_rng(devices=[]):
                descriptor = architectures()[self.architecture].reader.load(self.network.state_dict())
        except Exception as error:
            cause = " ".join(str(error).split())[:200]
            raise UserError(
                f"spandrel could not read back the files of a {self.architecture} with {settings} ({cause})."
            ) from None
        check_purpose(descriptor, f"model.architecture={self.architecture}")
        if (descriptor.scale, descriptor.input_channels) != (self.scale, self.channels):
            raise UserError(
                f"With {settings}, {self.architecture} enlarges {descriptor.input_channels} channel(s) by "
                f"{descriptor.scale}. Give task.scale and task.channels those values, or change model.arguments."
            )
        return descriptor

    def forward(self, image: Tensor) -> Tensor:
        height, width = image.shape[-2:]
        device = image.device.type
        if not self.supports_half and _autocasts_to_half(device):
            raise UserError(f"precision=16 is not safe for {self.architecture}, says spandrel. Use bf16 or 32.")
        padded = self._padded(image)
        if self.architecture in CHANNELS_LAST:
            padded = padded.contiguous(memory_format=torch.channels_last)
        try:
            output: Tensor = self.call(self.network, padded) if self.call else self.network(padded)
        except ValueError as error:
            if "more than 1 value per channel" not in str(error):
                raise
            raise UserError(
                f"{self.architecture} normalises over the batch, so it needs data.batch_size=2 or more."
            ) from None
        return output[..., : height * self.scale, : width * self.scale]

    def _padded(self, image: Tensor) -> Tensor:
        if self.sizes.none:
            return image
        multiple = self.sizes.multiple_of
        sides = [torch.sym_max(side, self.sizes.minimum) for side in image.shape[-2:]]
        height, width = ((side + multiple - 1) // multiple * multiple for side in sides)
        if self.sizes.square:
            height = width = torch.sym_max(height, width)
        return reflected_to(image, height, width)

    def blocks(self) -> list[nn.Module]:
        return list(dict.fromkeys(_repeated(self.network))) or [self.network]

    def published_layout(self) -> dict[str, Any]:
        """Return the weights as BasicSR saves them, which spandrel and its users read."""
        if problem := self._misreading():
            raise UserError(f"{problem} Export to .safetensors, which keeps the arguments for taskzoo.")
        return {"params": {key: value.contiguous() for key, value in self.network.state_dict().items()}}

    def state_for_library(self) -> dict[str, Tensor]:
        if problem := self._misreading():
            log.warning("%s taskzoo reads the file right.", problem)
        return dict(self.state_dict())

    @torch.no_grad()
    def _misreading(self) -> str | None:
        """Say so if spandrel, which guesses some arguments, would compute something else from these tensors.

        The trial also has SPAN fold its branches into the tensors that it keeps for inference.
        """
        guessed = self._descriptor("these settings").model.eval()
        image = self._padded(torch.rand(1, self.channels, TRIAL_SIDE, TRIAL_SIDE, generator=torch.Generator()))
        outputs = []
        for network in (self.network, guessed):
            with torch.random.fork_rng(devices=[]):  # some add noise
                outputs.append(self.call(network, image) if self.call else network(image))
        if torch.allclose(*outputs, atol=TRIAL_TOLERANCE):
            return None
        ours: Any = self.network.hyperparameters
        others = [f"{key}={value}" for key, value in guessed.hyperparameters.items() if str(value) != str(ours[key])]
        return f"spandrel would misread this {self.architecture}, since it takes its tensors to mean {', '.join(others)}."


def check_purpose(descriptor: Any, source: str) -> None:
    if descriptor.purpose == "Inpainting":
        raise UserError(f"{source} is a network for inpainting, which needs a mask. taskzoo cannot run it.")
    if descriptor.input_channels != descriptor.output_channels:
        raise UserError(
            f"{source} turns {descriptor.input_channels} channel(s) into {descriptor.output_channels}, but "
            "super-resolution keeps an image's channels."
        )


def _autocasts_to_half(device: str) -> bool:
    return torch.is_autocast_enabled(device) and torch.get_autocast_dtype(device) == torch.float16


def _repeated(module: nn.Module) -> Iterator[nn.Module]:
    """Yield the outermost composite layers that have a sibling of their class."""
    composites = [child for child in module.children() if list(child.children())]
    counts = Counter(map(type, composites))
    for child in composites:
        if counts[type(child)] > 1 and not isinstance(child, nn.Sequential | nn.ModuleList | nn.ModuleDict):
            yield child
        else:
            yield from _repeated(child)
