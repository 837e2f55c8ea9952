"""The options of `data.degradation`: how a photo becomes a model's input."""

import math
from collections.abc import Callable, Mapping
from typing import Any, Literal

import numpy as np
from numpy.random import Generator

from taskzoo.core.bicubic import reduce_pixels
from taskzoo.datamodules.pairs import video_codecs
from taskzoo.datamodules.pairs.ranges import FOR_ANY_DEGRADATION, KEYS, PRESETS, Ranges
from taskzoo.datamodules.pairs.real_world import single
from taskzoo.datamodules.pairs.real_world.drawing import Damage, draw_damage, happens, no_damage
from taskzoo.errors import UserError, check_choice
from taskzoo.io.images import Pixels
from taskzoo.io.images.pixels import white

#: The user's own, called with H x W x C float32 in 0..1, the scale and the sample's `numpy.random.Generator`.
OwnDegradation = Callable[..., Any]
DegradationKind = Literal["bicubic", "mild", "real", "noise", "jpeg"]
#: Each option, and how it is described to the user.
KINDS = {
    "bicubic": "bicubic reduction",
    "mild": "mild resizing and JPEG compression",
    "real": "Real-ESRGAN's degradations",
    "noise": "Gaussian noise",
    "jpeg": "JPEG compression",
}
#: Real-ESRGAN degrades 400 px to train on 256, so that most crops lie away from the filters' borders.
REAL_CONTEXT = 400 / 256
JPEG_BLOCK = 8
MAX_SCALE = 64
#: An image within this mean distance of MATLAB's reduction, on 0..1, was made by some such resizing.
RESIZING_TOLERANCE = 2 / 255
#: Floats that reach so many times white are levels of 255, which no noise explains.
FAR_BEYOND_WHITE = 16


def as_floats(pixels: Pixels) -> Pixels:
    return np.divide(pixels, white(pixels.dtype), dtype=np.float32, order="C")


def is_reduction(low: Pixels, high: Pixels, scale: int) -> bool:
    """Tell whether `low` is only a smaller copy of `high`, with no damage of its own."""
    reduced = as_floats(reduce_pixels(high, scale))
    return low.shape == reduced.shape and bool(np.abs(as_floats(low) - reduced).mean() < RESIZING_TOLERANCE)


