"""The whole answer for a batch: encoding, refinement, pivotal tuning and edits."""

from collections.abc import Sequence
from pathlib import Path

import torch
from torch import Tensor
from torch.nn import functional

from taskzoo.core.kernels import plain_float32
from taskzoo.core.outputs import OutputFolder, Writer
from taskzoo.core.tolerances import Limited
from taskzoo.datamodules.inversion import InversionBatch, InversionInput, car_rows
from taskzoo.datamodules.inversion_codes import SavedCodes
from taskzoo.errors import UserError
from taskzoo.models.stylegan2 import StyleGAN2
from taskzoo.models.stylegan2.directions import Direction
from taskzoo.models.stylegan2.pretrained import read_generator
from taskzoo.tasks.inversion.codes import WorksWithCodes
from taskzoo.tasks.inversion.editing import Edit
from taskzoo.tasks.inversion.results import Edited, Extended, Reconstruction, Result, extended
from taskzoo.tasks.inversion.writer import InversionWriter


class Predicting(WorksWithCodes):
    """The part of `Inversion` that `predict` and validation call. That class's constructor sets the attributes."""

    refine_steps: int
    edits: dict[str, Edit]
    _directions: dict[str, Direction] | None = None

    @torch.no_grad()
    def _target(self, batch: InversionBatch) -> Tensor:
        """Return the batch's images, or draw them from the generator where the data has none."""
        if batch.image is not None:
            return batch.image
        # `loss` draws its noise from `batch.seed`. The target's must differ, as that of a photo would.
        seeds = batch.seed + 1
        return self._render(self.generator.draw_codes(seeds), self.generator.draw_noise(seeds)).clamp(-1, 1)

    def predict(self, batch: InversionBatch) -> Result:
        target = self._target(batch)
        codes, drafts = self._all_passes(target)
        codes = self.refine(target, codes, self.refine_steps)
        tuned = []
        if self.tuning.steps:
            pairs = zip(self._tuning_targets(batch, target), codes, strict=True)
            tuned = [self.tune(image, pivot, self.tuning.steps) for image, pivot in pairs]
        image = self._decode_each(codes, tuned)
        return (
            Extended(image, codes, target, drafts, tuned)
            if drafts or tuned
            else Reconstruction(image, codes, target)
        )

    def _tuning_targets(self, batch: InversionBatch | InversionInput, target: Tensor) -> Tensor:
        """Return the images at the size that is written, which without the face pool is the generator's."""
        if self.face_pool or not isinstance(batch, InversionInput) or batch.original is None:
            return target
        side = self.generator.size
        height = len(range(side)[car_rows(side)]) if self.car_crop else side
        return functional.interpolate(batch.original, (height, side), mode="bilinear", antialias=True)

    def _decode_each(self, codes: Tensor, tuned: Sequence[StyleGAN2 | None]) -> Tensor:
        if not tuned:
            return self.decode(codes)
        return torch.cat([self.decode(each, generator=own) for each, own in zip(codes, tuned, strict=True)])

    def infer(self, batch: InversionBatch | SavedCodes) -> Result:
        result = self._from_codes(batch) if isinstance(batch, SavedCodes) else self.predict(batch)
        if not self.edits:
            return result
        result = extended(result)
        edits = {}
        for name, direction in self._find_directions().items():
            moved = {amount: direction.move(result.codes, amount) for amount in self.edits[name].amounts}
            edits[name] = [
                Edited(amount, self._decode_each(codes, result.tuned), codes)
                for amount, codes in moved.items()
            ]
        return result._replace(edits=edits)

    def limited_results(self, batch: InversionBatch | SavedCodes) -> list[Limited]:
        result = extended(self.infer(batch))
        edited = (step.image for steps in (result.edits or {}).values() for step in steps)
        return [Limited.image((image + 1) / 2) for image in (result.image, *edited)]

    def _find_directions(self) -> dict[str, Direction]:
        if self._directions is None:
            with plain_float32(self.device):
                self._directions = {
                    name: edit.direction(f"task.edits.{name}", self.generator)
                    for name, edit in self.edits.items()
                }
        return self._directions

    def _from_codes(self, batch: SavedCodes) -> Extended:
        generator = self.generator
        if self.tuning.steps or self.refine_steps:
            key = "tune_steps" if self.tuning.steps else "refine_steps"
            raise UserError(f"task.{key} needs images, but the input is codes. Set task.{key}=0.")
        _, styles, length = batch.codes.shape
        if styles not in (1, generator.n_styles) or length != generator.style_dim:
            raise UserError(
                f"input: {batch.file[0]} holds {styles} styles of {length}, but task.generator={self.generator_file} "
                f"takes {generator.n_styles} of {generator.style_dim}. Use the weights that made these codes."
            )
        codes = batch.codes.expand(-1, generator.n_styles, -1)
        tuned = [file and self._read_tuned(file) for file in batch.tuned_file or ()]
        image = self._decode_each(codes, tuned)
        return Extended(image, codes, image, tuned=tuned)

    def _read_tuned(self, file: Path) -> StyleGAN2:
        tuned = read_generator(file).to(self.device)
        # Tuning leaves the mapping network unchanged, so it identifies the generator that was copied.
        own = self.generator.style.state_dict().values()
        found = tuned.style.state_dict().values()
        if (
            tuned.size != self.generator.size
            or len(own) != len(found)
            or not all(map(torch.equal, own, found))
        ):
            raise UserError(
                f"input: {file} lies beside its codes, but was not tuned from task.generator={self.generator_file}. "
                "Use the weights that made it, or move it away."
            )
        return tuned

    def writer(self, folder: OutputFolder) -> Writer:
        return InversionWriter(folder)
