"""Times a full-size training step of each task in turns with its peer: `python -m benchmarks.steps [TASK ...]`.

Both sides compute in the same precision, except under `mixed`, which sets our bf16 against the peer's float32.
"""

import argparse
import statistics
from functools import partial
from importlib.util import find_spec

import torch

from benchmarks.sides import Contestant, Setting, disagreement, load_case, matmul_peak
from benchmarks.worker import Worker
from taskzoo.engine import hardware
from taskzoo.engine.blocks import compiling_helps
from taskzoo.engine.config import tree
from taskzoo.engine.run import console

#: Each table's title, our precision and the peer's.
TABLES = {
    "bf16": ("Both sides in bf16", "bf16", "bf16"),
    "32": ("Both sides in float32", "32", "32"),
    "mixed": ("Unequal precision: our bf16 against the peer's float32", "bf16", "32"),
}
HEADER = ["task", "ours", "s/step", "peer's", "speed-up", "first step s", "GB / peer's", "of peak GFLOP/s"]


def _contestant(task: str, setting: Setting, accelerator: str) -> Contestant:
    return Contestant(load_case(task), setting, accelerator)


def in_turns(ours: Worker, peer: Worker, method: str, rounds: int) -> tuple[list[float], list[float]]:
    turns = [(ours.call(method), peer.call(method)) for _ in range(1 + rounds)][1:]  # the first is warm-up
    return [turn[0] for turn in turns], [turn[1] for turn in turns]


def spread(times: list[float]) -> str:
    return f"{statistics.median(times):.3f} ({min(times):.3f}-{max(times):.3f})"


def speed_up(times: list[float], peer_times: list[float]) -> float:
    return statistics.median(peer_times) / statistics.median(times)


def compare(task: str, setting: Setting, peer_precision: str, accelerator: str, rounds: int) -> list[str]:
    """Return a row of a table. Each side has a process of its own, for its allocator's settings and its memory."""
    case = load_case(task)
    print(f"{task}: {case.title}, {case.shape}, in {setting}, beside {case.peer_name}", flush=True)
    with (
        Worker(partial(_contestant, task, setting, accelerator)) as ours,
        Worker(partial(_contestant, task, Setting(False, peer_precision), accelerator)) as peer,
    ):
        if difference := disagreement(ours.call("answer"), peer.call("answer")):
            raise SystemExit(f"{task}: {difference}.")
        if case.infer and setting == Setting(ours=True):
            times, theirs = in_turns(ours, peer, "time_inference", rounds)
            print(
                f"  inference: {spread(times)} s against {spread(theirs)} s, {speed_up(times, theirs):.2f}x"
            )
        flops = ours.call("count_flops")
        for side in (peer, ours):
            side.call("begin_training")
            first = side.call("time_step")  # which includes compiling
        times, theirs = in_turns(ours, peer, "time_step", rounds)
        memory = " / ".join(f"{side.call('peak_memory') / 1e9:.1f}" for side in (ours, peer))
    gain = speed_up(times, theirs)
    verdict = f"{gain:.2f}x"
    if peer_precision == "32":
        target = case.targets[setting.precision != "32"]
        verdict += f", {'meets' if gain >= target else 'misses'} {target:g}x"
    peak = matmul_peak(accelerator, setting.precision, 8192 if accelerator == "cuda" else 2048)
    share = f"{flops / statistics.median(times) / peak:.0%} of {peak / 1e9:.0f}"
    print(f"  training: {verdict}", flush=True)
    return [task, str(setting), spread(times), spread(theirs), verdict, f"{first:.1f}", memory, share]


def main() -> None:
    known = [task for task in tree.options("task") if find_spec(f"benchmarks.cases.{task}")]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tasks", nargs="*", default=known, help=f"of {', '.join(known)}")
    parser.add_argument("--tables", nargs="+", choices=TABLES, default=list(TABLES))
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--compile", action="store_true", help="time our side both compiled and uncompiled")
    options = parser.parse_args()
    if set(options.tasks) - set(known) or options.rounds < 1:
        parser.error(f"Choose tasks from {', '.join(known)}, and at least 1 round.")
    accelerator = hardware.choose_accelerator("auto")
    device = (
        torch.cuda.get_device_name() if accelerator == "cuda" else f"CPU, {torch.get_num_threads()} threads"
    )
    print(f"{device}; torch {torch.__version__}")
    for title, precision, peer_precision in (TABLES[name] for name in options.tables):
        if precision == "bf16" and not hardware.has_bf16(accelerator):
            print(f"\n{title}: left out, since there is no bf16 arithmetic here.")
            continue
        print(f"\n{title}\n")
        rows = []
        for task in options.tasks:
            helps = compiling_helps(load_case(task).model, accelerator, precision)
            by_default = helps and not hardware.missing_compiler(accelerator)
            for compiled in (False, True) if options.compile else (by_default,):
                setting = Setting(True, precision, compiled)
                rows.append(compare(task, setting, peer_precision, accelerator, options.rounds))
        print(f"\n{console.table(HEADER, rows)}", flush=True)


if __name__ == "__main__":
    main()
