"""What the diffusion task asks of a model. Only `Denoiser` is required."""

from collections.abc import Mapping, Sequence
from typing import Protocol

from torch import Tensor, nn


class Denoiser(Protocol):
    """Any module that estimates its process's target, such as the noise, from a noisy image."""

    def forward(self, noisy: Tensor, time: Tensor) -> Tensor:
        """Map N x C x H x W, and N times in float32, to a tensor of the shape of `noisy`."""


class TakesLabels(Protocol):
    """Needed by `task.conditional=true`. Give `labels` the default None, so that the model is a `Denoiser` too."""

    def forward(self, noisy: Tensor, time: Tensor, labels: Tensor) -> Tensor:
        """Also take N class indices in int64, where the index `num_classes` means "no class"."""


class TakesImage(Protocol):
    """Needed by `task.condition=image`."""

    def forward(self, noisy: Tensor, time: Tensor, *, condition: Tensor) -> Tensor:
        """Also take N x `condition_channels` x H x W in about -1..1. All -2 means "no image"."""


class StatesConditionChannels(Protocol):
    """Lets the task check `condition_channels` before any image is run."""

    condition_channels: int


class TakesText(Protocol):
    """Needed by `task.condition=text`. A constructor argument `text_width` is given D. Give both the default None."""

    def forward(self, noisy: Tensor, time: Tensor, *, text: Tensor, text_mask: Tensor) -> Tensor:
        """Also take N x L x D tokens, and an N x L mask that is false for padding. L varies, and no row is empty."""


class ShowsTokens(Protocol):
    """Needed by `task.losses.repa`. Each token stands for a patch whose side is `size_multiple`."""

    width: int
    size_multiple: int

    def forward(self, noisy: Tensor, time: Tensor, *, hidden: list[Tensor]) -> Tensor:
        """Also append each block's output to `hidden`: N x patches x `width`, row by row. Only training passes it."""


class StatesChannels(Protocol):
    """Needed by `task.channels=null` where no data fills that in. Otherwise it lets the task check the key."""

    channels: int


class StatesClassCount(Protocol):
    """Lets the task check `classes` before any image is run."""

    num_classes: int


class StatesSizeMultiple(Protocol):
    """Lets the task check `image_size`, and frees the image size of an ONNX export."""

    size_multiple: int


class ConvertsToDiffusers(Protocol):
    """Needed by `export format=diffusers`."""

    def to_diffusers(self, size: tuple[int, int]) -> tuple[nn.Module, float]:
        """Return a UNet2DModel or DiTTransformer2DModel for inputs of `size`, and its time over this model's."""


class AdaptsClasses(Protocol):
    """Lets fine-tuning keep each class's weights by its name."""

    def adapt_classes(
        self, state: Mapping[str, Tensor], old: Sequence[str], new: Sequence[str]
    ) -> dict[str, Tensor]:
        """Fit `state`, which learnt the classes `old`, to `new`. A tensor that is left out starts afresh."""
