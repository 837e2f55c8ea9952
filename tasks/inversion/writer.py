"""Writes reconstructions, codes, tuned generators and edits."""

import io
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from taskzoo.core.outputs import Writer
from taskzoo.core.pictures import beside, captioned, fit, panels
from taskzoo.datamodules.inversion import InversionBatch, InversionInput
from taskzoo.datamodules.inversion_codes import (
    OUTPUTS,
    TUNED_SUFFIX,
    SavedCodes,
    edited_outputs,
    strip_output,
)
from taskzoo.io.files import atomic_write
from taskzoo.io.images import Appearance, write_image
from taskzoo.models.stylegan2.pretrained import published_layout
from taskzoo.tasks.inversion.results import Result, extended

Inputs = InversionInput | InversionBatch | SavedCodes
Size = tuple[int, int]


def side_by_side(result: Result, index: int, photo: Size | None = None) -> Tensor:
    drafts = {f"pass {number}": draft for number, draft in enumerate(extended(result).drafts, 1)}
    images = {"input": result.target, **drafts, "reconstruction": result.image}
    return panels({caption: _shown(each[index], photo) for caption, each in images.items()})


class InversionWriter(Writer):
    is_thread_safe = True

    def options_in_use(self, has_stills: bool, has_videos: bool) -> set[str]:
        return {"output_format"}

    def needed(self, batch: Any, prediction: Result) -> tuple[Any, Result]:
        is_photo = isinstance(batch, InversionInput)
        return batch._replace(image=None, original=None) if is_photo else batch, prediction

    def add(self, batch: Inputs, prediction: Result) -> None:
        result = extended(prediction)
        for index, name in enumerate(batch.name):
            photo = None if isinstance(batch, InversionBatch) or batch.size is None else batch.size[index]
            image = _shown(result.image[index], photo)
            alpha, appearance = _kept_from_input(batch, index, image)
            on_sheets = appearance._replace(dpi=None, calibration=None, levels=None)
            suffix = appearance.usual_suffix
            image_output, codes_output, preview_output = OUTPUTS
            write_image(self._path(image_output, name, suffix), image, alpha=alpha, appearance=appearance)
            _write_codes(self._path(codes_output, name), result.codes[index])
            if not isinstance(batch, SavedCodes):
                preview = side_by_side(result, index, photo)
                write_image(self._path(preview_output, name), preview, appearance=on_sheets)
            if result.tuned and (generator := result.tuned[index]) is not None:
                torch.save(published_layout(generator), contents := io.BytesIO())
                _write(self.folder.path(name + TUNED_SUFFIX), contents)
            for edit, steps in (result.edits or {}).items():
                strip = [captioned(fit(image), "reconstruction")]
                for step in steps:
                    image_path, codes_path = (
                        self._path(each, name, suffix) for each in edited_outputs(edit, step.amount)
                    )
                    edited = _shown(step.image[index], photo)
                    write_image(image_path, edited, alpha=alpha, appearance=appearance)
                    _write_codes(codes_path, step.codes[index])
                    strip.append(captioned(fit(edited), f"{step.amount:+g} {edit}"))
                write_image(self._path(strip_output(edit), name), beside(strip), appearance=on_sheets)

    def _path(self, pattern: str, name: str, suffix: str = ".png") -> Path:
        file = pattern.format(name)
        if file.endswith(".png"):
            file = self.folder.options.image_name(file.removesuffix(".png") + suffix)
        return self.folder.path(file)


def _shown(image: Tensor, photo: Size | None) -> Tensor:
    """Return a drawn image in 0..1, with the aspect that `photo` had before it was stretched for the encoder."""
    image = (image.clamp(-1, 1) + 1) / 2
    if photo is None:
        return image
    fitting, covering = sorted(drawn / own for drawn, own in zip(image.shape[1:], photo, strict=True))
    # Lengthening a side keeps all that was drawn, but beyond the photo's own size it gains nothing.
    zoom = min(covering, max(fitting, 1))
    return _resized(image, [max(1, round(side * zoom)) for side in photo])


def _resized(image: Tensor, size: Sequence[int]) -> Tensor:
    if tuple(size) == image.shape[1:]:
        return image
    resized: Tensor = functional.interpolate(image[None].float(), size, mode="bilinear", antialias=True)[0]
    return resized


def _write_codes(path: Path, codes: Tensor) -> None:
    np.save(contents := io.BytesIO(), codes.float().cpu().numpy())
    _write(path, contents)


def _write(path: Path, contents: io.BytesIO) -> None:
    """Write from a buffer, because NumPy and torch miss a full disk or report it as another error."""
    with atomic_write(path, durable=False) as partial:
        partial.write_bytes(contents.getbuffer())


def _kept_from_input(batch: Inputs, index: int, image: Tensor) -> tuple[Tensor | None, Appearance]:
    """Return an input's transparency and appearance at the size of `image`, which may be the generator's."""
    if not isinstance(batch, InversionInput):
        return None, Appearance()
    height, width = batch.size[index]
    appearance = batch.appearance[index].scaled(image.shape[2] / width, image.shape[1] / height)
    return None if batch.alpha is None else _resized(batch.alpha[index], image.shape[1:]), appearance
