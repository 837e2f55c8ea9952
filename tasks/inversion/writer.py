"""The files that `predict` makes of inversion's answers."""

import io
from pathlib import Path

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
from taskzoo.tasks.inversion.results import Reconstruction, Result, extended

__all__ = ["InversionWriter", "Reconstruction", "side_by_side"]  # the second is released under this name

Inputs = InversionInput | InversionBatch | SavedCodes


def side_by_side(result: Result, index: int) -> Tensor:
    drafts = {f"pass {number}": draft for number, draft in enumerate(extended(result).drafts, 1)}
    images = {"input": result.target, **drafts, "reconstruction": result.image}
    return panels({caption: (each[index] + 1) / 2 for caption, each in images.items()})


class InversionWriter(Writer):
    def add(self, batch: Inputs, prediction: Result) -> None:
        result = extended(prediction)
        for index, name in enumerate(batch.name):
            alpha, appearance = _kept_from_input(batch, index, result.image[index])
            on_sheets = appearance._replace(dpi=None)
            image_output, codes_output, preview_output = OUTPUTS
            write_image(
                self._path(image_output, name),
                _shown(result.image[index]),
                alpha=alpha,
                appearance=appearance,
            )
            _write_codes(self._path(codes_output, name), result.codes[index])
            if not isinstance(batch, SavedCodes):
                write_image(
                    self._path(preview_output, name), side_by_side(result, index), appearance=on_sheets
                )
            if result.tuned and (generator := result.tuned[index]) is not None:
                torch.save(published_layout(generator), contents := io.BytesIO())
                _write(self.folder.path(name + TUNED_SUFFIX), contents)
            for edit, steps in (result.edits or {}).items():
                strip = [_panel(result.image[index], "reconstruction")]
                for step in steps:
                    image_path, codes_path = (
                        self._path(each, name) for each in edited_outputs(edit, step.amount)
                    )
                    write_image(image_path, _shown(step.image[index]), alpha=alpha, appearance=appearance)
                    _write_codes(codes_path, step.codes[index])
                    strip.append(_panel(step.image[index], f"{step.amount:+g} {edit}"))
                write_image(self._path(strip_output(edit), name), beside(strip), appearance=on_sheets)

    def _path(self, pattern: str, name: str) -> Path:
        return self.folder.path(pattern.format(name))


def _shown(image: Tensor) -> Tensor:
    return (image.clamp(-1, 1) + 1) / 2


def _panel(image: Tensor, caption: str) -> Tensor:
    return captioned(fit(_shown(image)), caption)


def _write_codes(path: Path, codes: Tensor) -> None:
    np.save(contents := io.BytesIO(), codes.float().cpu().numpy())
    _write(path, contents)


def _write(path: Path, contents: io.BytesIO) -> None:
    """Python writes the bytes, since NumPy and torch overlook or disguise a full disk."""
    with atomic_write(path, durable=False) as partial:
        partial.write_bytes(contents.getbuffer())


def _kept_from_input(batch: Inputs, index: int, image: Tensor) -> tuple[Tensor | None, Appearance]:
    """Return an input's transparency and appearance at the size of `image`, which may be the generator's."""
    if not isinstance(batch, InversionInput):
        return None, Appearance()
    alpha = batch.alpha[index]
    if alpha is not None:
        alpha = functional.interpolate(alpha[None], image.shape[1:], mode="bilinear", antialias=True)[0]
    zoom = image.shape[2] / batch.image.shape[3]
    return alpha, batch.appearance[index].scaled(zoom, zoom)
