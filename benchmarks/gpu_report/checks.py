"""The core of the GPU tests, as real commands on the tiny presets. Each returns what it found, or raises."""

import contextlib
import csv
import json
import math
import signal
import subprocess
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

import numpy as np
import torch
from PIL import Image

from benchmarks import swin_kernels
from benchmarks.gpu_report import commands
from benchmarks.gpu_report.commands import STOPPED_AND_SAVED, weights_of
from benchmarks.gpu_report.machine import Machine
from benchmarks.gpu_report.ours import chosen_by
from benchmarks.gpu_report.recipes import write_photos
from benchmarks.worker import Failed
from taskzoo.core.kernels import set_tf32
from taskzoo.core.task import AnyTask, Task
from taskzoo.engine.config import tree
from taskzoo.errors import UserError
from taskzoo.models.swinir.attention import WindowAttention

STEPS = 4
UNLOGGED_STEPS = (2, 3)
LOSS_TOLERANCE = 0.05
WEIGHT_TOLERANCE = 1e-3  # TF32 at best
EXACT_TOLERANCE = 1e-4  # without TF32
GREY_LEVELS = 1.0  # the mean difference that half precision may make in a picture
#: One stage of light SwinIR, which has the fused kernels. A batch of 64 such crops needs several times `MEMORY_CAP`.
LIGHT_SWINIR = ("model.width=60", "model.heads=6", "model.window=8", "model.depths=[6]", "data.patch_size=64")
MEMORY_CAP = 2e9


class Check(NamedTuple):
    method: str  # of `Checks`
    title: str
    tasks: tuple[str, ...] = tuple(tree.options("task"))
    needs: tuple[str, ...] = ()  # keys of `Machine.lacks`


COMPILING_GPU = ("gpu", "compiler")
FAST_PATHS = (
    Check("graphs", "Trains alike with its step recorded", needs=COMPILING_GPU),
    Check("kernels", "Trains alike with fused kernels", ("sr",), COMPILING_GPU),
    Check("exact_kernels", "The fused kernels match the formulas", ("sr",), COMPILING_GPU),
    Check("fits_batch", "Fits its batch to the memory", ("sr",), ("gpu",)),
    Check("damage", "Damages photos on the device", ("sr",)),
    Check("predicts_fast", "Predicts alike in half precision, compiled", needs=("compiler",)),
)
OTHERS = (
    Check("trains", "Trains, evaluates and predicts"),
    Check("resumes", "Resumes exactly"),
    Check("never_waits", "Never waits for the GPU", needs=("gpu",)),
    Check("many_windows", "Attends over a large image", ("sr",)),
    Check("other_precisions", "Trains in other precisions"),
    Check("two_devices", "Two devices train as one", ("keypoints",), ("two devices",)),
)

#: Called with the step's number, from 1, as each step starts.
Hook = Callable[[int], None]


def _prepare(hook: Hook | None, is_capped: bool) -> None:
    torch.set_num_threads(1)  # several commands run at once
    if is_capped:
        torch.cuda.set_per_process_memory_fraction(
            MEMORY_CAP / torch.cuda.get_device_properties(0).total_memory
        )
    original = Task.on_train_batch_start

    def start_batch(task: AnyTask, batch: Any, index: int) -> None:
        if hook:
            hook(task.global_step + 1)
        original(task, batch, index)

    mock.patch.object(Task, "on_train_batch_start", start_batch).start()


def _stop_in_second_step(step: int) -> None:
    if step == 2:
        signal.raise_signal(signal.SIGTERM)


def _without_tf32(_step: int) -> None:
    set_tf32("ieee", "ieee")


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


def _distance(*runs: Path) -> float:
    """The largest difference between two runs' weights, EMA and BatchNorm statistics."""
    ours, theirs = (torch.load(weights_of(run), weights_only=True)["state_dict"] for run in runs)
    return float(torch.cat([(ours[key] - theirs[key]).flatten().double() for key in ours]).abs().max())


def _require_close(what: str, found: float, wanted: float) -> str:
    finding = f"{what} {found:.4g}, against {wanted:.4g} on the CPU in float32"
    if not math.isclose(found, wanted, rel_tol=LOSS_TOLERANCE):
        raise Failed(finding)
    return finding


def _require_same_weights(gaps: dict[str, float], tolerance: float = WEIGHT_TOLERANCE) -> str:
    finding = "the weights differ by " + ", ".join(f"{gap:.1e} under {name}" for name, gap in gaps.items())
    if not all(gap < tolerance for gap in gaps.values()):
        raise Failed(finding)
    return finding


