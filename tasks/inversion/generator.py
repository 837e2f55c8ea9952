"""Opens the generator that a run or checkpoint names, and makes sure that it is the right one."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any

from pydantic import Field
from torch import Tensor
from torch.nn import functional

from taskzoo.core.annotations import check_kind
from taskzoo.core.paths import existing
from taskzoo.core.published import TypedArgs
from taskzoo.errors import UserError
from taskzoo.io.tensor_files import WeightsFile
from taskzoo.models.deterministic import adaptive_average
from taskzoo.models.stylegan2 import StyleGAN2
from taskzoo.models.stylegan2.pretrained import find_generator, hash_generator, read_generator

NO_GENERATOR = """Inversion needs a generator. Name a StyleGAN2 file with task.generator=FILE, or train one first:
  taskzoo-train task=gan data.root=photos run_dir=runs/gan
  taskzoo-train task=inversion data.root=photos task.generator=runs/gan/checkpoints/best.ckpt
That encoder's predict then edits photos, as docs/tasks/inversion.md shows."""

DemoWidth = Annotated[int, Field(ge=1, le=1024)]
#: The keys of `task.demo_generator`. Seven widths make 256 px, at which its training images still fit in memory.
DEMO_KEYS = {
    "widths": Annotated[Sequence[DemoWidth], Field(min_length=1, max_length=7)],
    "style_dim": DemoWidth,
    "steps": Annotated[int, Field(ge=0, le=1_000_000)],
}


def check_demo_generator(settings: Mapping[str, Any] | str | None) -> None:
    """Refuse a `task.demo_generator` that cannot be fitted."""
    if not settings or settings == "auto":
        return
    if not isinstance(settings, Mapping) or settings.keys() != DEMO_KEYS.keys():
        raise UserError(
            f"task.demo_generator={settings} must be auto, or have a list of widths, a style_dim and steps, "
            "as in {widths: [48, 32, 16], style_dim: 32, steps: 1000}."
        )
    for name, annotation in DEMO_KEYS.items():
        check_kind(f"task.demo_generator.{name}", settings[name], annotation)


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


def check_match(codes_shape: Sequence[int], generator: StyleGAN2, file: str | Path | None) -> None:
    """Refuse an encoder whose codes `generator` cannot take."""
    n_styles, style_dim = codes_shape
    if (n_styles, style_dim) != (generator.n_styles, generator.style_dim):
        raise UserError(
            f"The encoder and the generator do not match: the encoder gives {n_styles} styles of {style_dim}, "
            f"as for a {2 ** (n_styles // 2 + 1)} px generator, but task.generator={file} makes "
            f"{generator.size} px from {generator.n_styles} styles of {generator.style_dim}. "
            "Name the generator that the encoder was trained for."
        )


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
