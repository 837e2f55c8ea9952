"""`make gpu-report`, tried on the CPU and on the simulated GPU."""

import json
import os
import subprocess
import sys
import time
from dataclasses import replace
from unittest import mock

import psutil
import pytest
import torch

from benchmarks.gpu_report import __main__ as report
from benchmarks.gpu_report import checks, jobs, ours, recipes
from benchmarks.gpu_report.machine import Machine
from benchmarks.gpu_report.meter import Metering, Pace
from benchmarks.gpu_report.page import AUTHORS, OURS, TUNED, Outcome, Verdict
from benchmarks.gpu_report.peers import PeerRun
from benchmarks.gpu_report.recipes import RECIPES
from benchmarks.worker import Failed, OutOfTime, Worker
from taskzoo.core.task import Task
from taskzoo.engine import hardware
from taskzoo.engine.fast import recording
from tests import graph_stand_in
from tests.configs import settings_of
from tests.runs import ROOT

NO_LIMIT = ("--seconds", "3000")
CPU = Machine("cpu", "the CPU", "32", True, 1, 1e9, {}, {"gpu": "it needs a GPU"})


def rows_of(text, section):
    """The rows of a section's table, by their first two cells."""
    lines = text.partition(f"\n## {section}\n")[2].partition("\n## ")[0].splitlines()
    rows = [[cell.strip() for cell in line.strip("|").split("|")] for line in lines if line[:1] == "|"]
    return {tuple(row[:2]): row[2:] for row in rows[2:]}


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
    checks.Checks.other_precisions = checks.Checks.many_windows = checks.Checks.damage = lambda _: 1 / 0
    checks.Checks.resumes = lambda _: "fine"
    RECIPES["sr"] = replace(RECIPES["sr"], tiny_keys="preset=tiny")
    recipes.FILES = 4
    ours.TINY_INPUTS = 200


def test_it_goes_on_past_failures_and_skips_what_is_missing(on_cpu):
    status, text = on_cpu("sr", "--cpu", *NO_LIMIT, prepare=bare_install_and_a_fault)
    assert status == 1 and "says nothing about any GPU" in text
    assert text.index("ZeroDivisionError") < text.index("ended with status 9") < text.index("## Machine")
    assert rows_of(text, "Checks")["Resumes exactly", "sr"] == ["passed", "fine"]
    assert "compiling needs a compiler" in text
    for command in ("Training", "Predicting"):
        rows = rows_of(text, command)
        assert float(rows["sr", OURS][0]) > 0 and float(rows["sr", OURS][2].rstrip("%")) > 0, text
        assert "skipped: spandrel is not installed" in rows["sr", AUTHORS][-1]
    assert rows_of(text, "Training")["sr", OURS][3].endswith("%")
    assert text.partition("## The longest kernels")[2].count("\n| `") == 20


def everything_hangs():
    checks.Checks.__init__ = ours.OurRun.__init__ = lambda *_: time.sleep(10**6)


def test_the_time_limit_ends_what_hangs(on_cpu):
    status, text = on_cpu("flow", "--cpu", "--seconds", "4", prepare=everything_hangs)
    assert status == 1 and "**Finished" in text and "not run yet" not in text
    assert rows_of(text, "Checks")["Resumes exactly", "flow"][0] == "out of time"
    assert rows_of(text, "Training")["flow", OURS][-1].startswith("out of time")


def test_overlapping_kernels_count_once_towards_the_busy_share():
    pace = Pace(samples_per_second=4000, first_step=1, peak_bytes=0)  # so 4 samples take 1,000 microseconds
    pace.add_profile(
        [(700, 800, "a"), (0, 300, "b"), (100, 200, "a"), (250, 400, "copy")], steps=2, samples=4
    )
    assert pace.busy == pytest.approx(0.5) and pace.launches == 2
    assert pace.kernels == [("b", 0.15, 0.5), ("a", 0.1, 1), ("copy", 0.075, 0.5)]
    pace.add_profile([], steps=2, samples=4)
    assert pace.busy is None


@pytest.mark.parametrize("name", RECIPES)
def test_a_peer_gets_the_recipes_batch(name):
    recipe = RECIPES[name]
    data = settings_of(*recipe.keys.split(), "preset=full").as_config()["data"]
    assert recipe.step.samples == (data["global_batch_size"] or data["batch_size"])
    assert recipe.call.samples == data["val_batch_size"]


def test_being_measured_does_not_keep_a_run_from_recording_its_step():
    assert recording._has_asked(Metering)


