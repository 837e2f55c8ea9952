"""`predict` keeps a fast path only if its trial passes, never writes an overflow, and resumes as it began."""

import json
import logging
import os
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pytest
import torch
from torch import nn

import taskzoo
from taskzoo.commands.predict import predict
from taskzoo.core.data.samples import collate
from taskzoo.core.task import Task
from taskzoo.core.tolerances import Limited
from taskzoo.engine.config.request import Request
from taskzoo.engine.configure import configure
from taskzoo.engine.fast import inference, verdicts
from taskzoo.engine.fast.child import in_child
from taskzoo.engine.fast.inference import Trial
from taskzoo.engine.fast.predictor import FastPaths, Predictor
from taskzoo.engine.run.journal import FOLDER
from taskzoo.errors import UserError
from taskzoo.io.images import read_pixels
from taskzoo.models.swinir import SwinIR
from tests.engine.test_predict_journal import WEIGHTS, visible
from tests.keypoints_data import save_image

pytestmark = pytest.mark.filterwarnings("ignore:You have overridden")

CPU = torch.device("cpu")
HALF = FastPaths("16")
KEYS = ["precision", "kernels"]


class Sample(NamedTuple):
    name: Any
    seed: Any
    image: Any


class Faulty(nn.Module):
    """Halves its input. `fault` is planted in its kernels."""

    def __init__(self, fault=None):
        super().__init__()
        self.weight = nn.Parameter(torch.eye(5) / 2)
        self.fault = fault
        self.is_fused = False

    def use_kernels(self, on):
        self.is_fused = on
        return True

    def forward(self, image):
        fault = self.fault if self.is_fused else None
        if fault == "crash":
            os.abort()
        return image @ self.weight + {"wrong": 0.6 / 255, "overflow": torch.inf}.get(fault, 0)


class Unlimited(Task):
    batch_type = Sample

    def infer(self, batch):
        return (self.network(batch.image).clamp(0, 1) * 255).to(torch.uint8)  # which hides an overflow


class Toy(Unlimited):
    def limited_results(self, batch):
        return [Limited.image(self.network(batch.image))]


def toy(fault=None, kind=Toy):
    return kind(Faulty(fault)).eval()


def batch_of(value):
    return collate([Sample("a", 0, torch.linspace(0, value, 5))])


class Job(NamedTuple):
    steps: int

    def inference_loader(self, _split):
        return range(self.steps)


def here(function, *arguments, seconds):
    return function(*arguments)


def pretended_seconds(task, _steps):
    """Each fast path halves the time."""
    model = task.model
    is_fused = getattr(model, "is_fused", False) and model.fault != "slow"
    return 4 / 2 ** ((task.inference_dtype == torch.float16) + is_fused)


@pytest.fixture
def choose(monkeypatch, caplog, tmp_path):
    monkeypatch.setattr(verdicts, "in_child", here)
    monkeypatch.setattr(inference, "seconds_per_step", pretended_seconds)
    monkeypatch.setattr(logging.getLogger("taskzoo"), "propagate", True)
    caplog.set_level(logging.INFO, inference.log.name)

    def choose(fault=None, kind=Toy, steps=1000, ranks=1, keys=KEYS, first=1.0, weights="a"):
        caplog.clear()
        monkeypatch.setattr(inference, "first_steps", lambda _: [[batch_of(first)]])
        trial = Trial(partial(toy, fault, kind), CPU, 300, {"weights": tmp_path / weights})
        paths = trial.choose(toy(fault, kind), Job(steps), ranks, FastPaths(), keys)
        return paths, caplog.messages

    return choose


def test_sound_paths_are_kept_and_one_line_says_the_gain(choose):
    paths, (line,) = choose()
    assert paths == FastPaths("16", kernels=True)
    assert line.startswith("Predicting with precision=16 kernels=true: the network is 4.0 times as fast")


@pytest.mark.parametrize(
    ("fault", "words"),
    [("wrong", "where 0.5 is allowed"), ("overflow", "overflows"), ("slow", "is no faster")],
)
def test_a_planted_fault_costs_only_its_own_path(choose, fault, words):
    paths, (line,) = choose(fault)
    assert paths == HALF and "; precision=16 kernels=true " in line and words in line


