"""The keys of `data.damage`, under the names that Real-ESRGAN and traiNNer-redux give them."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, fields, replace
from typing import Annotated, Any, Literal, TypeVar

from pydantic import Field

from taskzoo.core.annotations import check_finite, check_kind
from taskzoo.core.bounds import BelowOne, Fraction
from taskzoo.errors import UserError, suggestion

T = TypeVar("T")

#: The least and the most. Both can be drawn.
Range = Annotated[Sequence[T], Field(min_length=2, max_length=2)]
#: One entry is drawn, so one that is repeated comes more often.
Choices = Annotated[Sequence[T], Field(min_length=1)]
KernelSide = Annotated[int, Field(ge=3, le=51)]
Exponent = Annotated[float, Field(ge=0.1, le=16)]
ResizeMode = Literal["area", "bilinear", "bicubic", "nearest-exact", "lanczos"]
Codec = Literal["h264", "hevc", "mpeg2", "mpeg4"]

#: The modes that `antialias` changes.
MAY_ANTIALIAS = ("bilinear", "bicubic")
#: Half of the draws from these ranges lie below 1, or as many as `resize_prob` says.
AROUND_ONE = ("resize_range", "betag_range", "betap_range")


@dataclass(frozen=True)
class PassRanges:
    """One round of blur, resizing, noise and JPEG. The defaults are those of Real-ESRGAN's first.

    Args:
        blur_prob: The chance of a blur in the first pass.
        kernel_range: The blur's side in pixels, as two odd numbers.
        sinc_prob: The share of blurs that are a sinc filter, which rings.
        kernel_prob: The weights of the other blurs: Gaussian, generalised Gaussian and plateau, each round and
            then oblong.
        blur_sigma: Their width in pixels.
        betag_range: The exponent of the generalised Gaussian. It must include 1.
        betap_range: The exponent of the plateau. It must include 1.
        resize_prob: The weights of resizing up, down and not at all.
        resize_range: The new size: a multiple of the photo's in the first pass, and of the input's final size in
            the second. It must include 1.
        resize_mode_list: The methods of resizing. One is drawn, so repeat a name to favour it.
        gaussian_noise_prob: The share of Gaussian noise. The rest is Poisson noise.
        noise_range: The deviation of Gaussian noise, in levels of 255.
        poisson_scale_range: The factor on Poisson noise, which has 256 photons for white.
        gray_noise_prob: The chance that all channels get the same noise.
        jpeg_prob: The chance of JPEG compression.
        jpeg_range: Its quality.
    """

    blur_prob: Fraction = 1.0
    kernel_range: Range[KernelSide] = (7, 21)
    sinc_prob: Fraction = 0.1
    kernel_prob: Annotated[Sequence[Fraction], Field(min_length=6, max_length=6)] = (
        *(0.45, 0.25),
        *(0.12, 0.03),
        *(0.12, 0.03),
    )
    blur_sigma: Range[Annotated[float, Field(ge=0.01, le=25)]] = (0.2, 3.0)
    betag_range: Range[Exponent] = (0.5, 4)
    betap_range: Range[Exponent] = (1, 2)
    resize_prob: Annotated[Sequence[Fraction], Field(min_length=3, max_length=3)] = (0.2, 0.7, 0.1)
    resize_range: Range[Annotated[float, Field(ge=0.05, le=4)]] = (0.15, 1.5)
    resize_mode_list: Choices[ResizeMode] = ("area", "bilinear", "bicubic")
    gaussian_noise_prob: Fraction = 0.5
    noise_range: Range[Annotated[float, Field(ge=0, le=255)]] = (1, 30)
    poisson_scale_range: Range[Annotated[float, Field(ge=0, le=100)]] = (0.05, 3.0)
    gray_noise_prob: Fraction = 0.4
    jpeg_prob: Fraction = 1.0
    jpeg_range: Range[Annotated[int, Field(ge=1, le=100)]] = (30, 95)

    def unread(self) -> Iterator[tuple[str, str]]:
        """Yield each field that is never drawn from, with the field that keeps it so."""
        shapes = ("kernel_prob", "blur_sigma", "betag_range", "betap_range")
        share = self.gaussian_noise_prob
        has_noise = (share > 0 and self.noise_range[1] > 0) or (share < 1 and self.poisson_scale_range[1] > 0)
        rules = [
            (self.blur_prob == 0, "blur_prob", ("kernel_range", "sinc_prob", *shapes)),
            (self.sinc_prob == 1, "sinc_prob", shapes),
            (not any(self.kernel_prob[2:4]), "kernel_prob", ("betag_range",)),
            (not any(self.kernel_prob[4:]), "kernel_prob", ("betap_range",)),
            (not any(self.resize_prob[:2]), "resize_prob", ("resize_range",)),
            (share == 0 and self.noise_range[1] > 0, "gaussian_noise_prob", ("noise_range",)),
            (share == 1 and self.poisson_scale_range[1] > 0, "gaussian_noise_prob", ("poisson_scale_range",)),
            (share > 0 and not has_noise, "noise_range", ("gaussian_noise_prob",)),
            (self.gray_noise_prob > 0 and not has_noise, "noise_range", ("gray_noise_prob",)),
            (self.jpeg_prob == 0, "jpeg_prob", ("jpeg_range",)),
        ]
        return ((name, cause) for holds, cause, names in rules if holds for name in names)


@dataclass(frozen=True)
class Ranges:
    """The defaults are Real-ESRGAN's. The keys of the second pass end in 2.

    Args:
        resize_mode_list3: The methods of the last resizing, to the input's final size.
        antialias: Whether `bilinear` and `bicubic` antialias in all three resizings. `lanczos` always does.
        final_sinc_prob: The chance of a sinc filter after the last resizing.
        final_kernel_range: That filter's side in pixels, as two odd numbers.
        clean_prob: With any degradation: the share of training samples that are only reduced by bicubic, so that
            the model still handles clean inputs. Validation is always damaged.
        video_prob: With any degradation: the chance that a video codec compresses the input last, as a key frame.
            It needs the `video` extra.
        video_codecs: The codecs, of which one is drawn.
        video_qp_range: Their quantiser on H.264's scale; higher is worse. The MPEG codecs stop at 40.
    """

    first: PassRanges = PassRanges()
    second: PassRanges = PassRanges(
        blur_prob=0.8,
        blur_sigma=(0.2, 1.5),
        resize_prob=(0.3, 0.4, 0.3),
        resize_range=(0.3, 1.2),
        noise_range=(1, 25),
        poisson_scale_range=(0.05, 2.5),
    )
    resize_mode_list3: Choices[ResizeMode] = ("area", "bilinear", "bicubic")
    antialias: bool = False
    final_sinc_prob: Fraction = 0.8
    final_kernel_range: Range[KernelSide] = (7, 21)
    clean_prob: BelowOne = 0.0
    video_prob: Fraction = 0.0
    video_codecs: Choices[Codec] = ("h264", "hevc", "mpeg2", "mpeg4")
    video_qp_range: Range[Annotated[int, Field(ge=10, le=51)]] = (20, 36)

    def with_keys(self, given: Mapping[str, Any]) -> "Ranges":
        """Return these ranges under `data.damage`, where null keeps a value."""
        changes: dict[str, dict[str, Any]] = {"": {}, "first": {}, "second": {}}
        for key, value in given.items():
            if key not in KEYS:
                advice = suggestion(f"data.damage.{key}", (f"data.damage.{each}" for each in KEYS))
                raise UserError(f"data.damage.{key} is not a key. {advice}")
            if value is not None:
                part, name, annotation = KEYS[key]
                changes[part][name] = _checked(f"data.damage.{key}", name, value, annotation)
        first, second = replace(self.first, **changes["first"]), replace(self.second, **changes["second"])
        return replace(self, first=first, second=second, **changes[""])

    def unread(self) -> dict[str, str]:
        """Return each key that is never drawn from, with the reason."""
        causes: dict[str, tuple[str, object]] = {}
        for ending, ranges in (("", self.first), ("2", self.second)):
            for name, cause in ranges.unread():
                causes.setdefault(name + ending, (cause + ending, getattr(ranges, cause)))
        if self.final_sinc_prob == 0:
            causes["final_kernel_range"] = ("final_sinc_prob", 0)
        if self.video_prob == 0:
            causes |= dict.fromkeys(("video_codecs", "video_qp_range"), ("video_prob", 0))
        modes = {*self.first.resize_mode_list, *self.second.resize_mode_list, *self.resize_mode_list3}
        if modes.isdisjoint(MAY_ANTIALIAS):
            causes["antialias"] = ("resize_mode_list", self.first.resize_mode_list)
        return {
            key: f"data.damage.{cause} is {list(value) if isinstance(value, tuple) else value}. "
            "Change that, or leave this out."
            for key, (cause, value) in causes.items()
        }


#: Each key of `data.damage`: the pass that it belongs to, if any, its field there and that field's annotation.
KEYS: dict[str, tuple[str, str, Any]] = {
    **{each.name: ("first", each.name, each.type) for each in fields(PassRanges)},
    **{f"{each.name}2": ("second", each.name, each.type) for each in fields(PassRanges)},
    **{each.name: ("", each.name, each.type) for each in fields(Ranges) if each.type is not PassRanges},
}
#: The other keys are those of the two passes and their finish.
FOR_ANY_DEGRADATION = ("clean_prob", "video_prob", "video_codecs", "video_qp_range")

_MILD_MODES: Sequence[ResizeMode] = ("bilinear", "bicubic", "nearest-exact", "lanczos")
_MILD_PASS = PassRanges(
    blur_prob=0,
    sinc_prob=0,
    blur_sigma=(0.2, 2),
    resize_range=(0.4, 1.5),
    resize_mode_list=_MILD_MODES,
    gaussian_noise_prob=0,
    noise_range=(0, 0),
    poisson_scale_range=(0, 0),
    gray_noise_prob=0,
    jpeg_range=(75, 95),
)
#: The options of `data.degradation` that damage in two passes. `mild` has traiNNer-redux's default ranges.
PRESETS = {
    "real": Ranges(),
    "mild": Ranges(
        first=_MILD_PASS,
        second=replace(_MILD_PASS, blur_sigma=(0.2, 1), resize_prob=(0.3, 0.4, 0.3), resize_range=(0.6, 1.2)),
        resize_mode_list3=_MILD_MODES,
        antialias=True,
        final_sinc_prob=0,
    ),
}


def _checked(key: str, name: str, value: Any, annotation: Any) -> Any:
    check_finite(key, value)
    check_kind(key, value, annotation)
    if not isinstance(value, Sequence):
        return value
    shown = f"{key}={list(value)}"
    if name.endswith("_prob") and not any(value):
        raise UserError(f"{shown} leaves nothing to draw. Give one entry a chance above 0.")
    if name.endswith(("_range", "_sigma")) and value[0] > value[1]:
        raise UserError(f"{shown} must give the smaller value first.")
    if name in AROUND_ONE and not value[0] <= 1 <= value[1]:
        raise UserError(f"{shown} must include 1, as a draw lies between 1 and one of its ends.")
    if name.endswith("kernel_range") and not all(side % 2 for side in value):
        raise UserError(f"{shown} must be two odd numbers, so that a kernel has a centre.")
    return tuple(value)
