"""Keeps each caption's tokens on disk, so that the text encoder sees it once and no training step runs it."""

import logging
from collections.abc import Sequence
from typing import Protocol

import torch
from torch import Tensor
from tqdm import tqdm

from taskzoo.datamodules.diffusion.latents import keep, left_the_cache
from taskzoo.errors import UserError
from taskzoo.io.cache import cache_folder, find_array

log = logging.getLogger(__name__)

ENCODED_AT_ONCE = 64


class Encoder(Protocol):
    hash: str
    max_tokens: int

    def review(self, texts: Sequence[str], noun: str) -> int:
        """Warn of those that lose words, and return the most tokens that one has."""

    def __call__(self, captions: Sequence[str]) -> list[Tensor]:
        """Return tokens x width for each caption, on the CPU."""


class TokenCache:
    """Entries are known by their text. Samples are padded to the longest caption, so all steps have one shape."""

    def __init__(self, encoder: Encoder, captions: Sequence[str]) -> None:
        self.tag = f"tokens-{encoder.hash}-{encoder.max_tokens}-"
        if not any(captions):
            raise UserError("Every caption is empty. Fill them in, or name their column with data.captions.")
        self.length = encoder.review(captions, "caption")

    def fill(self, encoder: Encoder, captions: Sequence[str]) -> None:
        """Encode those that the cache lacks."""
        missing = sorted((each for each in captions if find_array((), self.tag + each) is None), key=len)
        if missing:
            log.info(
                "Encoding %s distinct caption(s) into the cache in %s.", f"{len(missing):,}", cache_folder()
            )
        starts = range(0, len(missing), ENCODED_AT_ONCE)
        for start in tqdm(starts, desc="Encoding", unit="batch", leave=False, delay=2, disable=None):
            part = missing[start : start + ENCODED_AT_ONCE]
            for caption, tokens in zip(part, encoder(part), strict=True):
                keep("task.text_encoder", "tokens", (), self.tag + caption, tokens, len(missing))

    def read(self, caption: str, name: str) -> tuple[Tensor, Tensor]:
        """Return the padded tokens of the sample `name`, and a mask that is false for the padding."""
        if (entry := find_array((), self.tag + caption)) is None:
            raise left_the_cache(f"The caption of {name}")
        tokens = torch.zeros(self.length, entry.shape[1], dtype=torch.float16)
        tokens.numpy()[: len(entry)] = entry
        return tokens, torch.arange(self.length) < len(entry)
