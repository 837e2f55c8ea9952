"""Directions in a generator's code space: read from InterFaceGAN's and GANSpace's files, or computed."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import torch
from torch import Tensor
from torch.nn import functional

from taskzoo.errors import UserError
from taskzoo.io.arrays import ARRAY_SUFFIXES, read_arrays
from taskzoo.io.kinds import some
from taskzoo.io.tensor_files import read_weights
from taskzoo.models.stylegan2.generator import StyleGAN2

BARE = "direction"
#: A PCA's components, mean and standard deviations: in e4e's files, and in GANSpace's own.
PCA_NAMES = (("comp", "mean", "std"), ("lat_comp", "lat_mean", "lat_stdev"))


@dataclass(frozen=True)
class Direction:
    """A way to move codes.

    Args:
        step: What an amount of 1 adds to the codes, `n_styles` x `style_dim`.
        mean: For a principal component, the mean style.
        measure: For a principal component, what turns a style's offset from the mean into its coordinate.
    """

    step: Tensor
    mean: Tensor | None = None
    measure: Tensor | None = None

    def move(self, codes: Tensor, amount: float) -> Tensor:
        """Add `amount` steps to a batch of codes. A principal component's coordinate is set to `amount` instead."""
        if self.mean is None or self.measure is None:
            return codes + amount * self.step.to(codes)
        present = ((codes[:, 0] - self.mean.to(codes)) * self.measure.to(codes)).sum(1)
        return codes + (amount - present)[:, None, None] * self.step.to(codes)

    def within(self, layers: Sequence[int]) -> "Direction":
        """Return this direction for the styles of `layers` only."""
        step = torch.zeros_like(self.step)
        step[list(layers)] = self.step[list(layers)]
        return replace(self, step=step)


def sefa(generator: StyleGAN2, layers: Sequence[int]) -> list[Direction]:
    """Return the unit directions that these layers respond to most, strongest first (Shen and Zhou, 2021)."""
    last_head = generator.to_rgbs[-1] if generator.to_rgbs else generator.to_rgb1
    readers = [generator.conv1, *generator.convs, last_head]  # of each style
    rows = torch.cat([readers[layer].get_parameter("conv.modulation.weight") for layer in layers])
    axes, _ = _main_axes(functional.normalize(rows.detach()))
    return [Direction(axis.expand(generator.n_styles, -1)) for axis in axes]


def principal_components(generator: StyleGAN2) -> list[Direction]:
    """Return the axes along which the generator's own w vary most, widest first (Härkönen et al., 2020)."""
    samples = generator.sample_space().cpu()
    mean = samples.mean(0)
    axes, lengths = _main_axes(samples - mean)
    return _components(axes, mean, lengths / (len(samples) - 1) ** 0.5, generator.n_styles)


def _main_axes(rows: Tensor) -> tuple[Tensor, Tensor]:
    """Return the right singular vectors and their values. Each one's largest entry is positive, on any machine."""
    _, values, axes = torch.linalg.svd(rows.cpu().double(), full_matrices=False)
    signs = axes.gather(1, axes.abs().argmax(1, keepdim=True)).sign()
    return (axes * signs).float(), values.float()


def _components(axes: Tensor, mean: Tensor, deviations: Tensor, n_styles: int) -> list[Direction]:
    return [
        Direction((deviation * axis).expand(n_styles, -1), mean, axis / deviation.clamp(min=1e-12))
        for axis, deviation in zip(axes, deviations, strict=True)
    ]


def read_directions(source: str | Path, generator: StyleGAN2) -> list[Direction]:
    """Return all that a file holds: one direction, the components of a PCA, or rosinality's factors."""
    path = Path(source).expanduser()
    if path.name.endswith("_boundary.npy") and not path.name.endswith("_w_boundary.npy"):
        raise UserError(
            f"{source}: InterFaceGAN gives this name to a direction in Z, but codes are in W. "
            "Use the file that ends in _w_boundary.npy. If this one is in W, rename it."
        )
    is_numpy = path.suffix.lower() in ARRAY_SUFFIXES and not str(source).startswith("hf:")
    tensors = read_arrays(path, BARE) if is_numpy else read_weights(source, bare_as=BARE).tensors()
    tensors = {name: tensor.float() for name, tensor in tensors.items()}
    if not all(tensor.isfinite().all() for tensor in tensors.values()):
        raise UserError(f"{source}: it holds values that are not finite.")
    if directions := _fitting(tensors, generator.n_styles, generator.style_dim):
        return directions
    shapes = some([f"{name} {list(tensor.shape)}" for name, tensor in tensors.items()], 4)
    raise UserError(
        f"{source} holds no direction for this generator's {generator.n_styles} styles of {generator.style_dim} "
        f"(it has {shapes or 'no tensor'}). Directions belong to one generator: name a file of InterFaceGAN, "
        "GANSpace or closed_form_factorization.py that was made for it, or compute them with method: sefa or pca."
    )


def _fitting(tensors: Mapping[str, Tensor], n_styles: int, style_dim: int) -> list[Direction]:
    if BARE in tensors:
        step = tensors[BARE].squeeze()
        return (
            [Direction(step.expand(n_styles, -1))]
            if step.shape in ((style_dim,), (n_styles, style_dim))
            else []
        )
    if "eigvec" in tensors and tensors["eigvec"].shape[:-1] == (style_dim,):
        return [Direction(axis.expand(n_styles, -1)) for axis in tensors["eigvec"].T]
    for names in PCA_NAMES:
        if tensors.keys() >= set(names):
            axes, mean, deviations = (tensors[name] for name in names)
            fits = mean.numel() == style_dim and axes.numel() == deviations.numel() * style_dim
            if fits and axes.shape[-1:] == (style_dim,):
                return _components(
                    axes.reshape(-1, style_dim), mean.flatten(), deviations.flatten(), n_styles
                )
    return []
