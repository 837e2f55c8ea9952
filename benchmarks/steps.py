"""Times a full-size training step of each task in turns with its peer: `python -m benchmarks.steps [TASK ...]`."""

import argparse
import statistics
from typing import Any

import torch

from benchmarks.sides import Setting, Side, load_case, timed
from taskzoo.engine import console, hardware
from taskzoo.engine.blocks import compiling_helps
from taskzoo.engine.config import tree

PEER = Setting(ours=False)
AGREEMENT = 1e-3
HEADER = ["side", "s/step", "min-max", "speed-up", "first step s", "peak GB", "GFLOP/s", "of matmul peak"]


def matmul_peak(accelerator: str, precision: str) -> float:
    """The best FLOP/s of a large matrix product, as torch's BLAS and as a 1 x 1 convolution runs it."""
    side = 8192 if accelerator == "cuda" else 2048
    matrix = torch.randn(side, side, device=accelerator, dtype=hardware.DTYPES[precision])
    pixels, kernel = matrix.view(1, 64, -1, side).permute(0, 3, 1, 2), matrix[:, :, None, None]
    routes = (lambda: matrix @ matrix, lambda: torch.conv2d(pixels, kernel))
    return 2 * side**3 / min(timed(route, accelerator) for route in routes for _ in range(5))


def check_agreement(task: str, ours: Side, peer: Side) -> None:
    (our_loss, our_output), (their_loss, their_output) = ours.call("answer"), peer.call("answer")
    gap = max((abs(a - b) for a, b in zip(our_output, their_output, strict=True)), default=0.0)
    if not (abs(our_loss - their_loss) <= AGREEMENT * abs(their_loss) and gap <= AGREEMENT):
        raise SystemExit(
            f"{task}: the sides differ (loss {our_loss} against {their_loss}; outputs by {gap})."
        )


def in_turns(sides: dict[Setting, Side], method: str, rounds: int) -> dict[Setting, list[float]]:
    turns = [{setting: side.call(method) for setting, side in sides.items()} for _ in range(1 + rounds)]
    return {setting: [turn[setting] for turn in turns[1:]] for setting in sides}  # the first is warm-up


def compare(
    task: str, settings: list[Setting], accelerator: str, rounds: int, peaks: dict[str, float]
) -> dict[Setting, float]:
    """Print one task's table, and return each setting's speed-up over the float32 peer."""
    case, eager = load_case(task), Setting(ours=True)
    sides = {setting: Side(task, setting, accelerator) for setting in settings}
    try:
        check_agreement(task, sides[eager], sides[PEER])
        print(f"\n{task}: {case.title}, beside {case.peer_name}", flush=True)
        if case.infer:
            times = in_turns({each: sides[each] for each in (eager, PEER)}, "time_inference", rounds)
            ours, peer = (statistics.median(each) for each in times.values())
            print(
                f"  inference in float32: {ours:.3f} s against {peer:.3f} s, {peer / ours:.2f}x", flush=True
            )
        flops = {setting.ours: sides[setting].call("count_flops") for setting in (eager, PEER)}
        for side in sides.values():
            side.call("begin_training")
        first = {setting: side.call("time_step") for setting, side in sides.items()}
        in_turns(sides, "time_step", 0)  # the heap takes a few steps to stop growing
        times = in_turns(sides, "time_step", rounds)
        memory = {setting: side.call("peak_memory") for setting, side in sides.items()}
    finally:
        for side in sides.values():
            side.close()
    medians = {setting: statistics.median(each) for setting, each in times.items()}
    rows: list[list[Any]] = []
    for setting, median in medians.items():
        rate = flops[setting.ours] / median
        spread = f"{min(times[setting]):.3f}-{max(times[setting]):.3f}"
        share = f"{rate / peaks[setting.precision]:.0%}"
        costs = [f"{first[setting]:.1f}", f"{memory[setting] / 1e9:.1f}", f"{rate / 1e9:.0f}", share]
        rows.append([str(setting), median, spread, f"{medians[PEER] / median:.2f}x", *costs])
    print(console.table(HEADER, rows), flush=True)
    return {setting: medians[PEER] / median for setting, median in medians.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tasks", nargs="*", default=tree.options("task"))
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument(
        "--compile", action="store_true", help="also time what compile=auto leaves uncompiled"
    )
    options = parser.parse_args()
    accelerator = hardware.choose_accelerator("auto")
    precision = hardware.choose_precision("auto", accelerator, training=True)
    can_compile = not hardware.missing_compiler(accelerator)
    default, float32 = (
        Setting(True, each, can_compile and compiling_helps(accelerator, each)) for each in (precision, "32")
    )
    asked = [Setting(True, "32", compiled=True)] * options.compile
    settings = list(
        dict.fromkeys([default, float32, Setting(ours=True), *asked, PEER, Setting(False, precision)])
    )
    peaks = {each: matmul_peak(accelerator, each) for each in dict.fromkeys(("32", precision))}
    device = (
        torch.cuda.get_device_name() if accelerator == "cuda" else f"CPU, {torch.get_num_threads()} threads"
    )
    print(
        f"{device}; torch {torch.__version__}; matmul peak",
        *(f"{peak / 1e9:.0f} GFLOP/s in {name}" for name, peak in peaks.items()),
    )
    if precision == "32":
        print("No bf16 arithmetic here: the default is float32, and the float32 targets apply.")
    rows = []
    for task in options.tasks:
        gains, case = compare(task, settings, accelerator, options.rounds, peaks), load_case(task)
        targets = {float32: case.target_float32} | (
            {} if precision == "32" else {default: case.target_default}
        )
        for setting, target in targets.items():
            verdict = "met" if gains[setting] >= target else "missed"
            rows.append([task, str(setting), f"{gains[setting]:.2f}x", f"{target:g}x", verdict])
    print("\n" + console.table(["task", "side", "speed-up", "target", ""], rows))


if __name__ == "__main__":
    main()
