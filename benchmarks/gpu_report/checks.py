"""The core of the GPU tests, as real commands on the tiny presets. Each returns what it found, or raises."""

import contextlib
import csv
import importlib
import json
import math
import multiprocessing
import os
import signal
import subprocess
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
import torch
from PIL import Image

from benchmarks import window_kernel
from benchmarks.gpu_report.machine import START_METHOD, Machine
from benchmarks.worker import Failed
from taskzoo.core.task import AnyTask, Task
from taskzoo.engine.config import tree
from taskzoo.engine.hardware import DTYPES
from taskzoo.errors import UserError
from taskzoo.models.swinir.attention import WindowAttention

STEPS = 4
UNLOGGED_STEPS = (2, 3)
STOPPED_AND_SAVED = 143
LOSS_TOLERANCE = 0.05
WEIGHT_TOLERANCE = 1e-3  # TF32 at best

#: The methods of `Checks`.
TITLES = {
    "trains": "Trains, evaluates and predicts",
    "resumes": "Resumes exactly",
    "never_waits": "Never waits for the GPU",
    "other_precisions": "Trains in other precisions",
    "two_devices": "Two devices train as one",
    "graphs": "Trains alike compiled, and with CUDA graphs",
    "many_windows": "Attends over a large image",
    "window_kernel": "Attends by our Triton kernel",
}

#: Called with the step's number, from 1, as each step starts.
Hook = Callable[[int], None]


def _command(name: str, arguments: Sequence[str], log: Path, hook: Hook | None) -> None:
    descriptor = os.open(log, os.O_WRONLY | os.O_CREAT | os.O_TRUNC)
    os.dup2(descriptor, 1)
    os.dup2(descriptor, 2)
    torch.set_num_threads(1)  # several commands run at once
    sys.argv = [f"{name}.py", *arguments]
    original = Task.on_train_batch_start

    def start_batch(task: AnyTask, batch: Any, index: int) -> None:
        if hook:
            hook(task.global_step + 1)
        original(task, batch, index)

    with mock.patch.object(Task, "on_train_batch_start", start_batch):
        importlib.import_module(f"taskzoo.cli.{name}").main()


def _stop_in_second_step(step: int) -> None:
    if step == 2:
        signal.raise_signal(signal.SIGTERM)


def _forbid_waits(step: int) -> None:
    torch.cuda.set_sync_debug_mode("error" if step in UNLOGGED_STEPS else "default")
    if step == UNLOGGED_STEPS[0]:
        with contextlib.suppress(RuntimeError):
            torch.zeros((), device="cuda").item()
            raise UserError(
                "torch's sync debug mode did not notice a deliberate wait, so it shows nothing here."
            )


def _first_loss(run: Path) -> float:
    with (run / "metrics.csv").open(newline="", encoding="utf-8-sig") as stream:
        return next(float(row["train/loss"]) for row in csv.DictReader(stream) if row.get("train/loss"))


def _weights(run: Path) -> Path:
    return run / "checkpoints" / "last.ckpt"


def _distance(*runs: Path) -> float:
    """The largest difference between two runs' weights, EMA and BatchNorm statistics."""
    ours, theirs = (torch.load(_weights(run), weights_only=True)["state_dict"] for run in runs)
    return float(torch.cat([(ours[key] - theirs[key]).flatten().double() for key in ours]).abs().max())


def _require_close(what: str, found: float, wanted: float) -> str:
    finding = f"{what} {found:.4g}, against {wanted:.4g} on the CPU in float32"
    if not math.isclose(found, wanted, rel_tol=LOSS_TOLERANCE):
        raise Failed(finding)
    return finding


def _require_same_weights(gaps: dict[str, float]) -> str:
    finding = "the weights differ by " + ", ".join(f"{gap:.1e} under {name}" for name, gap in gaps.items())
    if not all(gap < WEIGHT_TOLERANCE for gap in gaps.values()):
        raise Failed(finding)
    return finding


