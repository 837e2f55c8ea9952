"""From images to codes and back, and what can be done with codes on the way."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

import torch
from numpy.typing import ArrayLike
from torch import Tensor

from taskzoo.core.protocols import offers
from taskzoo.core.task import Task
from taskzoo.core.trainable import total_loss
from taskzoo.datamodules.inversion import InversionBatch, car_rows
from taskzoo.errors import UserError
from taskzoo.models.outputs import shape_in_words, wrong_output
from taskzoo.models.stylegan2 import StyleGAN2
from taskzoo.models.stylegan2.directions import Direction
from taskzoo.tasks.inversion.editing import Edit
from taskzoo.tasks.inversion.generator import check_match, open_generator, pool
from taskzoo.tasks.inversion.loss import InversionLoss
from taskzoo.tasks.inversion.protocol import StatesCodeShape
from taskzoo.tasks.inversion.refinement import refine_codes
from taskzoo.tasks.inversion.results import Result
from taskzoo.tasks.inversion.tuning import ImageLoss, Tuning


class PassResult(NamedTuple):
    """What one pass of the encoder leaves for the next."""

    codes: Tensor
    image: Tensor


class WorksWithCodes(Task[InversionBatch, Result]):
    """The part of `Inversion` that owns the generator. That class's constructor sets the attributes below.

    Each public method takes a batch, or one item such as a saved .npy, and gives a batch.
    """

    objective: InversionLoss
    tuning: Tuning
    generator_file: str | Path | None
    generator_hash: str | None
    passes: int | None  # of an encoder that iterates
    image_size: int
    image_height: int
    face_pool: bool
    car_crop: bool
    refine_lr: float
    _generator: StyleGAN2 | None = None

    # The frozen networks.

    @property
    def generator(self) -> StyleGAN2:
        """The frozen StyleGAN2, loaded on first use."""
        return self._load_generator() if self._generator is None else self._generator

    def _load_generator(self) -> StyleGAN2:
        with torch.inference_mode(False):  # refinement differentiates through it
            generator = open_generator(self.generator_file, self.generator_hash)
            self._check_match(self.model.state_dict(), generator)
            self._generator = self.keep_frozen(generator)
        return generator

    def _check_match(self, state: Mapping[str, Tensor], generator: StyleGAN2) -> None:
        if offers(self.model, StatesCodeShape) and (shape := self.model.code_shape(state)) is not None:
            check_match(shape, generator, self.generator_file)

    def _load_loss_networks(self) -> None:
        for network in self.objective.load_weighted(self.image_height, self.image_size):
            self.keep_frozen(network)

    # Encoding and drawing.

    def _pass(self, image: Tensor, draft: PassResult | None) -> Tensor:
        """Run the encoder once, and return its codes in float32 or say what is wrong with its output."""
        if self.passes is None:
            codes = self.network(image)
        elif draft is None:
            average = self._render(self.generator.latent_avg[None])
            codes = self.network(_paired(image, average.expand(image.shape[0], -1, -1, -1)), None)
        else:
            codes = self.network(_paired(image, draft.image.detach()), draft.codes.detach())
        wanted = (image.shape[0], self.generator.n_styles, self.generator.style_dim)
        if not isinstance(codes, Tensor) or codes.shape != wanted:
            meaning = f"N x n_styles x style_dim of task.generator={self.generator_file}"
            raise wrong_output(self.network, codes, f"W+ codes of {shape_in_words(wanted)} ({meaning})")
        return codes.float()

    def _all_passes(self, image: Tensor) -> tuple[Tensor, list[Tensor]]:
        """Return the last pass's codes, and the images of the passes before it."""
        codes = self._pass(image, None)
        drafts = []
        for _ in range((self.passes or 1) - 1):
            drafts.append(self._render(codes))
            codes = self._pass(image, PassResult(codes, drafts[-1]))
        return codes, drafts

    def _render(self, codes: Tensor, noise: Sequence[Tensor] | None = None, pooled: bool = True) -> Tensor:
        return self._framed(self.generator(codes, noise), pooled)

    def _framed(self, image: Tensor, pooled: bool) -> Tensor:
        image = pool(image, self.image_size) if pooled else image
        return image[:, :, car_rows(image.shape[2])] if self.car_crop else image

    def _mean_terms(self, image: Tensor, target: Tensor, codes: Tensor | None = None) -> dict[str, Tensor]:
        terms = self.objective.terms(
            image, target, None if codes is None else codes - self.generator.latent_avg
        )
        return {name: term.mean() for name, term in terms.items()} | self.extra_terms(image, target)

    # From Python.

    def _as_batch(self, values: Tensor | ArrayLike, ndim: int) -> Tensor:
        tensor = torch.as_tensor(values, dtype=torch.float32, device=self.device)
        return tensor[None] if tensor.ndim == ndim - 1 else tensor

    @torch.no_grad()
    def encode(self, images: Tensor | ArrayLike) -> Tensor:
        """Return the encoder's codes for images of `image_size`."""
        return self._all_passes(self._as_batch(images, 4))[0]

    def decode(
        self, codes: Tensor | ArrayLike, full_size: bool = False, generator: StyleGAN2 | None = None
    ) -> Tensor:
        """Return the images of `codes`, not clamped. `full_size` skips the face pool. `generator` is a tuned one."""
        drawing = self.generator if generator is None else generator
        return self._framed(drawing(self._as_batch(codes, 3)), pooled=self.face_pool and not full_size)

    def interpolate(self, first: Tensor | ArrayLike, second: Tensor | ArrayLike, steps: int = 8) -> Tensor:
        """Return `steps` codes on the line from one code to another, both ends included."""
        start = self._as_batch(first, 3)
        end = self._as_batch(second, 3)
        if len(start) != 1 or start.shape != end.shape:
            raise UserError(
                f"interpolate takes two single codes, not {tuple(start.shape)} and {tuple(end.shape)}."
            )
        return torch.lerp(start, end, torch.linspace(0, 1, steps, device=self.device)[:, None, None])

    def mix(self, codes: Tensor | ArrayLike, other: Tensor | ArrayLike, layers: Iterable[int]) -> Tensor:
        """Return `codes` with the styles of `layers` taken from `other`. Early ones set shape, late ones colour."""
        codes = self._as_batch(codes, 3)
        taken = torch.zeros(codes.shape[1], 1, dtype=torch.bool, device=self.device)
        taken[list(layers)] = True
        return torch.where(taken, self._as_batch(other, 3), codes)

    def direction(
        self,
        file: str | Path | None = None,
        method: str | None = None,
        component: int = 0,
        layers: Iterable[int] | None = None,
    ) -> Direction:
        """Return a direction for `edit`. The arguments are those of an entry of `task.edits`."""
        edit = Edit((), file, method, component, None if layers is None else list(layers))
        return edit.direction("direction", self.generator)

    def edit(self, codes: Tensor | ArrayLike, direction: Direction, amount: float) -> Tensor:
        """Return `codes` moved along `direction`."""
        return direction.move(self._as_batch(codes, 3), amount)

    def refine(self, images: Tensor | ArrayLike, codes: Tensor | ArrayLike, steps: int) -> Tensor:
        """Lower each image's own training loss by `steps` of Adam on its codes, and return the best ones met."""
        if not steps:
            return self._as_batch(codes, 3)
        with torch.inference_mode(False), torch.enable_grad():
            self._load_loss_networks()
            target = self._as_batch(images, 4).detach().clone()
            wanted = self.objective.target_features(target)

            def losses_of(trial: Tensor) -> Tensor:
                image = self._render(trial)
                offsets = trial - self.generator.latent_avg
                terms = list(self.objective.terms(image, target, offsets, wanted).values())
                if self.extra_losses:  # each is a mean over its batch, so it gets one image at a time
                    pairs = zip(image.split(1), target.split(1), strict=True)
                    terms.append(torch.stack([total_loss(self.extra_terms(*pair)) for pair in pairs]))
                return torch.stack(terms).sum(0)

            return refine_codes(self._as_batch(codes, 3), losses_of, steps, self.refine_lr)

    def tune(self, image: Tensor | ArrayLike, codes: Tensor | ArrayLike, steps: int) -> StyleGAN2:
        """Return a copy of the generator that draws one image from its codes, after up to `steps` of Adam.

        The image has `image_size`, or the generator's own size.
        """
        with torch.inference_mode(False), torch.enable_grad():
            self._load_loss_networks()
            target = self._as_batch(image, 4).detach().clone()
            pivot = self._as_batch(codes, 3).detach().clone()
            pooled = target.shape[-1] != self.generator.size
            drawn = self._render(pivot, pooled=pooled)
            if len(pivot) != 1 or target.shape != drawn.shape:
                raise UserError(
                    f"tune takes one image of {shape_in_words(drawn.shape[1:])} and its codes, "
                    f"not {tuple(target.shape)} and {tuple(pivot.shape)}."
                )
            frame = partial(self._framed, pooled=pooled)
            loss = ImageLoss(frame, self._mean_terms, self.objective.weights.get("lpips", 0.0))
            return replace(self.tuning, steps=steps).run(self.generator, pivot, target, loss)


def _paired(image: Tensor, drawn: Tensor) -> Tensor:
    if image.shape != drawn.shape:
        raise UserError(
            f"This encoder compares images with its own reconstructions, so they must be of task.image_size: "
            f"{shape_in_words(drawn.shape)}, not {shape_in_words(image.shape)}. Resize them first."
        )
    return torch.cat([image, drawn.to(image.dtype)], 1)
