"""Runs an encoder: once, or several times on its own reconstruction, as ReStyle is."""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from taskzoo.errors import UserError
from taskzoo.models.outputs import shape_in_words, wrong_output
from taskzoo.tasks.inversion.generator import Decoder


class PassResult(NamedTuple):
    """What one pass of the encoder leaves for the next."""

    codes: Tensor
    image: Tensor


def one_pass(
    encoder: nn.Module, decoder: Decoder, image: Tensor, before: PassResult | None, iterates: bool
) -> Tensor:
    """Run the encoder once, and return its codes in float32 or say what is wrong with its output."""
    generator = decoder.generator
    if not iterates:
        codes = encoder(image)
    elif before is None:
        average = decoder.render(generator.latent_avg[None])
        codes = encoder(_paired(image, average.expand(image.shape[0], -1, -1, -1)), None)
    else:
        codes = encoder(_paired(image, before.image.detach()), before.codes.detach())
    wanted = (image.shape[0], generator.n_styles, generator.style_dim)
    if not isinstance(codes, Tensor) or codes.shape != wanted:
        meaning = f"N x n_styles x style_dim of task.generator={decoder.file}"
        raise wrong_output(encoder, codes, f"W+ codes of {shape_in_words(wanted)} ({meaning})")
    return codes.float()


def all_passes(
    encoder: nn.Module, decoder: Decoder, image: Tensor, passes: int | None
) -> tuple[Tensor, list[Tensor]]:
    """Return the last pass's codes, and the earlier passes' images. `passes` is None if it does not iterate."""
    codes = one_pass(encoder, decoder, image, None, iterates=passes is not None)
    drafts = []
    for _ in range((passes or 1) - 1):
        drafts.append(decoder.render(codes))
        codes = one_pass(encoder, decoder, image, PassResult(codes, drafts[-1]), iterates=True)
    return codes, drafts


def _paired(image: Tensor, drawn: Tensor) -> Tensor:
    if image.shape != drawn.shape:
        raise UserError(
            f"This encoder compares images with its own reconstructions, so they must be of task.image_size: "
            f"{shape_in_words(drawn.shape)}, not {shape_in_words(image.shape)}. Resize them first."
        )
    return torch.cat([image, drawn.to(image.dtype)], 1)