class Checks:
    """The checks of one task, which work in `folder`.

    Each forks all its commands before it touches torch itself, whose thread pools do not survive a fork.
    """

    def __init__(self, task: str, machine: Machine, folder: Path) -> None:
        folder.mkdir()
        self.task = task
        self.machine = machine
        self.folder = folder
        self.on_device = f"trainer.accelerator={machine.accelerator}"
        model = tree.compose("train", {"task": task}).config["model"]
        #: Each device draws other random numbers, so runs that are compared across devices must draw none.
        self.no_dropout = [f"model.{key}=0" for key in ("dropout", "drop_path") if key in model]
        #: With Adam's usual eps, a wrongly scaled gradient would not show.
        self.revealing = [*self.no_dropout, "precision=32", "optimizer.eps=1e-2", "optimizer.lr=2e-3"]

    def _run(self, command: str, *arguments: str, hook: Hook | None = None, status: int = 0) -> None:
        log = self.folder / "output.txt"
        words = [*arguments, "data.num_workers=1"]
        context: Any = multiprocessing.get_context(START_METHOD)
        process = context.Process(target=_command, args=(command, words, log, hook))
        process.start()
        process.join()
        if process.exitcode != status:
            heading = f"{command} {' '.join(words)} ended with status {process.exitcode}."
            raise Failed(f"{heading}\n{log.read_text(errors='replace')}")

    def _settings(self, name: str, *more: str) -> list[str]:
        length = [f"trainer.max_steps={STEPS}", f"trainer.val_check_interval={STEPS}"]
        small = [
            "preset=tiny",
            "trainer.limit_val_batches=1",
            "data.global_batch_size=4",
            "data.batch_size=4",
        ]
        place = ["logger=none", f"run_dir={self.folder / name}"]
        return [f"task={self.task}", *length, *small, *place, self.on_device, *more]

    def _train(self, name: str, *more: str, hook: Hook | None = None, status: int = 0) -> Path:
        self._run("train", *self._settings(name, *more), hook=hook, status=status)
        return self.folder / name

    def _compare_training(self, precision: str) -> str:
        reference = self.folder / "cpu"
        if not reference.exists():
            self._train("cpu", *self.no_dropout, "trainer.accelerator=cpu", "precision=32")
        run = self._train(precision, *self.no_dropout, f"precision={precision}")
        return _require_close(f"precision {precision}: first loss", _first_loss(run), _first_loss(reference))

    def trains(self) -> str:
        finding = self._compare_training(self.machine.precision)
        run = self.folder / self.machine.precision
        weights = f"weights={_weights(run)}"
        losses = []
        for index, accelerator in enumerate((self.machine.accelerator, "cpu")):
            scores = self.folder / f"scores{index}"
            limit = "trainer.limit_val_batches=1"
            self._run("eval", weights, limit, f"trainer.accelerator={accelerator}", f"run_dir={scores}")
            losses.append(json.loads((scores / "result.json").read_text())["metrics"]["loss"])
        scored = _require_close("validation loss", *losses)
        self._run("predict", weights, self.on_device, self._inputs(), f"output={self.folder / 'output'}")
        if not any((self.folder / "output").rglob("*.png")):
            raise Failed("predict wrote no picture")
        self._run("train", f"resume={run}", "trainer.accelerator=cpu", f"trainer.max_steps={STEPS + 1}")
        return f"{finding}; {scored}; the run continues on the CPU"

    def _inputs(self) -> str:
        if self.task == "diffusion":
            return "count=2"
        (frames := self.folder / "frames").mkdir()
        for index, pixels in enumerate(np.random.default_rng(0).integers(0, 256, (2, 70, 90, 3), np.uint8)):
            Image.fromarray(pixels).save(frames / f"frame_{index:04d}.png")
        return f"input={frames}"

    def resumes(self) -> str:
        exact = ("trainer.deterministic=true", "task.ema_decay=0.9", f"precision={self.machine.precision}")
        whole = self._train("whole", *exact)
        parts = self._train("parts", *exact, hook=_stop_in_second_step, status=STOPPED_AND_SAVED)
        self._run("train", f"resume={parts}")
        if (gap := _distance(parts, whole)) != 0:
            raise Failed(f"the weights differ from an unbroken run's by up to {gap:.3g}")
        return (
            f"stopped after step 2 of {STEPS} with trainer.deterministic=true: the same weights, bit for bit"
        )

    def never_waits(self) -> str:
        self._train("run", "trainer.gradient_clip_val=1", hook=_forbid_waits)
        return f"torch's sync debug mode raised nothing in {len(UNLOGGED_STEPS)} unlogged steps"

    def other_precisions(self) -> str:
        others = [each for each in ("32", "16") if each != self.machine.precision]
        return "; ".join(self._compare_training(each) for each in others)

    def two_devices(self) -> str:
        alone = self._train("alone", *self.revealing)
        gaps = {}
        for strategy in ("ddp", "ddp_sharded"):
            settings = self._settings(strategy, *self.revealing, f"strategy={strategy}", "trainer.devices=2")
            command = [sys.executable, "-m", "taskzoo.cli.train", *settings]
            done = subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
            if done.returncode:
                raise Failed(f"strategy={strategy} ended with status {done.returncode}.\n{done.stdout}")
            gaps[strategy] = _distance(self.folder / strategy, alone)
        return _require_same_weights(gaps)

    def graphs(self) -> str:
        # With two micro-batches, a replay could overwrite the gradients of the one before.
        revealing = [*self.revealing, "data.batch_size=2"]
        eager = self._train("eager", *revealing, "compile=false")
        gaps = {
            mode: _distance(self._train(mode, *revealing, f"compile={mode}"), eager)
            for mode in ("true", "graphs")
        }
        return _require_same_weights({f"compile={mode}": gap for mode, gap in gaps.items()})

    def many_windows(self) -> str:
        torch.manual_seed(0)
        layer = WindowAttention(width=12, heads=6, window=4)
        windows = torch.randn(11_025, 16, 12)  # as many as SwinIR has at 840 x 840
        mask = torch.randn(len(windows), 1, 16, 16)
        device = self.machine.accelerator
        with torch.no_grad():
            wanted = layer(windows, mask)
            found = layer.to(device).fused(windows.to(device), mask.to(device)).cpu()
        gap = float((found - wanted).abs().max())
        finding = f"{len(windows) * layer.heads:,} heads in one call differ from the CPU's by {gap:.1e}"
        if not gap < WEIGHT_TOLERANCE:
            raise Failed(finding)
        return finding

    def window_kernel(self) -> str:
        findings = []
        for dtype, tolerance in window_kernel.TOLERANCES.items():
            if dtype == torch.bfloat16 and self.machine.precision != "bf16":
                continue
            error = max(
                window_kernel.largest_error(8, 6, 10, shifted, dtype, "cuda") for shifted in (False, True)
            )
            findings.append(f"error {error:.1e} in {str(dtype).removeprefix('torch.')}")
            if not error < tolerance:
                raise Failed(findings[-1])
        ours, fused = window_kernel.milliseconds(DTYPES[self.machine.precision])
        return f"{', '.join(findings)}; a layer's forward and backward take {ours:.2f} ms, and {fused:.2f} with torch's"