def test_a_peer_accumulates_where_the_batch_does_not_fit(tmp_path):
    def step(batch):
        if len(batch.name) > 3:
            raise torch.OutOfMemoryError

    pytest.importorskip("spandrel")
    assert len(PeerRun(RECIPES["sr"], CPU, tmp_path, is_tuned=False)._largest_batch(step).name) == 2


@pytest.mark.parametrize("verdict", [{"gain": 0.9}, {"failure": "crashed"}, {"disagreement": "it differs"}])
def test_a_fast_path_that_the_trial_refused_fails_unless_it_was_only_slow(verdict, tmp_path):
    (run := tmp_path / "timed" / "run").mkdir(parents=True)
    (run / "config.yaml").write_text("{precision: bf16, compile: false, kernels: false}")
    (run / "env.json").write_text(json.dumps({"batch": {"per_device": 4, "accumulate": 2, "total": 8}}))
    (run / "trial.json").write_text(json.dumps({"paths": {"compiled blocks": verdict}}))
    timing = ours.OurRun(RECIPES["sr"], CPU, tmp_path, tmp_path)
    timing._training = timing._measure = lambda *_: "Trial: chose the plain path."
    if "gain" in verdict:
        assert timing.train().startswith(
            "batch 4 x 2, precision=bf16 compile=false kernels=false. Trial: chose"
        )
    else:
        with pytest.raises(Failed, match="Trial: chose"):
            timing.train()


def no_driver():
    torch.cuda.is_available = lambda: False


def test_without_a_gpu_the_report_says_so(on_cpu):
    status, text = on_cpu(prepare=no_driver)
    assert status == 1 and "torch finds no GPU here" in text and "## Training" not in text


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

    with mock.patch.object(Task, "on_load_checkpoint", spoil), pytest.raises(Failed, match="differ"):
        checks.Checks("sr", CPU, folder).resumes()


def record_with_and_without_a_fault(folder):
    graph_stand_in.install()
    assert "compile=graphs" in checks.Checks("sr", CPU, folder).graphs()
    replay = graph_stand_in.Graph.replay

    def only_once(graph):
        replay(graph)
        graph.replay = lambda: None

    graph_stand_in.Graph.replay = only_once
    (folder / "spoilt").mkdir()
    with pytest.raises(Failed, match="differ"):
        checks.Checks("sr", CPU, folder / "spoilt").graphs()


@pytest.mark.slow
@pytest.mark.parametrize("spoilt_check", [resume_with_a_fault, record_with_and_without_a_fault])
def test_a_check_can_fail(spoilt_check, cli, tmp_path):
    process = cli.context.Process(target=spoilt_check, args=(tmp_path,))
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
    torch.cuda.memory_reserved = lambda: 0
    jobs.FAST_PATHS = [each for each in checks.FAST_PATHS if each.method != "fits_batch"]  # it has no memory
    # Both jobs are too small for a trial, whose child would not be simulated.
    RECIPES["sr"] = replace(RECIPES["sr"], tiny_keys="preset=tiny")
    ours.TINY_INPUTS = 90


@pytest.mark.slow
def test_the_cuda_path_on_the_simulated_gpu(gpu, tmp_path):
    file = tmp_path / "report.md"
    status = gpu.call(run_report, file, ["sr", "--tiny", *NO_LIMIT], simulate_sync_debug_mode)
    text = file.read_text()
    assert status == 0 and text.startswith("# taskzoo on Simulated H100"), text
    for check in ("Never waits for the GPU", "Damages photos on the device"):
        assert rows_of(text, "Checks")[check, "sr"][0] == "passed"
    assert rows_of(text, "Training")["sr", AUTHORS][1].endswith("x")


@pytest.mark.slow
@pytest.mark.parametrize("name", RECIPES)
def test_make_runs_it_for_every_recipe(name, tmp_path):
    """Only `sr` is compiled, since that takes minutes for the others."""
    arguments = f"ARGS={name} --cpu --jobs 1 {' '.join(NO_LIMIT)} --output {tmp_path / 'report.md'}"
    environment = os.environ | ({} if name == "sr" else {"CXX": "no-compiler"})
    done = subprocess.run(
        ["make", "gpu-report", f"PYTHON={sys.executable}", arguments], cwd=ROOT, env=environment
    )
    text = (tmp_path / "report.md").read_text()
    assert done.returncode == 0, text
    for command in ("Training", "Predicting"):
        compared = [side for (_, side), row in rows_of(text, command).items() if row[1]]
        assert compared == {"sr": [AUTHORS, TUNED], "gan": []}.get(name, [AUTHORS]), text
        assert rows_of(text, command)[name, OURS][0], text
