"""Writes checkpoints so that a whole one always exists, and finds it again."""

import io
import logging
import os
import pickle
import shlex
import shutil
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from pytorch_lightning.plugins.io import TorchCheckpointIO
from torch import Tensor
from torch.utils._pytree import tree_any_only, tree_map_only

from taskzoo.core.checkpoint import Checkpoint
from taskzoo.errors import UserError
from taskzoo.io.files import atomic_write
from taskzoo.io.pickles import safe_globals
from taskzoo.io.tensor_files import read_weights

log = logging.getLogger(__name__)

LAST = "last.ckpt"
PREVIOUS = "previous.ckpt"
BEST = "best.ckpt"


def numbered(step: int) -> str:
    return f"step_{step:08d}.ckpt"


class SafeCheckpointIO(TorchCheckpointIO):
    """Saves atomically. Lightning writes to the system's temporary folder, and a move from there may tear.

    Args:
        run_facts: the fields of each checkpoint's `Description` that the run knows and its task does not.
    """

    def __init__(self, run_facts: Mapping[str, Any]) -> None:
        super().__init__()
        self.run_facts = run_facts

    def save_checkpoint(self, checkpoint: dict[str, Any], path: Any, storage_options: Any = None) -> None:
        """The run's own saves give `storage_options`: further names for the file. A user's callback gives none."""
        if tree_any_only(Tensor, lambda tensor: tensor.is_cuda, checkpoint):  # it must open without a GPU too
            checkpoint = tree_map_only(Tensor, Tensor.cpu, checkpoint)
        saved = Checkpoint(checkpoint)
        saved.describe(replace(saved.description, **self.run_facts))
        floats = (each for each in saved.state.values() if each.is_floating_point())
        if not all(tensor.isfinite().all() for tensor in floats):
            raise UserError(non_finite_message(f"The weights are not finite at step {saved.step}"))
        try:
            _write(checkpoint, Path(path), storage_options or (), keep_previous=storage_options is not None)
        except (OSError, RuntimeError) as error:
            cause = error if isinstance(error, OSError) else error.__context__
            if not isinstance(cause, OSError):
                raise
            resume = shlex.quote(f"resume={saved.description.run_dir}")
            raise UserError(
                f"Cannot save {path}: {cause.strerror}. The earlier checkpoints are whole. "
                f"Free some disk space, then continue with {resume}"
            ) from None


def non_finite_message(what: str) -> str:
    return (
        f"{what}. The last good checkpoint, if there was one, is kept. Lower optimizer.lr, set "
        "trainer.gradient_clip_val or precision=32, or look for bad samples with the check command."
    )


def _write(checkpoint: dict[str, Any], last: Path, copies: Sequence[str], keep_previous: bool) -> None:
    last.parent.mkdir(parents=True, exist_ok=True)
    with atomic_write(last) as temporary:
        with temporary.open("wb") as file:
            torch.save(checkpoint, file)
        # Copies come first: after a kill in between, the resumed run reaches this step and writes them again.
        for name in copies:
            with atomic_write(last.with_name(name)) as copy:
                shutil.copyfile(temporary, copy)
        if keep_previous and last.exists():
            previous = last.with_name(PREVIOUS)
            previous.unlink(missing_ok=True)
            try:
                os.link(last, previous)
            except OSError:  # a file system without hard links
                shutil.copyfile(last, previous)


def read_checkpoint(path: Path, verify: bool = False) -> Checkpoint:
    checkpoint = Checkpoint(read_weights(path, verify=verify).contents, path)
    if not checkpoint.is_resumable:
        raise UserError(f"{path} is not a taskzoo training checkpoint.")
    return checkpoint


def check_readable(state: Any, owner: str) -> None:
    """Refuse a state that would leave the checkpoint unreadable, since reading one never runs code."""
    try:
        torch.save(state, buffer := io.BytesIO())
        buffer.seek(0)
        with torch.serialization.safe_globals(safe_globals()):
            torch.load(buffer, weights_only=True)
    except (pickle.PickleError, AttributeError, TypeError):
        raise UserError(
            f"The state of {owner} holds objects that only running code could restore, so the run could not "
            "resume. Have its state_dict return tensors, numbers, text, lists and dicts."
        ) from None


def newest_whole(folder: Path) -> Checkpoint | None:
    """Return the checkpoint to resume from, which is then `last.ckpt`; or None if the run has saved none."""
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
        step = checkpoint.description.step  # this refuses a newer format, which no fallback may hide
        if file.name != LAST:
            cause = " ".join(problems) or f"{folder / LAST} is missing."
            log.warning("%s Falling back to %s, at step %d.", cause, file.name, step)
            _make_last(file)
        return Checkpoint(checkpoint.contents, folder / LAST)
    if problems:
        raise UserError(f"Every checkpoint in {folder} is damaged. {problems[0]}")
    return None


def _make_last(file: Path) -> None:
    last = file.with_name(LAST)
    if last.exists():
        last.replace(last.with_suffix(".damaged"))
    with atomic_write(last) as temporary:
        shutil.copyfile(file, temporary)
