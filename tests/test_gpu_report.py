"""`make gpu-report`, tried on the CPU and on the simulated GPU."""

import os
import subprocess
import sys
import time
from unittest import mock

import psutil
import pytest
import torch

from benchmarks.gpu_report import __main__ as report
from benchmarks.gpu_report import checks
from benchmarks.gpu_report.machine import Machine
from benchmarks.gpu_report.page import Outcome, Verdict
from benchmarks.worker import Failed, OutOfTime, Worker
from taskzoo.core.task import Task
from taskzoo.engine import hardware
from tests.runs import ROOT

NO_LIMIT = ("--seconds", "3000")


def rows_of(text):
    """The checks' and timings' rows, by their first two cells."""
    rows = [
        [cell.strip() for cell in line.strip("|").split("|")] for line in text.splitlines() if line[:1] == "|"
    ]
    return {tuple(row[:2]): row[2:] for row in rows if len(row) > 2}


def run_report(file, arguments, prepare):
    """Meant for a process of its own. Returns the exit status."""
    prepare()
    sys.argv = ["gpu_report", *arguments, "--output", str(file)]
    with pytest.raises(SystemExit) as stop:
        report.main()
    return stop.value.code


def exit_with_report(*arguments):
    sys.exit(run_report(*arguments))


@pytest.fixture
def on_cpu(cli, tmp_path):
    def run(*arguments, prepare):
        file = tmp_path / "report.md"
        process = cli.context.Process(target=exit_with_report, args=(file, arguments, prepare))
        process.start()
        cli.started.append(process)
        process.join()
        return process.exitcode, file.read_text()

    return run


def bare_install_and_a_fault():
    sys.modules["spandrel"] = None
    hardware.missing_compiler = lambda _: "a compiler"
    checks.Checks.trains = lambda _: os._exit(9)
    checks.Checks.other_precisions = checks.Checks.many_windows = lambda _: 1 / 0


def test_it_goes_on_past_failures_and_skips_what_is_missing(on_cpu):
    status, text = on_cpu("sr", "--cpu", *NO_LIMIT, prepare=bare_install_and_a_fault)
    rows = rows_of(text)
    assert status == 1 and "says nothing about any GPU" in text
    assert text.index("ended with status 9") < text.index("ZeroDivisionError") < text.index("## Machine")
    assert rows["Resumes exactly", "sr"][0] == "passed"
    assert float(rows["sr", "ours, 32"][0].split()[0]) > 0
    assert "skipped: spandrel is not installed" in rows["sr", "peer, 32"][-1]
    assert "skipped: compiling needs a compiler" in rows["sr", "ours, 32, compiled"][-1]


def everything_hangs():
    checks.Checks.__init__ = lambda *_: time.sleep(10**6)
    report.Timer.time = lambda *_: None


def test_the_time_limit_ends_what_hangs(on_cpu):
    status, text = on_cpu("flow", "--cpu", "--seconds", "10", prepare=everything_hangs)
    assert status == 1 and "**Finished" in text and "not run yet" not in text
    assert rows_of(text)["Resumes exactly", "flow"][0] == "out of time"


def no_driver():
    torch.cuda.is_available = lambda: False


def test_without_a_gpu_the_report_says_so(on_cpu):
    status, text = on_cpu(prepare=no_driver)
    assert status == 1 and "torch finds no GPU here" in text and "## Training steps" not in text


def test_a_failure_is_summed_up_by_its_error():
    note = "Error: Traceback (most recent call last):\n  File x\ntorch._inductor.exc.InductorError: no gcc\n\nSet A=1"
    assert Outcome(Verdict.FAILED, note).gist == "torch._inductor.exc.InductorError: no gcc"


class Stuck:
    def start(self):
        return subprocess.Popen([sys.executable, "-c", "import time; time.sleep(600)"]).pid

    def hang(self):
        time.sleep(600)


def test_a_worker_takes_its_children_with_it():
    with Worker(Stuck, "fork") as worker:
        child = psutil.Process(worker.call("start"))
        with pytest.raises(OutOfTime):
            worker.call("hang", time.monotonic() + 0.1)
    psutil.wait_procs([child], timeout=5)
    assert not child.is_running() or child.status() == psutil.STATUS_ZOMBIE


def resume_with_a_fault(folder):
    def spoil(task, _contents):
        next(task.model.parameters()).data += 1e-3

    machine = Machine("cpu", "the CPU", "32", 1, 1, {})
    with mock.patch.object(Task, "on_load_checkpoint", spoil), pytest.raises(Failed, match="differ"):
        checks.Checks("sr", machine, folder).resumes()


@pytest.mark.slow
def test_the_check_of_resuming_can_fail(cli, tmp_path):
    process = cli.context.Process(target=resume_with_a_fault, args=(tmp_path / "check",))
    process.start()
    process.join()
    assert process.exitcode == 0


def simulate_sync_debug_mode():
    import simcuda

    def set_mode(mode):
        def waited(why):
            if mode == "error":
                raise RuntimeError(f"called a synchronizing CUDA operation: {why}")

        simcuda.waited = waited

    torch.cuda.set_sync_debug_mode = set_mode
    hardware.missing_compiler = lambda _: "a real GPU"


@pytest.mark.slow
def test_the_cuda_path_on_the_simulated_gpu(gpu, tmp_path):
    file = tmp_path / "report.md"
    status = gpu.call(run_report, file, ["sr", "--tiny", *NO_LIMIT], simulate_sync_debug_mode)
    text = file.read_text()
    assert status == 0 and text.startswith("# taskzoo on Simulated H100"), text
    assert rows_of(text)["Never waits for the GPU", "sr"][0] == "passed"
    assert rows_of(text)["sr", "ours, bf16"][1].endswith("x")


@pytest.mark.slow
@pytest.mark.parametrize("task", report.tree.options("task"))
def test_make_runs_it_for_every_task(task, tmp_path):
    """Only `sr` is compiled, since that takes minutes for the others."""
    arguments = f"ARGS={task} --cpu --jobs 1 {' '.join(NO_LIMIT)} --output {tmp_path / 'report.md'}"
    environment = os.environ | ({} if task == "sr" else {"CXX": "no-compiler"})
    done = subprocess.run(
        ["make", "gpu-report", f"PYTHON={sys.executable}", arguments], cwd=ROOT, env=environment
    )
    text = (tmp_path / "report.md").read_text()
    assert done.returncode == 0, text
    speed_ups = [row[1] for (first, _), row in rows_of(text).items() if first == task and row[1]]
    assert len(speed_ups) == (4 if task == "sr" else 2), text
