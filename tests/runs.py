"""Reads what runs leave behind, and injects faults into them."""

import csv
import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import torch
from PIL import Image

ROOT = Path(__file__).resolve().parents[1]
TINY = ("task=sr", "preset=tiny")


def checkpoint(run, name="last.ckpt"):
    return torch.load(Path(run) / "checkpoints" / name, weights_only=True)


def result(run):
    return json.loads((Path(run) / "result.json").read_text())


def distance(first, second):
    """The largest difference between two runs' weights, EMA and BatchNorm statistics."""
    ours, theirs = (checkpoint(run)["state_dict"] for run in (first, second))
    assert ours.keys() == theirs.keys()
    return max(
        float((ours[key].double() - theirs[key].double()).abs().max()) for key in ours if ours[key].numel()
    )


def contents(folder):
    """Every file at any depth, hidden ones too, by its path in the folder."""
    return {
        file.relative_to(folder).as_posix(): file.read_bytes() for file in folder.rglob("*") if file.is_file()
    }


def picture_distance(first, second):
    """Of two folders with the same names, the largest mean difference between two PNG files, in levels."""
    assert contents(first).keys() == contents(second).keys()
    names = [file.relative_to(first) for file in first.rglob("*.png")]
    pairs = ([np.asarray(Image.open(folder / name), int) for folder in (first, second)] for name in names)
    return max(np.abs(ours - theirs).mean() for ours, theirs in pairs)


def table(file):
    with open(file, newline="", encoding="utf-8-sig") as stream:
        return list(csv.DictReader(stream))


def column(run, key):
    return {int(row["step"]): float(row[key]) for row in table(Path(run) / "metrics.csv") if row.get(key)}


def on_each_batch(function):
    """Give every later fit in this process a last callback, which calls `function(task)` before each micro-batch."""
    from pytorch_lightning import Trainer
    from pytorch_lightning.callbacks import LambdaCallback

    fit = Trainer.fit

    def fit_with_callback(trainer, *arguments, **options):
        trainer.callbacks.append(LambdaCallback(on_train_batch_start=lambda _, task, *__: function(task)))
        return fit(trainer, *arguments, **options)

    Trainer.fit = fit_with_callback


def during_step(step, action, rank=None, onwards=False):
    """Return a `patch` that runs `action` at the start of that step (counted from 1), with `task` in scope."""
    return f"""
import os, signal, torch
from tests.runs import on_each_batch
def fault(task):
    if task.global_step + 1 {">=" if onwards else "=="} {step} and {rank} in (None, task.global_rank):
        {action}
on_each_batch(fault)
"""


def signal_in_step(step, name="SIGTERM", rank=None):
    return during_step(step, f"os.kill(os.getpid(), signal.{name})", rank)


def script(name, *arguments):
    """A real command line, with its own interpreter."""
    return [sys.executable, str(ROOT / "scripts" / f"{name}.py"), *map(str, arguments)]


def wandb_records(run):
    """Every record of each offline W&B folder in a run, as W&B's own reader gives them."""
    wandb = Path(sys.executable).with_name("wandb")
    folders = sorted((Path(run) / "wandb").glob("offline-run-*"))
    outputs = [
        subprocess.check_output([wandb, "leet", "inspect", "--json", each], text=True) for each in folders
    ]
    return [[json.loads(line) for line in output.splitlines()] for output in outputs]
