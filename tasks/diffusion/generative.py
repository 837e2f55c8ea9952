"""The half of the diffusion task that makes images: from noise, or from images that it is given."""

from collections import deque
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from tqdm import tqdm

from taskzoo.core.bounds import as_list
from taskzoo.core.outputs import OutputFolder, Writer
from taskzoo.core.published import Signature
from taskzoo.core.seeds import derive_seed
from taskzoo.core.task import Task
from taskzoo.core.tolerances import Limited
from taskzoo.datamodules.diffusion.batch import DiffusionBatch, EditRequest, PairRequest, SampleRequest
from taskzoo.errors import UserError, check_at_least
from taskzoo.tasks.diffusion.conditions import Condition
from taskzoo.tasks.diffusion.editing import Editing
from taskzoo.tasks.diffusion.model_checks import Given, call_model, size_multiple
from taskzoo.tasks.diffusion.pairs import Ensemble, GivenImage
from taskzoo.tasks.diffusion.pictures import ensemble_grid, ensemble_row, preview_pictures
from taskzoo.tasks.diffusion.process import NoiseProcess
from taskzoo.tasks.diffusion.sampling import Denoise, Sampler, SeededNoise
from taskzoo.tasks.diffusion.scores import Denoising
from taskzoo.tasks.diffusion.spaces import Pixels
from taskzoo.tasks.diffusion.writer import EnsembleWriter, Generated, SampleWriter

#: Previews use the fast sampler for at most this many steps, whichever one is configured.
PREVIEW_STEPS = 20


