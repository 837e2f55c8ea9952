"""What the diffusion task receives."""

from dataclasses import dataclass
from typing import Any, NamedTuple

from torch import Tensor

from taskzoo.core.items import Item


class DiffusionBatch(NamedTuple):
    """Images with the random draws of their training step, which the loader makes so that the GPU never waits."""

    name: Any
    seed: Any
    image: Tensor  # B x C x H x W in -1..1
    label: Any  # B, an index into the classes; 0 where there are none
    noise: Tensor  # B x C x H x W, standard normal
    time: Any  # B, uniform in 0..1: how far into the schedule
    label_draw: Any  # B, uniform in 0..1: the label is hidden where this is below `label_dropout`
    place: Tensor  # B x 2: the sample's position in its split, and the split's length


class SampleRequest(NamedTuple):
    """Asks for image `number` of `predict`."""

    name: Any
    seed: Any
    number: Any


@dataclass(frozen=True, slots=True)
class ImageItem(Item):
    """An image file or, where `files` is empty, one `row` of the array that `source_array` names."""

    class_name: str | None = None
    source_array: str = ""
    row: int = 0
    place: tuple[int, int] = (0, 1)
