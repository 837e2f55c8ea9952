"""Opens the generator that a run or checkpoint names, and makes sure that it is the right one."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from torch import Tensor
from torch.nn import functional

from taskzoo.core.paths import existing
from taskzoo.errors import UserError, check_within
from taskzoo.models.deterministic import adaptive_average
from taskzoo.models.stylegan2 import StyleGAN2
from taskzoo.models.stylegan2.pretrained import hash_generator, read_generator

LARGEST_SIDE = 8192
#: The least and the most for each key of `task.demo_generator`, and for each of its widths.
DEMO_RANGES = {"widths": (1, 1024), "style_dim": (1, 1024), "steps": (0, 1_000_000)}
MOST_DEMO_WIDTHS = 7  # 256 px; all its training images are held in memory


def check_demo_generator(settings: Mapping[str, Any] | None) -> None:
    """Refuse a `task.demo_generator` that cannot be fitted."""
    if not settings:
        return
    widths = settings.get("widths")
    if settings.keys() != DEMO_RANGES.keys() or isinstance(widths, str) or not isinstance(widths, Sequence):
        raise UserError(
            f"task.demo_generator={dict(settings)} must have a list of widths, a style_dim and steps, "
            "as in {widths: [48, 32, 16], style_dim: 32, steps: 1000}."
        )
    check_within("The length of task.demo_generator.widths", len(widths), 1, MOST_DEMO_WIDTHS)
    for name, (least, most) in DEMO_RANGES.items():
        for value in widths if name == "widths" else [settings[name]]:
            if type(value) is not int:
                raise UserError(f"task.demo_generator.{name}: {value} must be a whole number.")
            check_within(f"task.demo_generator.{name}", value, least, most)


def open_generator(file: str | Path | None, expected_hash: str | None) -> StyleGAN2:
    """Load the generator in `file`, and refuse it if its hash is not the expected one."""
    if not (file := existing("generator", file)):
        raise UserError("Inversion needs a generator. Name a StyleGAN2 file with task.generator=FILE.")
    generator = read_generator(file)
    if expected_hash is not None and (found := hash_generator(generator)) != expected_hash:
        raise UserError(
            f"task.generator: {file} is not the generator that this encoder was trained for (its hash starts "
            f"{found[:12]}, not {str(expected_hash)[:12]}). Name that one, or use this one on purpose with "
            "task.generator_hash=null."
        )
    return generator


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
