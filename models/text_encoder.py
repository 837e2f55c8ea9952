"""A frozen text encoder of transformers, as the map from captions to the tokens that a diffusion model reads."""

import hashlib
import json
import logging
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.utils.rnn import pad_sequence

from taskzoo.errors import UserError, import_extra
from taskzoo.io.tensor_files import read_weights
from taskzoo.io.tensor_names import under
from taskzoo.io.text import read_text
from taskzoo.models.transformers_folders import build_network, find_folder, parameters_hash, read_folder

log = logging.getLogger(__name__)

KEY = "task.text_encoder"
CLASSES = {
    "t5": "T5EncoderModel",
    "mt5": "MT5EncoderModel",
    "umt5": "UMT5EncoderModel",
    "bert": "BertModel",
    "distilbert": "DistilBertModel",
    "roberta": "RobertaModel",
    "xlm-roberta": "XLMRobertaModel",
    "mpnet": "MPNetModel",
    "clip_text_model": "CLIPTextModel",
}
#: A tokenizer is in the first. Older ones have one of the others, which transformers converts.
VOCABULARIES = ("tokenizer.json", "spiece.model", "sentencepiece.bpe.model", "vocab.txt", "vocab.json")
TOKENIZER_FILES = (*VOCABULARIES, "merges.txt", "tokenizer_config.json", "special_tokens_map.json")
#: In an export that embeds the encoder, the tensor that holds its config and its tokenizer as JSON.
SETTINGS = "settings"
#: What a tokenizer gives for letters that it lacks.
UNKNOWN = ("<unk>", "[UNK]")
TOKENISED_AT_ONCE = 10_000


class TextEncoder(nn.Module):
    """Works in float32, and gives each token a mean of 0 and a deviation of 1, since encoders' scales differ.

    Args:
        source: Its folder, that of a pipeline with a `text_encoder`, `hf:owner/name`, or an export that embeds it.
        max_tokens: Longer captions are cut, as are those beyond the encoder's own limit.
    """

    def __init__(self, source: str | Path, max_tokens: int) -> None:
        super().__init__()
        tokenizers = import_extra("tokenizers", "transformers", KEY)
        # Left unset, it is warned of in each loader worker, though those never tokenise.
        os.environ.setdefault("TOKENIZERS_PARALLELISM", "true")
        self.config, self.vocabulary, tensors = _read(source)
        self.network = build_network(KEY, self.config, tensors, CLASSES)
        try:
            self.tokenizer = tokenizers.Tokenizer.from_str(self.vocabulary)
        except Exception as error:  # it has no class of its own
            raise UserError(f"{KEY}: the tokenizer of {source} is damaged ({error}).") from error
        settings = self.network.config
        words = sorted(self.tokenizer.get_vocab().items())
        if not words or max(number for _, number in words) >= settings.vocab_size:
            raise UserError(
                f"{KEY}: the tokenizer of {source} belongs to another network. Copy its own there."
            )
        self.width: int = settings.hidden_size
        # RoBERTa's and MPNet's positions start at 2.
        self.max_tokens: int = min(
            max_tokens, getattr(settings, "max_position_embeddings", max_tokens + 2) - 2
        )
        self.tokenizer.no_padding()
        self.tokenizer.enable_truncation(self.max_tokens)
        self.hash = hashlib.sha256(ascii([parameters_hash(self.network), words]).encode()).hexdigest()[:32]

    def review(self, texts: Sequence[str], noun: str) -> int:
        """Warn of those that lose words, calling each a `noun`. Return the most tokens that one has."""
        unknown = set(map(self.tokenizer.token_to_id, UNKNOWN))
        longest, cut, foreign = 1, 0, 0
        for start in range(0, len(texts), TOKENISED_AT_ONCE):
            for each in self.tokenizer.encode_batch(list(texts[start : start + TOKENISED_AT_ONCE])):
                longest = max(longest, len(each))
                cut += bool(each.overflowing)
                foreign += not unknown.isdisjoint(each.ids)
        if cut:
            advice = "task.max_tokens sets that, up to the encoder's limit."
            log.warning(
                "%s %s(s) are cut to their first %d tokens. %s", f"{cut:,}", noun, self.max_tokens, advice
            )
        if foreign:
            advice = "For other languages, choose a multilingual one."
            log.warning(
                "%s %s(s) have letters that %s cannot tell apart. %s", f"{foreign:,}", noun, KEY, advice
            )
        return longest

    @torch.no_grad()
    def forward(self, captions: Sequence[str]) -> list[Tensor]:
        """Return tokens x `width` for each caption, in half precision on the CPU. An empty one is one zero token."""
        device = self.network.device
        numbers = [torch.tensor(each.ids or [0]) for each in self.tokenizer.encode_batch(list(captions))]
        padded, mask = (each.to(device) for each in stack_tokens(numbers))
        with torch.autocast(device.type, enabled=False):
            states = self.network(input_ids=padded, attention_mask=mask).last_hidden_state
            tokens = functional.layer_norm(states, (self.width,)).half().cpu()
        if not tokens.isfinite().all():
            raise UserError(f"{KEY} gives NaN or infinity. Check its weights.")
        return [
            row[: len(each)] if caption.strip() else torch.zeros_like(row[:1])
            for caption, each, row in zip(captions, numbers, tokens, strict=True)
        ]

    def as_tensors(self) -> dict[str, Tensor]:
        """Return all that an export needs to embed it."""
        settings = bytearray(json.dumps([self.config, self.vocabulary]).encode())
        return {SETTINGS: torch.frombuffer(settings, dtype=torch.uint8), **self.network.state_dict()}