def test_inputs_that_overflow_keep_float32(choose):
    paths, (line,) = choose(first=1e6)
    assert paths == FastPaths() and line.startswith("Predicting plainly; precision=16 overflows")


@pytest.mark.parametrize(
    "job", [{"kind": Unlimited}, {"steps": 99}, {"ranks": 16}, {"steps": 149, "keys": ["compile"]}], ids=str
)
def test_a_short_job_or_a_task_without_limits_has_no_trial(choose, job):
    assert choose(**job) == (FastPaths(), [])


def test_a_verdict_holds_only_for_its_weights_and_inputs(choose):
    assert choose()[0].kernels and choose("wrong")[0].kernels
    assert not choose("wrong", weights="b")[0].kernels and not choose("wrong", first=0.9)[0].kernels


@pytest.mark.slow
def test_a_crash_ends_only_the_child(choose, monkeypatch):
    monkeypatch.setattr(verdicts, "in_child", in_child)
    monkeypatch.setattr(inference, "LEAST_SPEEDUP", 0)
    paths, (line,) = choose("crash")
    assert paths == HALF and "precision=16 kernels=true crashed" in line


@pytest.mark.parametrize("at_once", [False, True])
def test_only_the_batches_that_overflow_are_computed_again(at_once):
    rng = np.random.default_rng(0)
    tops = rng.choice([1.0, 1e6], (12, 2))
    task = toy()
    predictor = Predictor(task, FastPaths("16", kernels=True), at_once)
    steps = [[batch_of(top) for top in row] for row in tops]
    done = []
    with torch.no_grad():
        for number, step in enumerate(steps):
            done += predictor.checked(step, task.predict_step(step, number))
            assert len(done) == number + at_once
        done += predictor.release()
        assert [id(batches) for batches, _ in done] == list(map(id, steps))
        for batches, outputs in done:
            expected = [toy().infer(batch) for batch in batches]
            torch.testing.assert_close(outputs, expected, atol=0, rtol=0)
    assert predictor.overflows == (tops > 1).sum() and task.model.is_fused


