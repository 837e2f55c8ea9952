"""Opens the generator that a run or checkpoint names, checks what is given to it, and draws with it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor, nn
from torch.nn import functional

from taskzoo.core.paths import existing
from taskzoo.core.protocols import offers
from taskzoo.core.published import TypedArgs
from taskzoo.datamodules.inversion import car_rows
from taskzoo.datamodules.inversion_codes import SavedCodes
from taskzoo.errors import UserError
from taskzoo.io.tensor_files import WeightsFile
from taskzoo.models.deterministic import adaptive_average
from taskzoo.models.stylegan2 import StyleGAN2
from taskzoo.models.stylegan2.pretrained import find_generator, hash_generator, read_generator
from taskzoo.tasks.inversion.protocol import StatesCodeShape

NO_GENERATOR = """Inversion needs a generator. Name a StyleGAN2 file with task.generator=FILE, or train one first:
  taskzoo-train task=gan data.root=photos run_dir=runs/gan
  taskzoo-train task=inversion data.root=photos task.generator=runs/gan/checkpoints/best.ckpt
That encoder's predict then edits photos, as docs/guides/editing.md shows."""


def open_generator(file: str | Path | None, expected_hash: str | None) -> StyleGAN2:
    """Load the generator in `file`, and refuse it if its hash is not the expected one."""
    if not (file := existing("generator", file)):
        raise UserError(NO_GENERATOR)
    generator = read_generator(file)
    if expected_hash is not None and (found := hash_generator(generator)) != expected_hash:
        raise UserError(
            f"task.generator: {file} is not the generator that this encoder was trained for (its hash starts "
            f"{found[:12]}, not {str(expected_hash)[:12]}). Name that one, or use this one on purpose with "
            "task.generator_hash=null."
        )
    return generator


def refuse_as_weights(file: WeightsFile, args: TypedArgs) -> None:
    """The last of the weight readers, for a file that holds only a generator."""
    if find_generator(file) is not None:
        raise UserError(
            f"weights: {file.path} is a StyleGAN2 generator. To train an encoder for it, pass it as "
            "task=inversion task.generator=FILE; weights= takes the encoder."
        )


@dataclass(frozen=True)
class Decoder:
    """Draws codes with the frozen generator, in the shape of the task's images."""

    generator: StyleGAN2
    file: str | Path | None  # for messages
    image_size: int
    car_crop: bool

    def render(self, codes: Tensor, noise: Sequence[Tensor] | None = None, pooled: bool = True) -> Tensor:
        return self.framed(self.generator(codes, noise), pooled)

    def framed(self, image: Tensor, pooled: bool) -> Tensor:
        image = pool(image, self.image_size) if pooled else image
        return image[:, :, car_rows(image.shape[2])] if self.car_crop else image

    @torch.no_grad()
    def sample(self, seeds: Tensor) -> Tensor:
        """Return a random image for each seed."""
        return self.render(self.generator.draw_codes(seeds), self.generator.draw_noise(seeds)).clamp(-1, 1)

    def check_encoder(self, model: nn.Module, state: Mapping[str, Tensor]) -> None:
        """Refuse weights of `model` whose codes the generator cannot take."""
        shape = model.code_shape(state) if offers(model, StatesCodeShape) else None
        generator = self.generator
        if shape is not None and tuple(shape) != (generator.n_styles, generator.style_dim):
            raise UserError(
                f"The encoder and the generator do not match: the encoder gives {shape[0]} styles of {shape[1]}, "
                f"as for a {2 ** (shape[0] // 2 + 1)} px generator, but task.generator={self.file} makes "
                f"{generator.size} px from {generator.n_styles} styles of {generator.style_dim}. "
                "Name the generator that the encoder was trained for."
            )

    def saved_codes(self, batch: SavedCodes) -> Tensor:
        """Return the batch's codes with a style for each layer, or refuse those of another generator."""
        _, styles, length = batch.codes.shape
        n_styles, style_dim = self.generator.n_styles, self.generator.style_dim
        if styles not in (1, n_styles) or length != style_dim:
            raise UserError(
                f"input: {batch.file[0]} holds {styles} styles of {length}, but task.generator={self.file} "
                f"takes {n_styles} of {style_dim}. Use the weights that made these codes."
            )
        return batch.codes.expand(-1, n_styles, -1)

    def open_tuned(self, file: Path) -> StyleGAN2:
        """Load a tuned copy of the generator. Tuning leaves the mapping network alone, so that identifies it."""
        tuned = read_generator(file).to(self.generator.latent_avg.device)
        own, found = (each.style.state_dict().values() for each in (self.generator, tuned))
        if (
            tuned.size != self.generator.size
            or len(own) != len(found)
            or not all(map(torch.equal, own, found))
        ):
            raise UserError(
                f"input: {file} lies beside its codes, but was not tuned from task.generator={self.file}. "
                "Use the weights that made it, or move it away."
            )
        return tuned


def pool(image: Tensor, side: int) -> Tensor:
    """Adaptive average pooling, in its faster and exportable forms where the sides divide."""
    own = image.shape[-1]
    if own == side:
        return image
    if own % side == 0:
        return functional.avg_pool2d(image, own // side)
    if side % own == 0:
        repeated: Tensor = functional.interpolate(image, scale_factor=side // own)
        return repeated
    return adaptive_average(image, side)
