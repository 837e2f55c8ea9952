"""The trial keeps a fast path only if it is right and faster, and a faulty one harms nothing."""

import contextlib
import json
import os
import pickle
from dataclasses import replace
from types import SimpleNamespace

import psutil
import pytest
import torch
import yaml

from taskzoo.engine import blocks
from taskzoo.engine.fast import freezing, measuring, paths, trial, verdicts
from taskzoo.engine.fast.child import ChildFailed, in_child
from taskzoo.errors import UserError
from tests import graph_stand_in
from tests.configs import decided
from tests.engine import child_jobs, planted
from tests.runs import distance, signal_in_step

TASKS = ["sr", "keypoints", "inversion", "flow", "diffusion"]


@pytest.fixture(autouse=True)
def no_earlier_verdicts(monkeypatch, tmp_path_factory):
    folder = tmp_path_factory.mktemp("trials")
    monkeypatch.setattr(verdicts, "private_folder", lambda _: folder)


@pytest.fixture
def try_here(monkeypatch, tmp_path):
    """Runs the trial of `Planted` in this process, on a clock that only the model moves."""
    clock = SimpleNamespace(now=0.0, children=0)

    def wait(seconds):
        clock.now += seconds + 0.15

    def here(function, *args, seconds):
        clock.children += 1
        return function(*pickle.loads(pickle.dumps(args)))

    monkeypatch.setattr(planted.Planted, "wait", staticmethod(wait))
    monkeypatch.setattr(verdicts, "time", SimpleNamespace(perf_counter=lambda: clock.now))
    monkeypatch.setattr(verdicts, "in_child", here)

    def run(fault, *more):
        invocation, cluster, prepared = decided(tmp_path, *planted.arguments(fault), *more)
        plan = trial.run_trial(invocation, prepared, cluster, [paths.KERNELS])
        return plan, json.loads((tmp_path / "trial.json").read_text())["paths"]["fused kernels"]

    run.clock = clock
    return run


@pytest.mark.parametrize("precision", ["32", "bf16"])
@pytest.mark.parametrize(
    ("fault", "named"),
    [("gradient", "the gradient of model.first"), ("stale", "off by"), ("undefined", "off by")],
)
def test_a_path_that_disagrees_is_refused(fault, named, precision, try_here):
    plan, verdict = try_here(fault, f"precision={precision}")
    assert not plan.kernels and named in verdict["disagreement"]


def test_a_wrong_loss_and_a_slow_path_are_refused(try_here):
    assert "off by" in try_here("loss")[1]["disagreement"]
    plan, verdict = try_here("slow")
    assert not plan.kernels and verdict == {"gain": pytest.approx(0.25 / 0.55), "kept": False}


@pytest.mark.parametrize(("precision", "seed"), [("32", 0), ("32", 1), ("bf16", 2), ("bf16", 3), ("16", 4)])
def test_other_rounding_is_kept(precision, seed, try_here, caplog):
    with caplog.at_level("INFO", trial.log.name):
        plan, verdict = try_here("none", f"precision={precision}", f"seed={seed}")
    assert plan.kernels, verdict
    assert caplog.messages[-1] == "Trial: chose fused kernels, 1.67 times as fast as the plain path."


def test_a_verdict_holds_for_a_sweep_but_not_for_other_shapes_or_versions(try_here, monkeypatch):
    try_here("none")
    assert try_here("none", "optimizer.lr=0.1", "seed=3")[0].kernels and try_here.clock.children == 1
    try_here("none", "data.batch_size=2")
    monkeypatch.setattr(torch, "__version__", "99.0")
    try_here("none")
    assert try_here.clock.children == 3


def test_a_child_that_fails_costs_only_its_path(try_here, monkeypatch):
    monkeypatch.setattr(verdicts, "in_child", lambda *_, seconds: in_child(os.abort, seconds=seconds))
    plan, verdict = try_here("crash")
    assert not plan.kernels and "crashed" in verdict["failure"]


def test_a_failure_is_tried_again_after_a_day():
    def verdict(answer):
        return verdicts.remembered({}, lambda: answer, torch.device("cpu"))

    def age():
        os.utime(next(verdicts.private_folder("trials").iterdir()), (0, 0))

    crashed, fine = {"failure": "crashed"}, {"gain": 2.0}
    assert [verdict(crashed), verdict(fine)] == [crashed, crashed]
    age()
    assert verdict(fine) == fine
    age()
    assert verdict(crashed) == fine


# The child.


