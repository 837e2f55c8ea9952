"""Keeps each caption's tokens on disk, so that the text encoder sees it once and no training step runs it."""

import logging
from collections.abc import Sequence
from typing import Protocol

import torch
from torch import Tensor
from tqdm import tqdm

from taskzoo.datamodules.diffusion.latents import keep, left_the_cache
from taskzoo.io.cache import cache_folder, find_array

log = logging.getLogger(__name__)

MEASURED_AT_ONCE = 10_000
ENCODED_AT_ONCE = 64


class Encoder(Protocol):
    hash: str
    max_tokens: int

    def measure(self, captions: Sequence[str]) -> list[tuple[int, bool]]:
        """Return how many tokens each caption has, and whether it is cut."""

    def __call__(self, captions: Sequence[str]) -> list[Tensor]:
        """Return tokens x width for each caption, on the CPU."""


class TokenCache:
    """Entries are known by their text. Samples are padded to the longest caption, so all steps have one shape."""

    def __init__(self, encoder: Encoder, captions: Sequence[str]) -> None:
        self.tag = f"tokens-{encoder.hash}-{encoder.max_tokens}-"
        parts = (
            captions[start : start + MEASURED_AT_ONCE] for start in range(0, len(captions), MEASURED_AT_ONCE)
        )
        measured = [each for part in parts for each in encoder.measure(part)]
        self.length = max([1, *(length for length, _ in measured)])
        if cut := sum(is_cut for _, is_cut in measured):
            log.warning(
                "%s caption(s) are cut to their first %d tokens. task.max_tokens sets that, up to the encoder's limit.",
                *(f"{cut:,}", encoder.max_tokens),
            )

    def fill(self, encoder: Encoder, captions: Sequence[str]) -> None:
        """Encode those that the cache lacks."""
        missing = sorted((each for each in captions if find_array((), self.tag + each) is None), key=len)
        if missing:
            log.info("Encoding %s caption(s) into the cache in %s.", f"{len(missing):,}", cache_folder())
        starts = range(0, len(missing), ENCODED_AT_ONCE)
        for start in tqdm(starts, desc="Encoding", unit="batch", leave=False, delay=2, disable=None):
            part = missing[start : start + ENCODED_AT_ONCE]
            for caption, tokens in zip(part, encoder(part), strict=True):
                keep("task.text_encoder", (), self.tag + caption, tokens, len(missing))

    def read(self, caption: str, name: str) -> tuple[Tensor, Tensor]:
        """Return the padded tokens of the sample `name`, and a mask that is false for the padding."""
        if (entry := find_array((), self.tag + caption)) is None:
            raise left_the_cache(f"The caption of {name}")
        tokens = torch.zeros(self.length, entry.shape[1], dtype=torch.float16)
        tokens.numpy()[: len(entry)] = entry
        return tokens, torch.arange(self.length) < len(entry)
