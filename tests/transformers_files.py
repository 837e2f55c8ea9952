"""Tiny networks in the folders that transformers saves, made without a download."""

import string

import pytest
import torch

LETTERS = {letter: number for number, letter in enumerate(["<pad>", "</s>", "<unk>", *string.printable])}


def text_encoder(folder, seed=0):
    """A whole T5 with its decoder, as they are published, whose tokens are letters."""
    transformers = pytest.importorskip("transformers")
    import tokenizers

    torch.manual_seed(seed)
    config = transformers.T5Config(vocab_size=128, d_model=12, d_kv=4, d_ff=16, num_layers=1, num_heads=2)
    transformers.T5Model(config).save_pretrained(folder)
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE(LETTERS, [], unk_token="<unk>"))
    tokenizer.post_processor = tokenizers.processors.TemplateProcessing(
        "$A </s>", special_tokens=[("</s>", 1)]
    )
    tokenizer.save(str(folder / "tokenizer.json"))
    return folder


def dinov2(folder):
    transformers = pytest.importorskip("transformers")
    torch.manual_seed(0)
    config = transformers.Dinov2Config(
        hidden_size=12, num_hidden_layers=1, num_attention_heads=2, patch_size=4, image_size=12
    )
    transformers.Dinov2Model(config).save_pretrained(folder)
    return folder