@pytest.mark.parametrize(
    ("ending", "said"),
    [("crash", "crashed with status"), ("error", r"failed \(ValueError: the first line\)")],
)
def test_a_childs_failure_is_put_into_words(ending, said):
    with pytest.raises(ChildFailed, match=said):
        in_child(child_jobs.end_with, ending, seconds=60)


def test_a_childs_result_comes_back():
    assert in_child(divmod, 7, 2, seconds=60) == (3, 1)


def test_a_child_that_hangs_is_ended_with_its_helpers(tmp_path):
    file = tmp_path / "ids"
    for seconds in (1, 4, 16):  # until the child has had time to start
        with pytest.raises(ChildFailed, match=f"took longer than {seconds} s"):
            in_child(child_jobs.hang_with_a_helper, file, seconds=seconds)
        if file.exists():
            break
    for pid in file.read_text().split():
        with contextlib.suppress(psutil.NoSuchProcess, psutil.TimeoutExpired):
            psutil.Process(int(pid)).wait(0.5)
        assert not psutil.pid_exists(int(pid)) or psutil.Process(int(pid)).status() == psutil.STATUS_ZOMBIE


# Which paths are tried.


@pytest.fixture(scope="module")
def swinir(tmp_path_factory):
    return decided(tmp_path_factory.mktemp("run"), "task=sr", "preset=tiny", "trainer.accelerator=cpu")


def varied(swinir, folder, accelerator="cuda", steps=2000, precision="bf16", plan=(), **settings):
    _, _, prepared = swinir
    cluster = SimpleNamespace(accelerator=accelerator, world_size=1, device=torch.device("cpu"))
    timing = replace(prepared.plan.timing, max_steps=steps)
    plan = replace(prepared.plan, run_dir=folder, timing=timing, precision=precision, **dict(plan))
    settings = prepared.settings.model_copy(update={"preset": "full"} | settings)
    return replace(prepared, plan=plan, settings=settings), cluster


@pytest.fixture
def anything_works(monkeypatch, swinir):
    monkeypatch.setattr(paths.recording, "obstacle", lambda *_: None)
    monkeypatch.setattr(swinir[2].task.model, "use_kernels", lambda on: True, raising=False)


@pytest.mark.parametrize(
    ("changes", "tried"),
    [
        ({}, paths.PATHS),
        ({"steps": 1999}, ()),
        ({"preset": "demo"}, ()),
        ({"compile": False}, ()),
        ({"compile": True}, (paths.KERNELS,)),
        ({"kernels": False}, (paths.COMPILED, paths.GRAPHS)),
        ({"accelerator": "cpu", "precision": "32"}, ()),
    ],
)
def test_only_what_is_auto_in_a_long_run_is_tried(changes, tried, swinir, anything_works, tmp_path):
    assert trial.candidates(*varied(swinir, tmp_path, **changes)) == list(tried)


def test_a_resumed_run_proves_its_paths_again_only_on_another_machine(swinir, anything_works, tmp_path):
    resumed = varied(swinir, tmp_path, compile=False, kernels=True, plan={"kernels": True})
    machine = verdicts.machine(torch.device("cpu"))
    for device, tried in ((machine["device"], []), ("another card", [paths.KERNELS])):
        record = {"machine": machine | {"device": device}, "keys": ["compile", "kernels"]}
        (tmp_path / "trial.json").write_text(json.dumps(record))
        assert trial.candidates(*resumed) == tried


@pytest.mark.parametrize("asked", [{"compile": "graphs"}, {"kernels": True}])
def test_a_path_that_cannot_work_stops_a_new_run_and_not_a_resumed_one(asked, swinir, tmp_path, monkeypatch):
    monkeypatch.setattr(blocks, "compiling_obstacle", lambda _: None)
    prepared, cluster = varied(swinir, tmp_path, "cpu", plan=asked)
    with pytest.raises(UserError, match=f"{next(iter(asked))}=.* cannot work without an NVIDIA GPU"):
        paths.checked(prepared, cluster)
    plan = paths.checked(replace(prepared, checkpoint=object()), cluster).plan
    assert (plan.compile, plan.kernels) == ("compile" in asked, False)


def test_a_missing_compiler_is_named(swinir, tmp_path, monkeypatch):
    monkeypatch.setattr(blocks, "missing_compiler", lambda _: "a C++ compiler")
    with pytest.raises(UserError, match=r"compile=true cannot work .* a C\+\+ compiler .*compile=false"):
        paths.checked(*varied(swinir, tmp_path, "cpu", plan={"compile": True}))