class Generative(Task[DiffusionBatch, Denoising]):
    """`Diffusion` sets these attributes."""

    process: NoiseProcess
    sampler: Sampler
    condition: Condition
    editing: Editing
    preview_count: int

    preview_samples = 1  # the previews show fixed noise, not the batch, so once is enough
    previews_show_samples = False
    preview_titles = ("samples", "trajectory")

    @property
    def space(self) -> Pixels:
        raise NotImplementedError

    @property
    def image_shape(self) -> tuple[int, int, int]:
        """The channels, height and width of what the network denoises: an image, or its latent."""
        return self.space.shape

    @property
    def classes(self) -> list[str]:
        return list(self.condition.classes)

    def denoise(self, noisy: Tensor, position: float, given: Given | None = None) -> Tensor:
        """Estimate the clean images or latents at one position, with guidance where there is a condition."""
        level = self.process.level(position)
        return level.clean_estimate(noisy, self.condition.guided(self.network, noisy, level, given or {}))

    def generate(self, seeds: Sequence[int], given: Given) -> Tensor:
        """Return the image of each seed, in -1..1."""
        return self.walk(seeds, self.sampler, partial(self.denoise, given=given)).clamp(-1, 1)

    def walk(
        self,
        seeds: Sequence[int],
        sampler: Sampler,
        denoise: Denoise,
        start: Tensor | None = None,
        size: Sequence[int] = (),
    ) -> Tensor:
        """Run `sampler` to its end, on noise of `size` or else the model's, and return the images unclipped."""
        shape = (self.image_shape[0], *(size or self.image_shape[1:]))
        states = tqdm(
            sampler.trajectory(denoise, SeededNoise(seeds, shape, self.device), start),
            desc=f"Sampling {len(seeds)} images",
            total=len(sampler.times),
            unit="step",
            leave=False,
            delay=2,
            disable=None if self.global_rank == 0 else True,
        )
        images = self.space.decode(deque(states, maxlen=1)[0].clean)
        if not images.isfinite().all():
            raise UserError("The network gives NaN or infinity. Try precision=32, or an earlier checkpoint.")
        return images

    @torch.no_grad()
    def sample(
        self,
        count: int = 16,
        seed: int = 0,
        class_name: str | int | None = None,
        batch_size: int = 64,
        prompts: Sequence[str] | str = (),
    ) -> Tensor:
        """Return the images that `predict` writes for this `count` and `seed`: N x C x H x W in 0..1.

        `prompts` take turns, until each has `count` images.
        """
        check_at_least("count", count)
        asked = as_list(prompts) if class_name is None else [str(class_name)]
        if prompts and self.condition.noun != "prompt":
            raise UserError("prompts need a model that is trained with task.condition=text.")
        count *= len(asked or self.condition.chosen) or 1
        parts = []
        for start in range(0, count, batch_size):
            numbers = range(count)[start : start + batch_size]
            seeds = [derive_seed(seed, "predict", number) for number in numbers]
            words = self.condition.words_for(numbers, asked)
            parts.append(self.generate(seeds, self.condition.encode(words, self.device)))
        return (torch.cat(parts) + 1) / 2

    def infer(self, batch: SampleRequest | EditRequest | PairRequest) -> Generated | Ensemble:
        if isinstance(batch, PairRequest):
            assert isinstance(self.condition, GivenImage)
            seeds, at_once = batch.seed.tolist(), int(batch.tiles_at_once[0])
            return self.condition.draw(self, batch.condition, seeds, at_once)
        if isinstance(batch, EditRequest):
            words = self.condition.words_for_editing(batch.number.tolist())
            images = self._edit(batch, self.condition.encode(words, self.device))
        else:
            self.editing.check_unused()
            words = self.condition.words_for(batch.number.tolist())
            images = self.generate(batch.seed.tolist(), self.condition.encode(words, self.device))
        return Generated((images + 1) / 2, words)

    def limited_results(self, batch: SampleRequest | EditRequest | PairRequest) -> list[Limited]:
        drawn = self.infer(batch)
        return [Limited.image(drawn.samples.flatten(0, 1) if isinstance(drawn, Ensemble) else drawn.image)]

    def _edit(self, batch: EditRequest, given: Given) -> Tensor:
        denoise = partial(self.denoise, given=given)
        plan = self.editing.set_up(self.sampler, denoise, self.space.encode(batch.image), batch.hole)
        # An autoencoder changes the known pixels too, so they are put back.
        return torch.where(
            batch.hole, self.walk(batch.seed.tolist(), *plan).clamp(-1, 1), self.space.as_decoded(batch.image)
        )

    def writer(self, folder: OutputFolder) -> Writer:
        if isinstance(self.condition, GivenImage):
            return EnsembleWriter(folder)
        return SampleWriter(folder, self.condition)

    def preview(self, batch: DiffusionBatch, prediction: Denoising) -> dict[str, Tensor]:
        if not self.preview_count:
            return {}
        if isinstance(self.condition, GivenImage) and (drawn := prediction.drawn):
            shown = range(min(self.preview_count, len(batch.name)))
            rows = [ensemble_row(batch.condition, drawn, row, batch.image) for row in shown]
            first = {name: each[:1] for name, each in self.condition.of(batch).items()}
            return self._preview_from_noise(1, first, ()) | {"samples": ensemble_grid(rows)}
        turns = self.condition.turns_in_previews(batch)
        words = self.condition.words_for(range(self.preview_count), turns)
        return self._preview_from_noise(len(words), self.condition.encode(words, self.device), turns)

    def _preview_from_noise(self, count: int, given: Given, turns: Sequence[str]) -> dict[str, Tensor]:
        seeds = [derive_seed("preview", number) for number in range(count)]
        noise = SeededNoise(seeds, self.image_shape, self.device)
        sampler = Sampler(
            self.process, steps=min(len(self.sampler.times), PREVIEW_STEPS), clip=self.sampler.clip
        )
        states = list(sampler.trajectory(partial(self.denoise, given=given), noise))
        return preview_pictures(
            states, self.space.decode, self.process.position_name, turns, self.condition.noun
        )

    # The network as a graph, for exports.

    def forward(self, *tensors: Tensor) -> Any:
        noisy, time, *others = tensors
        given = dict(zip(self.condition.meanings(), others, strict=False))
        return call_model(self.network, noisy, time, given)

    def example_inputs(self, count: int) -> tuple[Tensor, ...]:
        time = torch.as_tensor(self.process.training_level(torch.rand(count)).time).flatten()
        given = self.condition.example(count, self.image_shape[1:])
        return torch.randn(count, *self.image_shape), time, *given.values()

    def signature(self) -> Signature:
        inputs = {
            "noisy": f"B x C x H x W: {self.process.noisy_meaning}, where x is {self.space.meaning}",
            "time": f"B, float32: {self.process.time_meaning}",
            **self.condition.meanings(),
        }
        return Signature(inputs, {self.process.output_name: "B x C x H x W"}, size_multiple(self.model))