class Checks:
    """The checks of one task, which work in `folder`.

    Each forks all its commands before it touches torch itself, whose thread pools do not survive a fork.
    """

    def __init__(self, task: str, machine: Machine, folder: Path) -> None:
        self.task = task
        self.machine = machine
        self.folder = folder
        self.on_device = f"trainer.accelerator={machine.accelerator}"
        model = tree.compose("train", {"task": task}).config["model"]
        #: Each device draws other random numbers, so runs that are compared across devices must draw none.
        self.no_dropout = [f"model.{key}=0" for key in ("dropout", "drop_path") if key in model]
        #: With Adam's usual eps, a wrongly scaled gradient would not show.
        self.revealing = [*self.no_dropout, "precision=32", "optimizer.eps=1e-2", "optimizer.lr=2e-3"]

    def _run(
        self,
        command: str,
        *arguments: str,
        hook: Hook | None = None,
        status: int = 0,
        is_capped: bool = False,
    ) -> str:
        words = [*arguments, "data.num_workers=1"]
        return commands.run(command, words, self.folder, status, partial(_prepare, hook, is_capped))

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

    def _compare_training(self, precision: str, *more: str, hook: Hook | None = None) -> str:
        reference = self.folder / "cpu"
        if not reference.exists():
            self._train("cpu", *self.no_dropout, *more, "trainer.accelerator=cpu", "precision=32")
        run = self._train(precision, *self.no_dropout, *more, f"precision={precision}", hook=hook)
        return _require_close(f"precision {precision}: first loss", _first_loss(run), _first_loss(reference))

    def _compare_with_plain(self, key: str, value: str, *more: str) -> str:
        # With two micro-batches, a replay could overwrite the gradients of the one before.
        revealing = [*self.revealing, "data.batch_size=2", *more]
        plain = self._train("plain", *revealing, f"{key}=false", hook=_without_tf32)
        fast = self._train("fast", *revealing, f"{key}={value}", hook=_without_tf32)
        if (recorded := str(chosen_by(fast)[0][key]).lower()) != value:
            raise Failed(f"{key}={value} was asked for, but the run records {recorded}")
        return _require_same_weights({f"{key}={value}": _distance(fast, plain)}, EXACT_TOLERANCE)

    def graphs(self) -> str:
        return self._compare_with_plain("compile", "graphs")

    def kernels(self) -> str:
        return self._compare_with_plain("kernels", "true", *LIGHT_SWINIR)

    def exact_kernels(self) -> str:
        dtypes = [torch.float32, torch.float16, *[torch.bfloat16] * (self.machine.precision == "bf16")]
        agree, findings = zip(*map(swin_kernels.check, dtypes), strict=True)
        if not all(agree):
            raise Failed("; ".join(findings))
        return "; ".join(findings)

    def fits_batch(self) -> str:
        large = [*LIGHT_SWINIR, "precision=32", "data.global_batch_size=64"]
        self._run("train", *self._settings("auto", *large, "data.batch_size=auto"), is_capped=True)
        batch = chosen_by(self.folder / "auto")[1]
        finding = (
            f"within {MEMORY_CAP / 1e9:g} GB, a batch of 64 is {batch['per_device']} x {batch['accumulate']}"
        )
        if batch["total"] != 64 or not 1 < batch["per_device"] < 64:
            raise Failed(finding)
        whole = self._settings("whole", *large, "data.batch_size=64")
        if "data.batch_size=32" not in (output := self._run("train", *whole, status=1, is_capped=True)):
            raise Failed(f"Running out of memory did not say what to type.\n{output}")
        return f"{finding}; asked for all at once, the run says what to type"

    def damage(self) -> str:
        real = ("data.degradation=real", "data.sharpen=true", "data.patch_size=32")
        return self._compare_training(
            "32", *real, hook=None if "gpu" in self.machine.lacks else _forbid_waits
        )

    def predicts_fast(self) -> str:
        has_kernels = self.task == "sr" and "gpu" not in self.machine.lacks
        run = self._train("run", *LIGHT_SWINIR * has_kernels)
        job = [f"weights={weights_of(run)}", self.on_device, self._inputs()]
        fast = ["precision=16", "compile=true", *["kernels=true"] * has_kernels]
        pictures = []
        for name, keys in {"plain": ["precision=32"], "fast": fast}.items():
            self._run("predict", *job, *keys, f"output={self.folder / name}")
            files = sorted((self.folder / name).rglob("*.png"))
            pictures.append(np.concatenate([np.asarray(Image.open(file), float).ravel() for file in files]))
        gap = np.abs(pictures[0] - pictures[1]).mean()
        finding = f"under {' '.join(fast)}, the pictures differ by {gap:.2g} grey levels on average"
        if not gap < GREY_LEVELS:
            raise Failed(finding)
        return finding

    def trains(self) -> str:
        finding = self._compare_training(self.machine.precision)
        run = self.folder / self.machine.precision
        weights = f"weights={weights_of(run)}"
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
        if self.task in ("diffusion", "gan"):
            return "count=2"
        (frames := self.folder / "frames").mkdir()
        write_photos([frames / f"frame_{index:04d}.png" for index in range(2)], (70, 90))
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
