"""Keeps each image's latent on disk, so that the autoencoder sees it once and no training step decodes it."""

import hashlib
import logging
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from tqdm import tqdm

from taskzoo.datamodules.diffusion.arrays import Collection
from taskzoo.datamodules.diffusion.batch import ImageItem
from taskzoo.errors import UserError
from taskzoo.io.cache import cache_folder, cached_array, find_array

log = logging.getLogger(__name__)

#: From B images in -1..1 to B entries. An autoencoder's are 2 x C x h x w: a mean and a standard deviation.
Encode = Callable[[Tensor], Tensor]


class Numbered(NamedTuple):
    number: Any
    image: Tensor


class LatentCache:
    """An entry has the latent of an image and, with `flip`, of its mirror image, which is not the mirrored latent.

    Entries are in half precision, in which ImageNet's fit the cache's default size.

    Args:
        key: The config key that names the network, for messages.
        recipe: Identifies that network, and how the images are read.
    """

    def __init__(
        self, key: str, recipe: str, size: tuple[int, int], flip: bool, arrays: Mapping[str, Collection]
    ) -> None:
        self.key = key
        self.tag = f"latents-{recipe}-{size[0]}x{size[1]}-{'mirrored' if flip else 'plain'}"
        self.flip = flip
        self.arrays = arrays

    def _key(self, item: ImageItem) -> tuple[Sequence[Path], str]:
        if item.files:
            return item.files, self.tag
        pixels = self.arrays[item.source_array].pixels[item.row]
        return (), f"{self.tag}-{hashlib.sha256(pixels.tobytes()).hexdigest()}"

    def missing(self, items: Iterable[ImageItem]) -> list[ImageItem]:
        """Look up each entry, since any may have been evicted. That also marks the others as in use."""
        shown = tqdm(items, desc="Checking the cache", unit="image", leave=False, delay=2, disable=None)
        return list(dict.fromkeys(item for item in shown if find_array(*self._key(item)) is None))

    def fill(
        self,
        items: Sequence[ImageItem],
        loader: Iterable[list[Numbered]],
        encode: Encode,
        device: torch.device,
    ) -> None:
        """Encode and keep the images of `loader`, whose numbers are their places in `items`."""
        if not items:
            return
        log.info("Encoding %s image(s) into the cache in %s.", f"{len(items):,}", cache_folder())
        for step in tqdm(loader, desc="Encoding", unit="batch", leave=False, delay=2, disable=None):
            for numbers, images in step:
                images = images.to(device)
                views = [images, images.flip(3)] if self.flip else [images]
                entries = torch.stack([encode(view) for view in views], 1).cpu().half()
                for number, entry in zip(numbers.tolist(), entries, strict=True):
                    if not entry.isfinite().all():
                        raise UserError(
                            f"{self.key} gives NaN or a huge latent for {items[number].name}. Check its weights."
                        )
                    keep(self.key, "latents", *self._key(items[number]), entry, len(items))

    def find(self, item: ImageItem, mirrored: bool, read: Callable[[ImageItem], object]) -> Tensor:
        """Return the item's entry. `read` raises the error of a file that could not be encoded."""
        if (entry := find_array(*self._key(item))) is None:
            read(item)
            raise left_the_cache(item.name)
        return torch.from_numpy(entry[int(mirrored)].copy())

    def draw(
        self,
        item: ImageItem,
        mirrored: bool,
        random: np.random.Generator,
        read: Callable[[ImageItem], object],
    ) -> Tensor:
        """Return a fresh sample of the item's latent."""
        mean, deviation = self.find(item, mirrored, read).float().numpy()
        return torch.from_numpy(mean + deviation * random.standard_normal(mean.shape, dtype=np.float32))


def keep(key: str, noun: str, files: Sequence[Path], tag: str, entry: Tensor, count: int) -> None:
    """Cache one of `count` entries of the network that `key` names. No run can go on without them."""
    cached_array(files, tag, entry.numpy)
    if find_array(files, tag) is None:
        raise UserError(
            f"{key}: the cache in {cache_folder()} has no room for the {noun}, of which this process "
            f"has {count * entry.nbytes / 1e9:.2g} GB. Raise TASKZOO_CACHE_GB, or move it with TASKZOO_CACHE_DIR."
        )


def left_the_cache(name: str) -> UserError:
    return UserError(
        f"{name} has changed, or its encoding has left the cache in {cache_folder()}. "
        "Resume the run, which encodes it again."
    )
