"""What the diffusion task receives."""

from dataclasses import dataclass
from typing import Any, NamedTuple

from torch import Tensor

from taskzoo.core.data.packed import to_unit
from taskzoo.core.items import Item


class DiffusionBatch(NamedTuple):
    """Images with the random draws of their training step, which the loader makes so that the GPU never waits."""

    name: Any
    seed: Any
    image: Tensor  # B x C x H x W in -1..1; not read for a training step that has `latent`
    label: Any  # B, an index into the classes; 0 where there are none
    noise: Tensor  # standard normal, shaped like `latent` or else like `image`
    time: Any  # B, uniform in 0..1: how far into the schedule
    label_draw: Any  # B, uniform in 0..1: the label is hidden where this is below `label_dropout`
    place: Tensor  # B x 2: the sample's position in its split, and the split's length
    latent: Any = None  # a draw of each image's cached latent, where the task has an autoencoder
    caption: Any = None  # B strings, with `task.condition=text`
    text: Any = None  # B x L x D in half precision: their cached tokens, padded with zeros
    text_mask: Any = None  # B x L, false for the padding
    features: Any = None  # B x patches x D in half precision: cached ones of DINOv2, for `task.losses.repa`


class PackedImages(DiffusionBatch):
    """Its `image` is still in the file's depth, or in 0..1."""

    def unpack(self) -> DiffusionBatch:
        image: Any = None if self.image is None else to_unit(self.image) * 2 - 1
        return DiffusionBatch(*self)._replace(image=image)


class SampleRequest(NamedTuple):
    """Asks for image `number` of `predict`."""

    name: Any
    seed: Any
    number: Any


class EditRequest(NamedTuple):
    """Asks for a changed copy of an image, as output `number` of `predict`."""

    name: Any
    seed: Any
    number: Any
    image: Tensor  # B x C x H x W in -1..1
    hole: Tensor  # B x 1 x H x W, true where the image is repainted
    is_deep: Any  # B: whether the file has more than 8 bits
    appearance: Any = None  # B of `Appearance`, with the levels by which outputs return to the file's counts


@dataclass(frozen=True, slots=True)
class ImageItem(Item):
    """An image file or, where `files` is empty, one `row` of the array that `source_array` names."""

    class_name: str | None = None
    source_array: str = ""
    row: int = 0
    place: tuple[int, int] = (0, 1)
    captions: tuple[str, ...] = ()
