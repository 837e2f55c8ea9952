"""Runs commands and checks on the simulated GPU of the reference material.

It takes torch's CUDA paths with the CPU's kernels, so it shows nothing about speed, memory or real kernels.

gpu.run("train", "task=sr", "preset=tiny", ...)  # as `cli.run`; with ranks=2, on two GPUs
gpu.call(function, 1, 2)  # a module's function, in a process that has the simulated GPU
"""

import collections
import json
import os
import sys
import traceback
from pathlib import Path

import pytest
import torch

#: The rest of the list in the docstring of `torch.use_deterministic_algorithms`, which the tool has only in part.
NONDETERMINISTIC = {
    *(f"{name}_backward" for name in ("avg_pool3d", "_adaptive_avg_pool3d", "adaptive_max_pool2d")),
    *(f"{name}_backward" for name in ("fractional_max_pool2d", "fractional_max_pool3d", "grid_sampler_3d")),
    *(f"upsample_{mode}_backward" for mode in ("linear1d", "trilinear3d")),
    *(f"_upsample_{mode}_aa_backward" for mode in ("bilinear2d", "bicubic2d")),
    *(f"reflection_pad{axes}d_backward" for axes in (1, 3)),
    *(f"replication_pad{axes}d_backward" for axes in (1, 2, 3)),  # `functional.pad` avoids these itself
    *("max_unpool2d", "max_unpool3d", "nll_loss2d_forward", "_ctc_loss_backward", "put_", "histc"),
}


def install(tool, count=1):
    """Give this process `count` simulated GPUs, for good."""
    sys.path.insert(0, str(tool))
    import simcuda

    simcuda.install(count)
    simcuda.NONDETERMINISTIC |= NONDETERMINISTIC
    simcuda.count_wait = simcuda.waited
    simcuda.waited = lambda _: None  # it walks the stack, so it is off until `record_waits` needs it
    if "WORLD_SIZE" in os.environ:
        import simnccl

        simnccl.install()


def record_waits(file):
    """Write down, as each micro-batch starts, where the host has waited since the one before."""
    import simcuda

    from tests.runs import on_each_batch

    steps = []

    def hook(task):
        if steps:
            with open(file, "a") as stream:
                print(
                    json.dumps([steps[-1], [" at ".join(each) for each in simcuda.state.syncs]]), file=stream
                )
        simcuda.state.syncs.clear()
        is_last = task.global_step + 1 == task.trainer.max_steps
        simcuda.waited = (lambda _: None) if is_last else simcuda.count_wait
        steps.append(task.global_step + 1)

    on_each_batch(hook)


def _call(tool, count, connection, function, arguments):
    try:
        install(tool, count)
        connection.send((True, function(*arguments)))
    except BaseException:
        connection.send((False, traceback.format_exc()))


def _has_gpu():
    return torch.ones(2, device="cuda").sum().item() == 2


class SimulatedGpu:
    def __init__(self, cli, shared):
        self.cli = cli
        self.tool = shared / "tools" / "simulated_gpu"
        try:
            assert self.call(_has_gpu)
        except (AssertionError, EOFError) as error:
            reason = str(error).strip().rpartition("\n")[2] or "it crashed"
            pytest.skip(f"the simulated GPU in {self.tool} does not load with this torch: {reason}")

    def call(self, function, *arguments, gpus=1):
        ours, theirs = self.cli.context.Pipe()
        process = self.cli.context.Process(target=_call, args=(self.tool, gpus, theirs, function, arguments))
        process.start()
        self.cli.started.append(process)
        theirs.close()
        has_worked, answer = ours.recv()
        process.join()
        assert has_worked, answer
        return answer

    def start(self, command, *arguments, ranks=1, gpus=None, patch="", waits=None):
        """As `cli.start`. With `waits`, a file, `waits_by_step` can then read where the host waited."""
        lines = ["from tests import simulated", f"simulated.install({str(self.tool)!r}, {gpus or ranks})"]
        lines += [f"simulated.record_waits({str(waits)!r})"] if waits else []
        source = "\n".join([*lines, patch])
        return self.cli.start(command, *arguments, "data.num_workers=0", ranks=ranks, patch=source)

    def run(self, command, *arguments, **options):
        done = self.start(command, *arguments, **options).wait()
        assert not any(done.codes), f"exit {done.codes}:\n{done.output}"
        return done


def waits_by_step(file):
    """For each step but the last, the places where any rank's host waited for its device."""
    found = collections.defaultdict(set)
    for step, places in map(json.loads, Path(file).read_text().splitlines()):
        found[step].update(places)
    return dict(found)