class Degradation:
    """The arguments are the keys of `data` that `SuperResolutionData` documents."""

    def __init__(
        self,
        degradation: DegradationKind | OwnDegradation,
        scale: int,
        noise_sigma: float = 15.0,
        jpeg_quality: int = 40,
        damage: Mapping[str, Any] | None = None,
    ) -> None:
        self.own = degradation if callable(degradation) else None
        if self.own is None and not isinstance(degradation, str):
            raise UserError(
                f"data.degradation is a {type(degradation).__name__}. Name an option, or give it a _target_ that "
                "can be called with an image, the scale and a random generator."
            )
        if self.own is None:
            check_choice("data.degradation", degradation, KINDS)
        #: The option, or the name of the user's own code.
        self.kind = str(degradation if self.own is None else _name_of(self.own))
        self.scale = scale
        self.noise_sigma = noise_sigma
        self.jpeg_quality = jpeg_quality
        self.ranges = PRESETS.get(self.kind, Ranges()).with_keys(damage or {})

    def __str__(self) -> str:
        is_reduced_first = self.kind in ("noise", "jpeg") and self.scale > 1
        steps = [KINDS["bicubic"]] if is_reduced_first else []
        preset = PRESETS.get(self.kind, self.ranges)
        is_changed = (preset.first, preset.second) != (self.ranges.first, self.ranges.second)
        own_ranges = f"{self.kind} damage with the ranges of data.damage"
        steps.append(own_ranges if is_changed else KINDS.get(self.kind, self.kind))
        return " and ".join([*steps, "a video codec"] if self.ranges.video_prob else steps)

    @property
    def is_random(self) -> bool:
        """Whether each draw of a sample differs, in its damage or in where a crop meets JPEG's blocks."""
        return self.kind != "bicubic" or self.ranges.video_prob > 0

    @property
    def is_batched(self) -> bool:
        """Whether `draw` gives all of the damage, so that a device can do it. Video codecs run on the host."""
        return self.kind in PRESETS and not self.ranges.video_prob

    def check_installed(self) -> None:
        for codec in self.ranges.video_codecs if self.ranges.video_prob else ():
            video_codecs.pyav_for(codec)

    def idle_arguments(self) -> dict[str, str]:
        """Return the settings of the other kinds, and the ranges that nothing is drawn from."""
        passes = (f"damage.{key}" for key in KEYS if key not in FOR_ANY_DEGRADATION)
        owners = {"noise_sigma": ["noise"], "jpeg_quality": ["jpeg"]} | dict.fromkeys(passes, list(PRESETS))
        idle = {f"damage.{key}": cause for key, cause in self.ranges.unread().items()}
        if not self.is_random:
            idle["damage.clean_prob"] = "data.degradation=bicubic leaves every sample clean. Leave it out."
        return idle | {
            name: f"It is for data.degradation={' or '.join(kinds)}, not {self.kind}. Set that, or leave it out."
            for name, kinds in owners.items()
            if self.kind not in kinds
        }

    def context(self, side: int) -> int:
        """Return the side that is degraded to cut a training crop of `side` from. Both are low-resolution."""
        may_filter = self.kind in PRESETS or self.own is not None
        return math.ceil(side * REAL_CONTEXT) if may_filter else side + JPEG_BLOCK

    def draw(self, shape: tuple[int, ...], random: Generator) -> Damage:
        """Where `is_batched`: draw the damage of a training photo of H x W x C."""
        if happens(self.ranges.clean_prob, random):
            return no_damage((shape[0], shape[1]), self.scale)
        return draw_damage(self.ranges, shape, self.scale, random, keyed_noise=True)

    def apply(self, high: Pixels, random: Generator, train: bool = False) -> Pixels:
        """Return the input for a photo whose sides are multiples of the scale. Only training leaves some clean."""
        ranges = self.ranges
        if train and happens(ranges.clean_prob, random):
            return self._reduced(high)
        low = self._damaged(high, random)
        if not happens(ranges.video_prob, random):
            return low
        least, most = ranges.video_qp_range
        codec, qp = random.choice(ranges.video_codecs), random.integers(least, most, endpoint=True)
        return video_codecs.compressed(single.eight_bits(as_floats(low)), str(codec), int(qp))

    def _reduced(self, high: Pixels) -> Pixels:
        return high if self.scale == 1 else reduce_pixels(high, self.scale)

    def _damaged(self, high: Pixels, random: Generator) -> Pixels:
        if self.own is not None:
            return self._checked(self.own(as_floats(high), self.scale, random), high)
        if self.kind in PRESETS:
            damage = draw_damage(self.ranges, high.shape, self.scale, random, keyed_noise=False)
            return single.damaged(as_floats(high), damage)
        low = self._reduced(high)
        if self.kind == "jpeg":
            return single.compressed(as_floats(low), self.jpeg_quality)
        if self.kind == "noise":
            # Neither clipped nor rounded, as in the papers.
            noise: Pixels = random.standard_normal(low.shape, np.float32) * (self.noise_sigma / 255)
            return as_floats(low) + noise
        return low

    def _checked(self, low: object, high: Pixels) -> Pixels:
        """Return what the user's own code made of `high`, or say what is wrong with it."""
        height, width, channels = high.shape
        wanted = (height // self.scale, width // self.scale, channels)
        if not isinstance(low, np.ndarray):
            fault = f"must return a NumPy array, not a {type(low).__name__}"
        elif np.atleast_3d(low).shape != wanted:  # OpenCV drops the axis of a single channel
            fault = f"turned {high.shape} into {low.shape}, but a scale of {self.scale} needs {wanted}"
        elif low.dtype in (np.uint8, np.uint16):
            return np.atleast_3d(low)
        elif low.dtype.kind != "f" or not np.abs(low).max() <= FAR_BEYOND_WHITE * max(
            1, as_floats(high).max()
        ):
            fault = f"gave {low.dtype} up to {low.max():g}. Return floats in about 0..1, or uint8 or uint16"
        else:
            return np.atleast_3d(low).astype(np.float32)
        raise UserError(f"data.degradation: {self.kind} {fault}.")


def _name_of(own: Any) -> str:
    """Return a name with a dot, which is none of `KINDS`."""
    code = getattr(own, "func", own)  # that of a partial
    code = code if hasattr(code, "__qualname__") else type(code)
    return f"{code.__module__}.{code.__qualname__}"
