"""Times a full-size training step of each task in turns with its peer: `python -m benchmarks.steps [TASK ...]`."""

import argparse
import pkgutil
import statistics
from typing import Any

import torch

from benchmarks import cases
from benchmarks.sides import Setting, disagreement, load_case, start_side, timed
from benchmarks.worker import Worker
from taskzoo.engine import hardware
from taskzoo.engine.blocks import compiling_helps
from taskzoo.engine.run import console

EAGER, PEER = Setting(ours=True), Setting(ours=False)
HEADER = [
    "side",
    "s/step",
    "float32 peer",
    "speed-up",
    "first step s",
    "peak GB / peer",
    "GFLOP/s",
    "of matmul peak",
]


def matmul_peak(accelerator: str, precision: str) -> float:
    """The best FLOP/s of a large matrix product, as torch's BLAS and as a 1 x 1 convolution runs it."""
    side = 8192 if accelerator == "cuda" else 2048
    matrix = torch.randn(side, side, device=accelerator, dtype=hardware.DTYPES[precision])
    pixels, kernel = matrix.view(1, 64, -1, side).permute(0, 3, 1, 2), matrix[:, :, None, None]
    routes = (lambda: matrix @ matrix, lambda: torch.conv2d(pixels, kernel))
    return 2 * side**3 / min(timed(route, accelerator) for route in routes for _ in range(5))


def in_turns(ours: Worker, peer: Worker, method: str, rounds: int) -> tuple[list[float], list[float]]:
    turns = [(ours.call(method), peer.call(method)) for _ in range(1 + rounds)][1:]  # the first is warm-up
    return [turn[0] for turn in turns], [turn[1] for turn in turns]


def spread(times: list[float]) -> str:
    return f"{statistics.median(times):.3f} ({min(times):.3f}-{max(times):.3f})"


def speed_up(times: list[float], peer_times: list[float]) -> float:
    return statistics.median(peer_times) / statistics.median(times)


def warm_up(side: Worker) -> float:
    """Return the first step's seconds, which include compiling."""
    side.call("begin_training")
    first: float = side.call("time_step")
    side.call("time_step")  # the heap takes a few steps to stop growing
    return first


def compare(task: str, settings: list[Setting], accelerator: str, rounds: int) -> dict[Setting, float]:
    """Print one task's table, and return each setting's speed-up over the float32 peer.

    Only two sides are alive at a time, since all of inversion's together need more than 24 GB.
    """
    case, gains = load_case(task), {}
    print(f"\n{task}: {case.title}, beside {case.peer_name}", flush=True)
    rows: list[list[Any]] = []
    rates: list[tuple[float, str]] = []
    peaks = {setting.precision: 0.0 for setting in settings}
    with start_side(task, PEER, accelerator) as peer:
        with start_side(task, EAGER, accelerator) as ours:
            if difference := disagreement(ours.call("answer"), peer.call("answer")):
                raise SystemExit(f"{task}: {difference}.")
            if case.infer:
                times, theirs = in_turns(ours, peer, "time_inference", rounds)
                gain = speed_up(times, theirs)
                print(f"  inference in float32: {spread(times)} s against {spread(theirs)} s, {gain:.2f}x")
            flops = {True: ours.call("count_flops"), False: peer.call("count_flops")}
        warm_up(peer)
        for setting in settings:
            with start_side(task, setting, accelerator) as side:
                first = warm_up(side)
                times, theirs = in_turns(side, peer, "time_step", rounds)
                memory = " / ".join(f"{each.call('peak_memory') / 1e9:.1f}" for each in (side, peer))
            gains[setting], rate = speed_up(times, theirs), flops[setting.ours] / statistics.median(times)
            costs = [f"{first:.1f}", memory, f"{rate / 1e9:.0f}"]
            rows.append([str(setting), spread(times), spread(theirs), f"{gains[setting]:.2f}x", *costs])
            rates.append((rate, setting.precision))
            # A shared machine has slow minutes, so one look at the peak is not enough.
            peaks = {each: max(best, matmul_peak(accelerator, each)) for each, best in peaks.items()}
    for row, (rate, precision) in zip(rows, rates, strict=True):
        row.append(f"{rate / peaks[precision]:.0%} of {peaks[precision] / 1e9:.0f}")
    print(console.table(HEADER, rows), flush=True)
    return gains


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "tasks", nargs="*", default=[each.name for each in pkgutil.iter_modules(cases.__path__)]
    )
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--compile", action="store_true", help="time our side both compiled and uncompiled")
    options = parser.parse_args()
    accelerator = hardware.choose_accelerator("auto")
    precision = hardware.choose_precision("auto", accelerator, training=True)
    can_compile = not hardware.missing_compiler(accelerator)
    device = (
        torch.cuda.get_device_name() if accelerator == "cuda" else f"CPU, {torch.get_num_threads()} threads"
    )
    print(f"{device}; torch {torch.__version__}")
    if precision == "32":
        print("No bf16 arithmetic here: the default is float32, and the float32 targets apply.")
    rows = []
    for task in options.tasks:
        case = load_case(task)
        default, float32 = (
            Setting(True, each, can_compile and compiling_helps(case.model, accelerator, each))
            for each in (precision, "32")
        )
        settings = [default, float32]
        if options.compile:
            settings += [Setting(True, each, on) for each in (precision, "32") for on in (False, True)]
        if precision != "32":
            settings.append(Setting(False, precision))
        gains = compare(task, list(dict.fromkeys(settings)), accelerator, options.rounds)
        targets = {float32: case.target_float32} | (
            {} if precision == "32" else {default: case.target_default}
        )
        for setting, target in targets.items():
            verdict = "met" if gains[setting] >= target else "missed"
            rows.append([task, str(setting), f"{gains[setting]:.2f}x", f"{target:g}x", verdict])
    print("\n" + console.table(["task", "side", "speed-up", "target", ""], rows))


if __name__ == "__main__":
    main()