@pytest.fixture
def photos(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name, side in enumerate((16, 16, 24, 16)):
        save_image(tmp_path / "in" / f"{name}.png", side, side)
    return tmp_path


def sr_keys(output, *keys):
    return [
        f"weights={WEIGHTS / 'sr.ckpt'}",
        f"input={Path.cwd() / 'in'}",
        f"output={Path.cwd() / output}",
        *keys,
    ]


def run(output, *keys):
    predict(configure(Request.of("predict", sr_keys(output, "trainer.accelerator=cpu", *keys), [])))


def test_the_command_writes_no_overflow(photos, monkeypatch):
    run("plain")
    forward = SwinIR.forward
    monkeypatch.setattr(
        SwinIR, "forward", lambda model, image: forward(model, image) / (not torch.is_autocast_enabled("cpu"))
    )
    run("half", "precision=16")
    assert visible(photos / "half") == visible(photos / "plain")


@pytest.mark.parametrize(
    ("key", "words"), [("compile=graphs", "predict has none"), ("kernels=true", "no effect")]
)
def test_a_path_that_cannot_act_is_refused(photos, key, words):
    with pytest.raises(UserError, match=words):
        run("out", key)


@pytest.mark.slow
def test_only_the_first_steps_shapes_are_compiled(photos, monkeypatch):
    graphs, calls = [], []

    def backend(graph, _inputs):
        graphs.append(graph)
        return lambda *inputs: calls.append(graph) or graph(*inputs)

    compile_ = torch.compile
    monkeypatch.setattr(
        torch, "compile", lambda forward, **_: compile_(forward, backend=backend, dynamic=False)
    )
    torch.compiler.reset()
    run("plain")
    assert not graphs
    run("compiled", "compile=true", "input=in/0.png")
    per_image = len(calls) // 2  # it ran once to compile
    calls.clear()
    torch.compiler.reset()
    run("all", "compile=true")
    assert per_image and len(calls) == per_image * (1 + 3)
    assert visible(photos / "all") == visible(photos / "plain")


@pytest.mark.slow
def test_a_child_rebuilds_the_commands_task(photos, monkeypatch):
    found = []
    monkeypatch.setattr("taskzoo.commands.predict.asked_paths", lambda *_: (FastPaths(), ["precision"]))
    monkeypatch.setattr(inference, "remembered", lambda _, decide, *__: found.append(decide()) or found[0])
    monkeypatch.setattr(inference, "seconds_per_step", lambda *_: 1000)
    monkeypatch.setattr(inference, "STEPS_THAT_REPAY", 1)
    run("out")
    (verdict,) = found
    assert "failure" not in verdict, verdict
    assert recorded(photos / "out") == {"16" if verdict.get("gain", 0) >= inference.LEAST_SPEEDUP else "32"}


def recorded(folder):
    headers = [json.loads(file.read_text().splitlines()[0]) for file in (folder / FOLDER).glob("*.jsonl")]
    return {header["settings"]["precision"] for header in headers}


#: The simulated GPU exists only in the command's own process, so the trial runs there.
LONG_JOB = """
from taskzoo.engine.fast import inference, verdicts
from tests.engine.test_fast_prediction import here, pretended_seconds
verdicts.in_child, inference.seconds_per_step, inference.STEPS_THAT_REPAY = here, pretended_seconds, 1
inference.SECONDS_THAT_REPAY |= {"precision": 0}
"""


@pytest.mark.slow
@pytest.mark.parametrize("ranks", [1, 2])
def test_ranks_and_a_resumed_command_follow_the_recorded_choice(photos, gpu, ranks):
    keys = sr_keys("out", "resume=auto")
    assert "Predicting with precision=16" in gpu.run("predict", *keys, ranks=ranks, patch=LONG_JOB).output
    before = visible(photos / "out")
    assert recorded(photos / "out") == {"16"}
    for name in ("0.png", "1.png"):  # one of each rank
        (photos / "out" / name).unlink()
    assert "precision 16" in gpu.run("predict", *keys).output.splitlines()[0]
    assert visible(photos / "out") == before
    with pytest.raises(UserError, match="another precision"):
        run("out", "resume=auto", "precision=32")


@pytest.mark.parametrize("name", ["sr", "keypoints", "flow", "inversion", "diffusion"])
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_every_tasks_limits_catch_a_changed_network(name, device, photos):
    if device == "cuda" and not torch.cuda.is_available():
        pytest.skip("needs a GPU")
    overrides = ["task.sampling_steps=2"] * (name == "diffusion")
    overrides += [f"task.generator={WEIGHTS / 'generator.pt'}"] * (name == "inversion")
    task = taskzoo.load_task(WEIGHTS / f"{name}.ckpt", overrides=overrides).to(device)
    data = task.data_for_inputs
    files = [save_image(photos / f"frame{number}.png", 64, 64) for number in range(2)]
    data.prepare_predicting(*(([], 2) if name == "diffusion" else (files,)))
    batch = task.transfer_batch_to_device(inference.first_steps(data)[0][0], task.device, 0)
    with torch.no_grad():
        before = task.run_inference(task.limited_results, batch)
        assert inference.first_excess(before, task.run_inference(task.limited_results, batch)) is None
        torch.manual_seed(0)
        for weight in task.model.parameters():
            weight += 0.5 * torch.randn_like(weight)
        assert "differs by" in inference.first_excess(before, task.run_inference(task.limited_results, batch))


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_a_gpu_tries_every_path_and_keeps_the_limits(photos, cli):
    patch = "from taskzoo.engine.fast import inference as i; i.STEPS_THAT_REPAY = i.LEAST_SPEEDUP = 0\n"
    patch += "i.SECONDS_THAT_REPAY = dict.fromkeys(i.SECONDS_THAT_REPAY, 0); i.LEAST_CHILD_SECONDS = 600"
    output = cli.run("predict", *sr_keys("fast", "trainer.accelerator=gpu"), patch=patch).output
    assert (
        "compile=true" in output
        and "the network is" in output
        and "crashed" not in output
        and "failed" not in output
    )
    run("plain")
    for file in (photos / "plain").glob("*.png"):
        assert np.abs(read_pixels(file).astype(int) - read_pixels(photos / "fast" / file.name)).max() <= 1