# Whole runs, with real children.


def train(cli, folder, fault, *more, patch="", **options):
    run = [*planted.arguments(fault), "trainer.max_steps=4", f"run_dir={folder / 'run'}", *more]
    env = {"TASKZOO_CACHE_DIR": str(folder / "cache")}
    return cli.start("train", *run, patch=planted.TRIES_KERNELS + patch, env=env, **options).wait()


def recorded(done):
    return yaml.safe_load((done.run_dir / "config.yaml").read_text())["kernels"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("fault", "said"),
    [
        ("crash", "which crashed"),
        ("error", "illegal memory access"),
        ("hang", "took longer than 90 s"),
        ("gradient", "the gradient of model.first"),
        ("slow", "no faster"),
    ],
)
def test_a_run_with_a_faulty_path_ends_with_the_plain_weights(fault, said, cli, tmp_path):
    plain = train(cli, tmp_path / "plain", fault, "compile=false")
    tried = train(cli, tmp_path, fault, "trial_seconds=90")
    assert tried.codes == [0], tried.output
    (line,) = [each for each in tried.output.splitlines() if "Trial: chose the plain path" in each]
    assert said in line and recorded(tried) is False
    assert distance(tried.run_dir, plain.run_dir) == 0


@pytest.mark.slow
def test_all_ranks_take_a_sound_path_and_a_resumed_run_keeps_it(cli, tmp_path):
    forced = train(cli, tmp_path / "forced", "none", "kernels=true", ranks=2)
    plain = train(cli, tmp_path / "plain", "none", "compile=false", ranks=2)
    stopped = train(cli, tmp_path, "none", patch=signal_in_step(2), ranks=2)
    assert "Trial: chose fused kernels" in stopped.output and recorded(stopped) is True
    resumed = train(cli, tmp_path, "none", "resume=auto", ranks=2)
    assert "Resuming" in resumed.output and "Trial" not in resumed.output
    assert distance(stopped.run_dir, forced.run_dir) == 0 < distance(stopped.run_dir, plain.run_dir)


@pytest.mark.slow
@pytest.mark.parametrize("precision", ["32", "bf16"])
@pytest.mark.parametrize("task", TASKS)
def test_each_tasks_compiled_blocks_agree(task, precision, tmp_path):
    if obstacle := blocks.compiling_obstacle("cpu"):
        pytest.skip(obstacle)
    bench = tiny_bench(task, precision, tmp_path)
    assert bench.disagreement(paths.COMPILED.added_to(bench.plan)) is None


def tiny_bench(task, precision, folder):
    tiny = (f"task={task}", "preset=tiny", "trainer.accelerator=cpu", f"precision={precision}")
    invocation, cluster, prepared = decided(folder, *tiny)
    return measuring.Bench(invocation, prepared.plan, trial.two_batches(prepared), cluster.device)


def recorded_steps_disagree(task, precision, folder, is_stale):
    graph_stand_in.install()
    if is_stale:
        freezing.refill = lambda *_: None
    bench = tiny_bench(task, precision, folder)
    return bench.disagreement(paths.GRAPHS.added_to(bench.plan))


@pytest.mark.slow
@pytest.mark.parametrize(("precision", "is_stale"), [("32", False), ("16", False), ("bf16", True)])
@pytest.mark.parametrize("task", TASKS)
def test_each_tasks_recorded_step_agrees_unless_its_inputs_are_stale(
    task, precision, is_stale, cli, tmp_path
):
    with cli.context.Pool(1) as pool:
        fault = pool.apply(recorded_steps_disagree, (task, precision, tmp_path, is_stale))
    assert "off by" in fault if is_stale else fault is None


@pytest.mark.gpu
@pytest.mark.parametrize("task", TASKS)
def test_every_path_agrees_on_a_gpu(task, cli, tmp_path):
    if not torch.cuda.is_available():
        pytest.skip("needs a GPU")
    patch = "from taskzoo.engine.fast import trial\ntrial.is_long = lambda _: True"
    env = {"TASKZOO_CACHE_DIR": str(tmp_path / "cache")}
    done = cli.run(
        "train", f"task={task}", "preset=tiny", f"run_dir={tmp_path / 'run'}", patch=patch, env=env
    )
    found = json.loads((done.run_dir / "trial.json").read_text())["paths"]
    assert "CUDA graphs" in found and all("gain" in each for each in found.values()), found
