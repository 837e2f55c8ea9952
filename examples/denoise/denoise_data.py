"""Noisy and clean crops of photos."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torchvision.transforms.functional import crop

from taskzoo.core.data import DataModule
from taskzoo.core.images import probe_image, read_tensor
from taskzoo.core.items import Item
from taskzoo.datamodules.image_folder import find_images, input_images


class DenoiseBatch(NamedTuple):
    name: Any
    seed: Any
    noisy: Tensor  # N x 3 x H x W
    clean: Tensor  # N x 3 x H x W, 0..1


class DenoiseData(DataModule[Item, DenoiseBatch]):
    batch_type = DenoiseBatch

    def __init__(self, noise: float = 0.1, crop_size: int = 32, **shared: Any) -> None:
        super().__init__(**shared)
        self.noise, self.crop_size = noise, crop_size

    def discover(self, root: Path) -> dict[str, list[Item]]:
        return find_images(root)

    def check(self, item: Item) -> None:
        probe_image(item.files[0])

    def load(self, item: Item, seed: int, train: bool) -> DenoiseBatch:
        clean, random = read_tensor(item.files[0]), torch.Generator().manual_seed(seed)
        if train:
            spare = [max(1, side - self.crop_size + 1) for side in clean.shape[1:]]
            top, left = (int(torch.randint(each, (), generator=random)) for each in spare)
            clean = crop(clean, top, left, self.crop_size, self.crop_size)
        return DenoiseBatch(
            item.name, seed, clean + self.noise * torch.randn(clean.shape, generator=random), clean
        )

    def predict_items(self, inputs: Sequence[Path], count: int | None) -> list[Item]:
        return input_images(inputs)

    def load_input(self, item: Item, seed: int) -> DenoiseBatch:
        image = read_tensor(item.files[0])
        return DenoiseBatch(item.name, seed, image, image)
