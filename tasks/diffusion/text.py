"""The condition of `task.condition=text`: captions in training, and prompts in sampling."""

import logging
from collections.abc import Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from taskzoo.datamodules.diffusion import DiffusionData
from taskzoo.datamodules.diffusion.batch import DiffusionBatch
from taskzoo.errors import UserError
from taskzoo.models.text_encoder import TextEncoder, stack_tokens
from taskzoo.tasks.diffusion.conditions import Condition
from taskzoo.tasks.diffusion.model_checks import Given, check_hash, require_transformer
from taskzoo.tasks.diffusion.protocol import TakesText

log = logging.getLogger(__name__)

DEFAULT_ENCODER = "hf:google-t5/t5-small"
MAX_TOKENS = 120  # PixArt's
#: Without prompts, the previews take this many of the validation captions.
PREVIEW_CAPTIONS = 8
PROMPTS_KEPT = 1024


class Text(Condition):
    """The model is given `text`, a frozen encoder's tokens, and `text_mask`. No text is one token of zeros.

    The encoder stays on the CPU, and visits the device only to fill the cache. It may be larger than the model.
    """

    noun = "prompt"
    table = "prompts.csv"
    key = "task.prompts"

    def __init__(
        self,
        source: str | Path | None,
        known_hash: str | None,
        max_tokens: int,
        dropout: float,
        guidance: float,
        prompts: Sequence[str],
    ) -> None:
        super().__init__(dropout, guidance, prompts)
        self.source = source or DEFAULT_ENCODER
        self.known_hash = known_hash
        self.max_tokens = max_tokens
        self._tokens: dict[str, Tensor] = {}

    @cached_property
    def encoder(self) -> TextEncoder:
        encoder = open_encoder(self.source, self.known_hash, self.max_tokens)
        encoder.review(self.chosen, self.noun)
        return encoder

    def check(self, model: nn.Module) -> None:
        require_transformer(model, TakesText, "task.condition=text")

    def load(self) -> None:
        _ = self.encoder

    def supply(self, data: DiffusionData, device: torch.device) -> None:
        data.use_tokens(self.encoder.to(device))
        self.encoder.cpu()

    def as_supplied(self, batch: DiffusionBatch) -> DiffusionBatch:
        text, mask = self.of(batch).values()
        room = self.encoder.max_tokens - mask.shape[1]
        return batch._replace(
            text=functional.pad(text, (0, 0, 0, room)).half(), text_mask=functional.pad(mask, (0, room))
        )

    def embeddable(self) -> dict[str, dict[str, Tensor]]:
        return {"text_encoder": self.encoder.as_tensors()}

    def of(self, batch: DiffusionBatch) -> Given:
        if batch.text is not None:
            return {"text": batch.text.float(), "text_mask": batch.text_mask}
        # Only outside a Trainer, or with a user's own DataModule, are there no cached tokens.
        if batch.caption is None:
            raise UserError(
                "task.condition=text, but the data gives no captions. Give it condition='text' too."
            )
        return self.encode(batch.caption, batch.noise.device)

    def blank(self, given: Given) -> Given:
        mask = given["text_mask"]
        return {
            "text": given["text"].new_zeros(()),
            "text_mask": torch.arange(mask.shape[1], device=mask.device) == 0,
        }

    def encode(self, words: Sequence[str], device: torch.device) -> Given:
        """Each prompt is encoded alone, so that its tokens do not depend on the others."""
        if len(self._tokens) > PROMPTS_KEPT:
            self._tokens.clear()
        for prompt in set(words) - self._tokens.keys():
            (self._tokens[prompt],) = self.encoder([prompt])
        text, mask = stack_tokens([self._tokens[prompt] for prompt in words])
        return {"text": text.to(device).float(), "text_mask": mask.to(device)}

    def turns_in_previews(self, batch: DiffusionBatch) -> Sequence[str]:
        return self.chosen or list(dict.fromkeys(batch.caption or ()))[:PREVIEW_CAPTIONS]

    def example(self, count: int, size: tuple[int, int]) -> Given:
        length = self.encoder.max_tokens
        mask = torch.arange(length) <= torch.randint(length, (count, 1))
        return {"text": torch.randn(count, length, self.encoder.width), "text_mask": mask}

    def meanings(self) -> dict[str, str]:
        return {
            "text": "B x L x D, float32: the text encoder's last states, each normalised to a mean of 0 and a "
            "deviation of 1, and padded with zeros. No text is one token of zeros",
            "text_mask": "B x L, bool: false for padding",
        }

    def adapt(self, model: nn.Module, state: dict[str, Tensor], args: Mapping[str, Any]) -> dict[str, Tensor]:
        if args.get("condition") == "text" and args.get("text_encoder_hash") not in (None, self.encoder.hash):
            log.warning(
                "The weights learnt the tokens of another text encoder, and must relearn for this one."
            )
        return super().adapt(model, state, args)


def open_encoder(source: str | Path, known_hash: str | None, max_tokens: int) -> TextEncoder:
    """Read the encoder, and refuse another one than the weights were trained with."""
    encoder = TextEncoder(source, max_tokens)
    check_hash("text_encoder", source, known_hash, encoder.hash)
    return encoder


def describe_encoder(args: Mapping[str, Any]) -> dict[str, Any]:
    """Return the arguments of the task and the model that follow from `task.text_encoder`."""
    if args.get("condition") != "text":
        return {"text_width": 0}
    source = args.get("text_encoder") or DEFAULT_ENCODER
    encoder = open_encoder(source, args.get("text_encoder_hash"), args.get("max_tokens", MAX_TOKENS))
    return {"text_encoder": str(source), "text_encoder_hash": encoder.hash, "text_width": encoder.width}
