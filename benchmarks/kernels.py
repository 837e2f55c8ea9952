"""Times a full-size training step with each CPU kernel on and off: `python -m benchmarks.kernels [KERNEL ...]`.

The two take turns in one process, on the same network and batch. A kernel is turned off by replacing the
`applies` function of its file in `taskzoo.models.cpu`.
"""

import argparse
import statistics
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module
from typing import Any, NamedTuple
from unittest import mock

import torch

from benchmarks.sides import Contestant, Setting, load_case
from benchmarks.steps import spread
from taskzoo.engine import hardware
from taskzoo.engine.run import console

FLOAT32 = Setting(ours=True)
BF16 = Setting(ours=True, precision="bf16")
COMPILED_BF16 = Setting(ours=True, precision="bf16", compiled=True)
HEADER = ["kernel", "task", "setting", "on, s/step", "off, s/step", "gain"]


class Kernel(NamedTuple):
    task: str
    #: The settings in which `train` uses it by default, on one processor or another.
    settings: tuple[Setting, ...]


KERNELS = {
    "bias_lookup": Kernel("sr", (COMPILED_BF16,)),
    "dropout": Kernel("diffusion", (FLOAT32, BF16)),
    "window_attention": Kernel("sr", (FLOAT32, COMPILED_BF16)),
}


class Switch:
    """Turns one kernel on or off, and notes whether it ever ran."""

    def __init__(self, name: str) -> None:
        self.module = import_module(f"taskzoo.models.cpu.{name}")
        self.applies = self.module.applies
        self.has_run = False

    @contextmanager
    def turned(self, on: bool) -> Iterator[None]:
        with mock.patch.object(self.module, "applies", self._watched if on else _never):
            yield

    def _watched(self, *arguments: Any) -> bool:
        if not self.applies(*arguments):
            return False
        self.has_run = True
        return True


def _never(*_: Any) -> bool:
    return False


def obstacle(setting: Setting) -> str | None:
    """Say why this machine cannot run in `setting`, or return None if it can."""
    if setting.precision == "bf16" and not hardware.has_bf16("cpu"):
        return "this processor has no bf16 arithmetic"
    if setting.compiled and (missing := hardware.missing_compiler("cpu")):
        return f"compiling needs {missing}"
    return None


def time_in_turns(name: str, setting: Setting, warm_up: int, rounds: int) -> tuple[list[float], list[float]]:
    """Return the seconds of `rounds` steps with the kernel on, and of as many with it off."""
    torch.compiler.reset()
    switch = Switch(name)
    contestant = Contestant(load_case(KERNELS[name].task), setting)
    contestant.begin_training()
    times: dict[bool, list[float]] = {True: [], False: []}
    for index in range(warm_up + rounds):
        # Each goes first in every other round, so that a drift in the machine's speed favours neither.
        for on in (False, True) if index % 2 else (True, False):
            with switch.turned(on):
                times[on].append(contestant.time_step())
    if not switch.has_run:
        raise SystemExit(f"{name} never ran in a step of {KERNELS[name].task}, so these times say nothing.")
    return times[True][warm_up:], times[False][warm_up:]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("kernels", nargs="*", default=list(KERNELS), help=", ".join(KERNELS))
    parser.add_argument("--rounds", type=int, default=21, help="timed steps, on and off each")
    parser.add_argument("--warm-up", type=int, default=2, help="untimed steps before them, on and off each")
    options = parser.parse_args()
    if unknown := [name for name in options.kernels if name not in KERNELS]:
        parser.error(f"{unknown[0]} is not a kernel. Choose from: {', '.join(KERNELS)}.")
    if options.rounds < 1 or options.warm_up < 0:
        parser.error("--rounds must be at least 1, and --warm-up at least 0.")
    capability = torch.backends.cpu.get_cpu_capability()
    print(f"CPU with {capability}, {torch.get_num_threads()} threads; torch {torch.__version__}")
    rows = []
    for name in options.kernels:
        kernel = KERNELS[name]
        for setting in kernel.settings:
            label = setting.precision + (", compiled" if setting.compiled else "")
            if reason := obstacle(setting):
                print(f"{name} ({label}) cannot be exercised here: {reason}.", flush=True)
                continue
            print(f"Timing {name} ({label}).", flush=True)
            on, off = time_in_turns(name, setting, options.warm_up, options.rounds)
            gain = statistics.median(slow / quick for quick, slow in zip(on, off, strict=True)) - 1
            rows.append([name, kernel.task, label, spread(on), spread(off), f"{gain:+.1%}"])
    if rows:
        print("\n" + console.table(HEADER, rows))


if __name__ == "__main__":
    main()
