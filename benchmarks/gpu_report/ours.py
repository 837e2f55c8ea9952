"""Times a recipe's real `train` and `predict`, with the defaults that a long job gets."""

import json
import time
from pathlib import Path

import yaml

from benchmarks.gpu_report import commands
from benchmarks.gpu_report.machine import Machine
from benchmarks.gpu_report.meter import Metering
from benchmarks.gpu_report.recipes import TINY_SIZE, Recipe, write_photos
from benchmarks.worker import Failed

#: The jobs are stopped once they have been measured. They are this long so that they get their trials.
STEPS = 100_000
INPUTS = 20_000
TINY_INPUTS = 2000
DIFFERENT_INPUTS = 8


def chosen_by(run: Path) -> tuple[dict[str, object], dict[str, int]]:
    """Return a run's fast paths and its batch."""
    config = yaml.safe_load((run / "config.yaml").read_text())
    paths = {key: config[key] for key in ("precision", "compile", "kernels")}
    return paths, json.loads((run / "env.json").read_text())["batch"]


def _line_with(output: str, start: str) -> str:
    return next((line[line.index(start) :] for line in output.splitlines() if start in line), "No trial ran.")


class OurRun:
    """Both commands of a recipe share `home`, for the data and the weights."""

    def __init__(self, recipe: Recipe, machine: Machine, folder: Path, home: Path) -> None:
        self.recipe = recipe
        self.machine = machine
        self.folder = folder
        self.home = home
        self.on_device = f"trainer.accelerator={machine.accelerator}"

    def _measure(self, command: str, words: list[str]) -> str:
        machine = self.machine
        arguments = {
            "_target_": f"{Metering.__module__}.Metering",
            "folder": self.folder,
            "precision": f"'{machine.precision}'",
            "seconds": machine.stretch_seconds,
            "started": time.time(),
        }
        metering = [f"+callbacks.meter.{key}={value}" for key, value in arguments.items()]
        return commands.run(command, [*words, *metering], self.folder, commands.STOPPED_AND_SAVED)

    def _training(self, name: str, steps: int) -> list[str]:
        """Make up the data, and return the keys that train on it."""
        recipe = self.recipe
        is_tiny = self.machine.is_tiny
        (root := self.home / name / "data").mkdir(parents=True)
        if status := commands.run_apart(recipe.write, root, TINY_SIZE if is_tiny else recipe.size):
            raise Failed(
                f"Making up the data ended with status {status}.\n{(self.folder / commands.LOG).read_text()}"
            )
        keys = f"{recipe.keys} {recipe.tiny_keys if is_tiny else recipe.full_keys}".split()
        keys += [
            f"trainer.max_steps={steps}",
            "trainer.max_epochs=null",
            f"trainer.val_check_interval={steps}",
        ]
        keys += [self.on_device, "logger=none", f"data.root={root}", f"run_dir={root.parent / 'run'}"]
        return [key.replace("{networks}", str(root.parent)) for key in keys]

    def train(self) -> str:
        output = self._measure("train", self._training("timed", STEPS))
        run = self.home / "timed" / "run"
        paths, batch = chosen_by(run)
        choices = " ".join(f"{key}={value}".lower() for key, value in paths.items())
        finding = (
            f"batch {batch['per_device']} x {batch['accumulate']}, {choices}. {_line_with(output, 'Trial:')}"
        )
        trial = json.loads(file.read_text()) if (file := run / "trial.json").exists() else {"paths": {}}
        if not all("gain" in verdict for verdict in trial["paths"].values()):
            raise Failed(f"{json.dumps(trial)}\n{finding}")
        if not self.machine.is_tiny and batch["total"] != self.recipe.step.samples:
            raise Failed(f"The peer's batch is {self.recipe.step.samples}, but this run has {finding}")
        return finding

    def predict(self) -> str:
        if not (weights := commands.weights_of(self.home / "timed" / "run")).exists():
            commands.run("train", [*self._training("short", 1), "trainer.limit_val_batches=1"], self.folder)
            weights = commands.weights_of(self.home / "short" / "run")
        words = [f"weights={weights}", self.on_device, self._inputs(), f"output={self.home / 'output'}"]
        finding = _line_with(self._measure("predict", words), "Predicting ")
        # A path that misses its limits is no fault, since these weights are nearly random.
        if any(sign in finding for sign in ("crashed", "failed", "took longer", "could not")):
            raise Failed(finding)
        return finding

    def _inputs(self) -> str:
        count = TINY_INPUTS if self.machine.is_tiny else INPUTS
        if self.recipe.inputs is None:
            return f"count={5 * count}"
        (folder := self.home / "inputs").mkdir(parents=True)
        files = [folder / f"frame_{index:05d}.png" for index in range(count)]
        write_photos(files[:DIFFERENT_INPUTS], TINY_SIZE if self.machine.is_tiny else self.recipe.inputs)
        for index in range(DIFFERENT_INPUTS, count):
            files[index].hardlink_to(files[index % DIFFERENT_INPUTS])
        return f"input={folder}"
