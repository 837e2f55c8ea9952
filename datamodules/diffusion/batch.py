"""What the diffusion task receives."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from taskzoo.core.data.packed import to_unit
from taskzoo.core.items import Item
from taskzoo.io.images import Pixels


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
    condition: Any = None  # B x C x h x w in about -1..1, under `task.condition=image`; `scale` times smaller


class PackedImages(DiffusionBatch):
    """Its `image` and `condition` are still in the file's depth, or in 0..1."""

    def unpack(self) -> DiffusionBatch:
        images = {"image": self.image, "condition": self.condition}
        floats: dict[str, Any] = {
            name: to_unit(each) * 2 - 1 for name, each in images.items() if each is not None
        }
        return DiffusionBatch(*self)._replace(**floats)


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


class PairRequest(NamedTuple):
    """Asks for the samples of input `number` of `predict`, under `task.condition=image`."""

    name: Any
    seed: Any
    number: Any
    condition: Tensor  # B x C x h x w in about -1..1, of any size
    appearance: Any  # B of `Appearance`, whose levels give the outputs their type and counts
    tiles_at_once: Any  # B: how many tiles the network may be given


Request = SampleRequest | EditRequest | PairRequest


@dataclass(frozen=True, slots=True)
class ImageItem(Item):
    """An image file and any condition or mask or, without `files`, one `row` of the array that `source_array` names."""

    class_name: str | None = None
    source_array: str = ""
    row: int = 0
    place: tuple[int, int] = (0, 1)
    captions: tuple[str, ...] = ()


def with_place(items: Sequence[ImageItem], row: int) -> ImageItem:
    return replace(items[row], place=(row, len(items)))


def as_tensor(planes: Pixels, mirrored: bool) -> Tensor:
    return torch.from_numpy(planes[..., :: -1 if mirrored else 1].copy())
