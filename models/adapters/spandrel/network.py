"""One of spandrel's networks behind the Protocol of super-resolution."""

import copy
import logging
from collections import Counter
from collections.abc import Iterator, Mapping
from typing import Annotated, Any

import torch
from pydantic import Field
from torch import Tensor, nn

from taskzoo.core.arguments import RemembersArguments
from taskzoo.core.bounds import Width, bounded
from taskzoo.core.tracing import larger
from taskzoo.errors import UserError
from taskzoo.models.adapters.spandrel import patches
from taskzoo.models.adapters.spandrel.architectures import architectures, build, in_words
from taskzoo.models.reflection import reflected_to

log = logging.getLogger(__name__)

#: spandrel runs these on one image at a time only. The same holds for DnCNN in its FDnCNN mode.
UNBATCHED = ("DRUNet", "IPT", "SeemoRe")
#: These are only convolutions, which run faster with the channels last in memory.
CHANNELS_LAST = ("Compact", "ESRGAN", "SPAN")
#: An export is tried on an image of this side, which holds several of any network's windows.
TRIAL_SIDE = 48
TRIAL_TOLERANCE = 1e-4
#: The side of the images that show which parameters training uses.
SMALL_SIDE = 16


class SpandrelNetwork(nn.Module, RemembersArguments):
    """Enlarges N x C x H x W images in 0..1, of any size, by `scale`. The output is not clamped.

    Args:
        architecture: The name of a class in `spandrel.architectures`, such as `HAT` or `RealPLKSR`.
        scale: The factor by which each side grows.
        channels: The channels of the input and the output.
        arguments: Further keywords of that class, as in `model.arguments.num_feat=24`. Without any, the networks
            listed here, DRCT, Swin2SR, ATD, OmniSR and SAFMN have their published size, and the rest have
            spandrel's defaults.
    """

    #: Before each of the library's own names in the state dict.
    library_prefix = "network."

    @bounded("model")
    def __init__(
        self,
        architecture: str,
        scale: Annotated[int, Field(ge=1, le=64)] = 2,
        channels: Width = 3,
        arguments: Mapping[str, Any] | None = None,
    ) -> None:
        super().__init__()
        self.architecture = architecture
        self.scale = scale
        self.channels = channels
        self.network = build(architecture, scale, channels, arguments or {})
        if torch.get_default_device().type == "meta":  # an outline, which only shows the tensors' shapes
            return
        self.settings = in_words(scale, channels, arguments or {})  # for messages
        descriptor = self._descriptor()
        self.sizes = descriptor.size_requirements
        self.is_unbatched = architecture in UNBATCHED or getattr(self.network, "mode", None) == "FDnCNN"
        self.supports_half = descriptor.supports_half
        self.discourages_tiles = descriptor.tiling.name != "SUPPORTED"
        # Calling the descriptor would turn gradients off, and only this private member knows the networks that
        # take more than an image. Its default is left out, since a lambda would keep the model from being pickled.
        call = descriptor._call_fn
        self.call = call if call.__module__.startswith("spandrel.architectures") else None

    def _descriptor(self) -> Any:
        """Return what spandrel makes of the network's tensors, having compared that with what was asked for."""
        try:
            with torch.random.fork_rng(devices=[]):
                descriptor = architectures()[self.architecture].reader.load(self.network.state_dict())
        except Exception as error:
            cause = " ".join(str(error).split())[:200]
            raise UserError(
                f"spandrel could not read back the files of a {self.architecture} with {self.settings} ({cause})."
            ) from None
        check_purpose(descriptor, f"model.architecture={self.architecture}")
        if (descriptor.scale, descriptor.input_channels) != (self.scale, self.channels):
            raise UserError(
                f"With {self.settings}, {self.architecture} enlarges {descriptor.input_channels} channel(s) by "
                f"{descriptor.scale}. Give task.scale and task.channels those values, or change model.arguments."
            )
        return descriptor

    def forward(self, image: Tensor) -> Tensor:
        height, width = image.shape[-2:]
        device = image.device.type
        if not self.supports_half and _autocasts_to_half(device):
            raise UserError(
                f"precision=16 is not safe for {self.architecture}, says spandrel. Use bf16 or 32."
            )
        try:
            output = self._run(self.network, self._padded(image))
        except ValueError as error:
            if "more than 1 value per channel" not in str(error):
                raise
            raise UserError(
                f"{self.architecture} normalises over the batch, so it needs data.batch_size=2 or more."
            ) from None
        return output[..., : height * self.scale, : width * self.scale]

    def _run(self, network: nn.Module, images: Tensor) -> Tensor:
        if self.is_unbatched and len(images) > 1:
            return torch.cat([self._run(network, image) for image in images.split(1)])
        # A copy, since RCAN scales its input in place.
        layout = torch.channels_last if self.architecture in CHANNELS_LAST else torch.contiguous_format
        images = images.clone(memory_format=layout)
        output: Tensor = self.call(network, images) if self.call else network(images)
        return output

    def _padded(self, image: Tensor) -> Tensor:
        if self.sizes.none:
            return image
        multiple = self.sizes.multiple_of
        sides = [larger(side, self.sizes.minimum) for side in image.shape[-2:]]
        height, width = ((side + multiple - 1) // multiple * multiple for side in sides)
        if self.sizes.square:
            height = width = larger(height, width)
        return reflected_to(image, height, width)

    def prepare_for(self, stage: str) -> None:
        if stage == "fit":
            self._freeze_unused()
            patches.build_masks_on_device(self.network)
        if stage == "predict":
            patches.fold_before_export(self.network)

    def _freeze_unused(self) -> None:
        """Freeze the parameters that a trial step gives no gradient, such as those that SPAN keeps for inference."""
        twin = copy.deepcopy(self.network).train()
        image = next(twin.parameters()).new_full((2, self.channels, SMALL_SIDE, SMALL_SIDE), 0.5)
        with torch.random.fork_rng(devices=[]), torch.enable_grad():
            twin.requires_grad_(True).zero_grad()
            try:
                self._run(twin, self._padded(image)).sum().backward()
            except (RuntimeError, AssertionError) as error:
                raise UserError(
                    f"{self.architecture} cannot train with {self.settings}: {error!r}."
                ) from error
        for parameter, tried in zip(self.network.parameters(), twin.parameters(), strict=True):
            if tried.grad is None:
                parameter.requires_grad_(False)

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
        guessed = self._descriptor().model.eval()
        image = self._padded(
            torch.rand(1, self.channels, TRIAL_SIDE, TRIAL_SIDE, generator=torch.Generator())
        )
        outputs = []
        for network in (self.network, guessed):
            with torch.random.fork_rng(devices=[]):  # some add noise
                outputs.append(self._run(network, image))
        if torch.allclose(outputs[0], outputs[1], atol=TRIAL_TOLERANCE):
            return None
        ours: Any = self.network.hyperparameters
        theirs = guessed.hyperparameters
        guesses = ", ".join(f"{key}={theirs[key]}" for key in theirs if str(theirs[key]) != str(ours[key]))
        return (
            f"spandrel would misread this {self.architecture}, since it takes its tensors to mean {guesses}."
        )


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
