"""StyleGAN2's regularisers of the styles: mixing and path length. Each draw follows from a sample's seed."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn

from taskzoo.models.stylegan2.layers import StyleLayer
from taskzoo.models.stylegan2.noise import seeded_normal, seeded_uniform
from taskzoo.tasks.gan.protocol import Generator

#: Added to a sample's seed, for draws that are independent of its z and its noise.
SECOND_Z, CROSSOVER, AUGMENTATION, PROBE = range(1, 5)


def draw_w(generator: Generator, seeds: Tensor) -> Tensor:
    # The layers' noise reads each seed's stream from 0 on, so z takes the values before 0.
    return generator.map(seeded_normal(seeds, generator.style_dim, start=-generator.style_dim))


def mixed_codes(generator: Generator, seeds: Tensor, chance: float) -> Tensor:
    """Return W+ codes. With this `chance`, a sample's styles from a random layer on come from a second z."""
    first, second = draw_w(generator, torch.cat([seeds, seeds + SECOND_Z]))[:, None].chunk(2)
    toss, where = seeded_uniform(seeds + CROSSOVER, 2)[:, :, None].unbind(1)
    crossover = 1 + (where * (generator.n_styles - 1)).floor()
    is_second = (toss < chance) & (torch.arange(generator.n_styles, device=seeds.device) >= crossover)
    return torch.where(is_second[:, :, None], second, first)


def path_lengths(synthesise: Callable[[Tensor], Tensor], codes: Tensor, seeds: Tensor) -> Tensor:
    """Return how fast each image moves in a random direction as its styles move. The result has gradients."""
    offsets = torch.zeros_like(codes, requires_grad=True)  # the codes have no gradient under a frozen mapping
    # In float32, since no loss scaling protects this gradient from underflow.
    with torch.autocast(codes.device.type, enabled=False):
        images = synthesise(codes + offsets)
        probe = seeded_normal(seeds + PROBE, math.prod(images.shape[1:])).view(images.shape)
        (gradient,) = torch.autograd.grad((images * probe).sum(), offsets, create_graph=True)
    pixels = images.shape[2] * images.shape[3]
    lengths: Tensor = torch.linalg.vector_norm(gradient, dim=(1, 2)) / math.sqrt(pixels * codes.shape[1])
    return lengths


@contextmanager
def twice_differentiable(model: nn.Module) -> Iterator[None]:
    """Turn off compiling and, through eval mode, activation checkpointing. Neither has a second derivative."""
    training = [module for module in model.modules() if module.training]
    layers = [module for module in model.modules() if isinstance(module, StyleLayer)]
    model.eval()
    for layer in layers:
        layer.is_differentiated_twice = True
    try:
        with torch.compiler.set_stance("force_eager"):
            yield
    finally:
        for module in training:
            module.training = True
        for layer in layers:
            layer.is_differentiated_twice = False
