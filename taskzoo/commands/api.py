"""The Python interface: `taskzoo.load_task`, `load_model` and `predict`."""

import tempfile
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, Protocol, runtime_checkable

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn

from taskzoo.commands.predict import input_paths
from taskzoo.core.task import AnyTask
from taskzoo.engine import build, idle
from taskzoo.engine.checkpoint.weights import Weights
from taskzoo.engine.config.request import Request, quote
from taskzoo.engine.config.settings import Settings
from taskzoo.engine.configure import configure
from taskzoo.errors import UserError
from taskzoo.io.images import Pixels, write_pixels

PathLike = str | Path


@runtime_checkable
class ChecksArrays(Protocol):
    """A DataModule that reads some of its files otherwise than as pictures, which arrays cannot stand in for."""

    def check_arrays(self, arrays: Sequence[Pixels]) -> None:
        """Raise UserError if these would not give the result of the files that they come from."""


def _configure(
    path: PathLike, overrides: Sequence[str], config_dir: PathLike | None
) -> tuple[Settings, Weights]:
    if isinstance(overrides, str):
        raise UserError(f"overrides must be a list, as in overrides=[{overrides!r}].")
    arguments = [*overrides, f"weights={quote(str(path))}"]
    invocation = configure(Request.of("predict", arguments, [] if config_dir is None else [config_dir]))
    assert invocation.weights is not None
    return invocation.settings, invocation.weights


def load_model(
    path: PathLike, *, overrides: Sequence[str] = (), config_dir: PathLike | None = None
) -> nn.Module:
    """Return the bare network of whatever `weights=` takes: its EMA if it has one, on the CPU, in eval mode."""
    return build.load_network(*_configure(path, overrides, config_dir))


def load_task(
    path: PathLike, *, overrides: Sequence[str] = (), config_dir: PathLike | None = None
) -> AnyTask:
    """Return the LightningModule of whatever `weights=` takes, on the CPU, in eval mode."""
    settings, weights = _configure(path, overrides, config_dir)
    task = build.load_for_inference(settings, weights)
    task.load_for("predict")
    idle.check_task(settings, task)
    task.data_for_inputs = build.build_data(settings)
    task.data_for_inputs.trained_on = weights.description.split
    task.description = replace(task.description, split=weights.description.split)  # for further training
    return task


def predict(task: AnyTask | PathLike, *inputs: Any, count: int | None = None) -> list[Any]:
    """Return what the `predict` command computes, without writing it: one entry per output, as a batch of one.

    `task` comes from `load_task`, or is a path for it. Each input is a file, a folder, a PIL image,
    an H x W (x C) array, or a C x H x W tensor in 0..1.
    """
    task = load_task(task) if isinstance(task, str | Path) else task
    if (data := task.data_for_inputs) is None:
        raise UserError("predict needs a task from taskzoo.load_task, which knows how its inputs are read.")
    sources = [each if isinstance(each, str | Path | Image.Image) else _as_pixels(each) for each in inputs]
    if isinstance(data, ChecksArrays):
        data.check_arrays([each for each in sources if isinstance(each, np.ndarray)])
    with tempfile.TemporaryDirectory() as folder, torch.no_grad():
        # Through files, so that an image in memory is treated exactly as the command would treat it.
        paths = [_as_file(each, Path(folder), f"{index:05d}") for index, each in enumerate(sources)]
        data.problems = []
        data.prepare_predicting(input_paths(paths), count)
        data.val_batch_size = 1
        batches = (batch for step in data.predict_dataloader() for batch in step)
        return [
            task.run_inference(task.infer, task.transfer_batch_to_device(each, task.device, 0))
            for each in batches
        ]


def _as_pixels(image: Any) -> Pixels:
    if isinstance(image, Tensor):
        image = image.detach().cpu()
        image = image.float() if image.is_floating_point() else image
        image = image.movedim(0, -1) if image.ndim == 3 else image
    pixels = np.atleast_3d(np.asarray(image))
    if (
        pixels.ndim != 3
        or pixels.shape[2] not in (1, 3)
        or pixels.dtype.name not in ("uint8", "uint16", "float32", "float64")
        or not pixels.size
    ):
        raise UserError(
            f"Cannot read an input of shape {pixels.shape} and type {pixels.dtype}. Give a path, a PIL image, "
            "an H x W x (1 or 3) array of uint8, uint16 or floats in 0..1, or a C x H x W tensor."
        )
    if np.ma.is_masked(image):
        raise UserError(
            "An input array has masked values, which a picture cannot. Fill them, or give its file."
        )
    return pixels.astype(np.float32) if pixels.dtype.kind == "f" else pixels


def _as_file(image: PathLike | Image.Image | Pixels, folder: Path, stem: str) -> Path:
    if isinstance(image, str | Path):
        return Path(image)
    if isinstance(image, Image.Image):
        image.save(file := folder / f"{stem}.tif", exif=image.getexif())
        return file
    write_pixels(file := folder / (stem + (".tif" if image.dtype.kind == "f" else ".png")), image)
    return file