def stack_tokens(rows: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
    """Pad the rows with zeros to the longest. Also return a mask that is true for their own tokens."""
    masks = [torch.ones(len(row), dtype=torch.bool) for row in rows]
    return pad_sequence(list(rows), batch_first=True), pad_sequence(masks, batch_first=True)


def _read(source: str | Path) -> tuple[dict[str, Any], str, dict[str, Tensor]]:
    """Return the config, the tokenizer as JSON, and the tensors."""
    path = Path(source).expanduser()
    if path.suffix == ".safetensors" and path.is_file():
        tensors = under("text_encoder.", read_weights(path).contents)
        if SETTINGS in tensors:
            try:
                config, vocabulary = json.loads(tensors.pop(SETTINGS).numpy().tobytes())
                return dict(config), vocabulary, tensors
            except (TypeError, ValueError):
                raise UserError(f"{KEY}: the one in {path} is damaged. Use another copy.") from None
    root = find_folder(KEY, source, TOKENIZER_FILES)
    is_pipeline = (root / "text_encoder").is_dir()
    config, tensors = read_folder(KEY, root / "text_encoder" if is_pipeline else root)
    if config.get("model_type") == "clip" and isinstance(config.get("text_config"), dict):
        config = config["text_config"] | {"model_type": "clip_text_model"}
    config.pop("_name_or_path", None)  # a folder of its author's, which no export should hold
    return config, _read_tokenizer(root / "tokenizer" if is_pipeline else root, config), tensors


def _read_tokenizer(folder: Path, config: dict[str, Any]) -> str:
    if (folder / "tokenizer.json").is_file():
        return read_text(folder / "tokenizer.json")
    advice = "Add the tokenizer.json that its tokenizer's save_pretrained writes."
    if config.get("model_type") not in CLASSES or not any((folder / each).is_file() for each in VOCABULARIES):
        raise UserError(f"{KEY}: {folder} has no tokenizer of a text encoder. {advice}")
    transformers = import_extra("transformers", "transformers", KEY)
    try:
        stock = transformers.AutoConfig.for_model(config["model_type"])
        converted = transformers.AutoTokenizer.from_pretrained(
            folder, config=stock, trust_remote_code=False, local_files_only=True
        )
        return str(converted.backend_tokenizer.to_str())
    except Exception as error:  # transformers raises many kinds
        cause = " ".join(str(error).split())[:200]
        raise UserError(f"{KEY}: the tokenizer in {folder} cannot be read ({cause}). {advice}") from error
