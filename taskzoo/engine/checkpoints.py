"""Writes checkpoints so that a whole one always exists, and finds it again."""

import logging
import os
import shutil
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from pytorch_lightning.plugins.io import TorchCheckpointIO

from taskzoo.engine.weights import check_format
from taskzoo.errors import UserError
from taskzoo.io.files import atomic_write
from taskzoo.io.tensor_files import read_weights

log = logging.getLogger(__name__)

LAST, PREVIOUS, BEST = "last.ckpt", "previous.ckpt", "best.ckpt"


def numbered(step: int) -> str:
    return f"step_{step:08d}.ckpt"


class SafeCheckpointIO(TorchCheckpointIO):
    """Lightning's own writes in the system's temporary folder, and a move from there is not atomic."""

    def save_checkpoint(self, checkpoint: dict[str, Any], path: Any, storage_options: Any = None) -> None:
        """`storage_options` lists further names for the same file."""
        checkpoint.pop("loops", None)  # they count micro-batches, which change with the device count
        floats = (each for each in checkpoint["state_dict"].values() if each.is_floating_point())
        if not all(tensor.isfinite().all() for tensor in floats):
            raise UserError(
                non_finite_message(f"The weights are not finite at step {checkpoint['global_step']}")
            )
        try:
            _write(checkpoint, Path(path), storage_options or ())
        except (OSError, RuntimeError) as error:
            cause = error if isinstance(error, OSError) else error.__context__
            if not isinstance(cause, OSError):
                raise
            raise UserError(
                f"Cannot save {path}: {cause.strerror}. The earlier checkpoints are whole. "
                f"Free some disk space, then continue with resume={Path(path).parent.parent}."
            ) from None


def non_finite_message(what: str) -> str:
    return (
        f"{what}. The last good checkpoint, if there was one, is kept. Lower optimizer.lr, set "
        "trainer.gradient_clip_val or precision=32, or look for bad samples with the check command."
    )


def _write(checkpoint: dict[str, Any], last: Path, copies: Sequence[str]) -> None:
    last.parent.mkdir(exist_ok=True)
    with atomic_write(last) as temporary:
        with temporary.open("wb") as file:
            torch.save(checkpoint, file)
        # Copies come first: after a kill in between, the resumed run reaches this step and writes them again.
        for name in copies:
            with atomic_write(last.with_name(name)) as copy:
                shutil.copyfile(temporary, copy)
        if last.exists():
            previous = last.with_name(PREVIOUS)
            previous.unlink(missing_ok=True)
            try:
                os.link(last, previous)
            except OSError:  # a file system without hard links
                shutil.copyfile(last, previous)


def read_checkpoint(path: Path, verify: bool = False) -> dict[str, Any]:
    contents = read_weights(path, verify=verify).contents
    if not {"taskzoo", "state_dict", "optimizer_states", "progress"} <= contents.keys():
        raise UserError(f"{path} is not a taskzoo training checkpoint.")
    return contents


def newest_whole(folder: Path) -> tuple[Path, dict[str, Any]] | None:
    """Return the checkpoint to resume from, or None if the run has saved none."""
    numbered_files = sorted(folder.glob("step_*.ckpt"), reverse=True)
    present = [
        file for file in (folder / LAST, folder / PREVIOUS, *numbered_files, folder / BEST) if file.is_file()
    ]
    problems = []
    for file in present:
        try:
            checkpoint = read_checkpoint(file, verify=True)
        except UserError as problem:
            problems.append(str(problem))
            continue
        check_format(checkpoint["taskzoo"], file)
        if file.name != LAST:
            cause = " ".join(problems) or f"{folder / LAST} is missing."
            log.warning("%s Falling back to %s, at step %d.", cause, file.name, checkpoint["global_step"])
            _make_last(file)
        return folder / LAST, checkpoint
    if problems:
        raise UserError(f"Every checkpoint in {folder} is damaged. {problems[0]}")
    return None


def _make_last(file: Path) -> None:
    last = file.with_name(LAST)
    if last.exists():
        last.replace(last.with_suffix(".damaged"))
    with atomic_write(last) as temporary:
        shutil.copyfile(file, temporary)
