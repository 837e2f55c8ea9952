"""The recorded step on a small task: it equals the plain one, or says why it cannot.

Most tests run on the stand-in for CUDA graphs and, marked `gpu`, on real ones.
"""

import copy
import random
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import pytest
import torch
from pytorch_lightning import Callback, Trainer
from torch import Tensor, nn

from taskzoo.core.adversarial import Adversary
from taskzoo.core.task import Task
from taskzoo.core.trainable import ExtraLoss
from taskzoo.engine import blocks, build
from taskzoo.engine.distributed.precision import GuardedPrecision
from taskzoo.engine.fast import freezing, recording
from taskzoo.engine.fast.recording import obstacle, record_steps
from taskzoo.errors import UserError
from taskzoo.tasks.sr import SuperResolution
from tests import graph_stand_in
from tests.configs import settings_of
from tests.runs import TINY

pytestmark = pytest.mark.filterwarnings("ignore::pytorch_lightning.utilities.warnings.PossibleUserWarning")

NEEDS_GPU = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")]


@pytest.fixture
def stand_in(monkeypatch):
    graph_stand_in.install(monkeypatch.setattr, backend="aot_eager")


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=NEEDS_GPU)])
def device(request):
    if request.param == "cpu":
        request.getfixturevalue("stand_in")
    return request.param


class Batch(NamedTuple):
    name: Any
    seed: Any
    source: Tensor
    real: Tensor
    bonus: Tensor | None = None


class Cube(torch.autograd.Function):
    @staticmethod
    def forward(context, values):
        context.save_for_backward(values)
        return values**3

    @staticmethod
    def backward(context, gradient):
        return 3 * context.saved_tensors[0] ** 2 * gradient


class Network(nn.Module):
    """It has statistics, dropout, a Function of its own, and a layer that runs twice."""

    def __init__(self):
        super().__init__()
        self.first = nn.Sequential(nn.Linear(3, 8), nn.BatchNorm1d(8), nn.Dropout(0.3))
        self.twice = nn.Linear(8, 8)
        self.last = nn.Linear(8, 3)

    def forward(self, source):
        return self.last(self.twice(Cube.apply(self.twice(self.first(source)).tanh())))


class Game(Task):
    """Its phases are those of lazy R1 and of `is_late`, from which on it uses one more parameter."""

    def __init__(self, also=lambda task, batch: None):
        super().__init__(Network(), ema_decay=0.9)
        self.model.late = nn.Parameter(torch.ones(3))
        self.also = also
        self.is_late = False
        self.calls = 0
        self.judge = self.keep_frozen(nn.Linear(3, 3))
        self.optimize_with(partial(torch.optim.SGD, lr=0.02))

    def build_adversary(self):
        critic = nn.Sequential(nn.utils.parametrizations.spectral_norm(nn.Linear(3, 4)), nn.Tanh())
        return Adversary(critic, weight=0.5, r1_weight=1.0, r1_every=2)

    def set_phase(self, step):
        self.is_late = step >= 3
        return self.is_late

    def loss(self, batch):
        self.also(self, batch)
        fake = self.network(batch.source)
        fake = fake * self.model.late if self.is_late else fake
        fake = fake if batch.bonus is None else fake + batch.bonus
        self.report("size", fake.abs().sum() / len(batch.name))
        return {"l2": self.judge(fake - batch.real).square().mean()} | self.adversarial_terms(
            fake, batch.real
        )


def batch_of(seed, size=4, has_bonus=False, device="cpu"):
    source, real, bonus = torch.randn(3, size, 3, generator=torch.Generator().manual_seed(seed)).to(device)
    return Batch([str(seed)] * size, None, source, real, bonus if has_bonus else None)


def new_game(device, **options):
    torch.manual_seed(0)
    task = Game(**options).to(device)
    task.load_for("fit")
    return task


class BetweenBatches(Callback):
    def __init__(self, action):
        self.action = action
        self.reported = []

    def on_train_batch_end(self, _trainer, task, _output, _batch, index):
        self.reported.append(task.stepper.reported)  # not copied, as the logged sums do not
        self.action(task, index)


def trained(device, batches, ready=lambda task: None, precision="32", accumulate=1, action=lambda *_: None):
    """Return the weights after a fit, and what each micro-batch reported."""
    task = new_game(device)
    ready(task)
    watcher = BetweenBatches(action)
    trainer = Trainer(
        accelerator=device,
        devices=1,
        max_steps=len(batches) // accumulate,
        accumulate_grad_batches=accumulate,
        plugins=[GuardedPrecision(precision, device, clip=None)],
        callbacks=[watcher],
        limit_val_batches=0,
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    trainer.fit(task, iter(batches))
    return task.state_dict(), watcher.reported


def assert_same(ours, theirs, device):
    tolerance = 0 if device == "cpu" else 1e-4  # cuBLAS may choose other kernels on another stream
    torch.testing.assert_close(
        ours, theirs, atol=tolerance, rtol=tolerance, equal_nan=True, check_dtype=False
    )


BATCHES = [batch_of(seed) for seed in range(18)]


@pytest.mark.parametrize(("precision", "accumulate"), [("32", 3), ("bf16", 3), ("16", 2)])
def test_a_recorded_fit_is_the_plain_one(device, precision, accumulate):
    passes = []

    def count_and_record(task):
        task.also = lambda *_: passes.append(None)
        record_steps(task)

    fit = partial(trained, device, BATCHES[: 6 * accumulate], precision=precision, accumulate=accumulate)
    plain = fit()
    assert_same(fit(count_and_record), plain, device)
    assert not plain[0]["model.late"].eq(1).any()
    assert len(passes) == 4 * 4 + 2  # four for each of four phases, and one for each that comes back


@pytest.mark.parametrize("seed", range(2))
def test_batches_of_any_shapes_may_take_turns(device, seed):
    draw = random.Random(seed)
    batches = [
        batch_of(index, *draw.choice([(4, False), (4, True)] if seed else [(2,), (5,)]))
        for index in range(12)
    ]
    assert_same(trained(device, batches, record_steps), trained(device, batches), device)


def test_too_many_shapes_end_the_recording(device, caplog):
    batches = [batch_of(size, size) for size in range(2, recording.MOST_RECORDINGS + 5)]
    assert_same(trained(device, batches, record_steps), trained(device, batches), device)
    assert caplog.text.count("no longer recorded") == 1


CHANGES = {
    "a parameter is frozen": lambda task: task.model.last.requires_grad_(False),
    "a parameter is moved": lambda task: setattr(task.model.last.weight, "data", task.model.last.weight * 2),
    "a buffer is replaced": lambda task: task.model.first[1].register_buffer(
        "running_mean", torch.ones(8, device=task.device)
    ),
    "a layer stops training": lambda task: task.model.first.eval(),
    "validation frees the memory": lambda task: task.stepper.recorder and task.stepper.recorder.release(),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_change_between_steps_is_followed(device, change):
    fit = partial(
        trained, device, BATCHES[:9], action=lambda task, index: index == 5 and CHANGES[change](task)
    )
    assert_same(fit(record_steps), fit(), device)


FAULTS = {
    "stale inputs": (freezing, "refill", lambda *_: None),
    "a frozen phase": (Game, "set_phase", lambda task, step: setattr(task, "is_late", step >= 3)),
    "a stale layout": (recording, "layout_of", lambda _: []),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_the_comparison_shows_a_fault(device, fault, monkeypatch):
    def action(task, index):
        return index == 5 and fault == "a stale layout" and task.model.first.eval()

    plain = trained(device, BATCHES[:9], action=action)
    monkeypatch.setattr(*FAULTS[fault])
    faulty = trained(device, BATCHES[:9], record_steps, action=action)
    with pytest.raises(AssertionError, match="not (close|equal)"):
        assert_same(faulty[0], plain[0], device)


def gradients(task, batch, factor=1.0):
    task.zero_grad()
    torch.manual_seed(1)
    (task.step_loss(batch) * factor).backward()
    return {name: each.grad for name, each in task.named_parameters() if each.grad is not None}


def test_without_a_trainer_float16_gets_its_scale_before_the_backward_pass(device):
    def scaled_gradient(ready):
        task = new_game(device)
        task.judge.weight.mul_(1e-4)
        task.judge.bias.zero_()
        task.adversary.weight = 0.0
        scaler = torch.amp.GradScaler(device, init_scale=2.0**14)
        ready(task, scaler)
        with torch.autocast(device, torch.float16):
            loss = task.step_loss(batch_of(0, device=device))
        scaler.scale(loss).backward()
        return task.model.last.weight.grad

    plain = scaled_gradient(lambda *_: None)
    assert plain.any()
    torch.testing.assert_close(scaled_gradient(record_steps), plain, atol=1e-7, rtol=1e-2)
    assert not scaled_gradient(lambda task, _: record_steps(task)).any()


@pytest.mark.slow
def test_compiled_blocks_are_recorded(device):
    def compiled(task):
        blocks.wrap_blocks(task.model, True, False, accelerator=device)

    torch.compiler.reset()
    before = torch._dynamo.utils.counters["stats"]["unique_graphs"]
    ours = trained(device, BATCHES, lambda task: (compiled(task), record_steps(task)), accumulate=2)
    assert torch._dynamo.utils.counters["stats"]["unique_graphs"] == before + 1
    assert_same(ours, trained(device, BATCHES, compiled, accumulate=2), device)


def test_any_factor_on_the_loss_reaches_the_gradients(device):
    plain, recorded = new_game(device), new_game(device)
    record_steps(recorded)
    batch = batch_of(0, device=device)
    torch.testing.assert_close(gradients(recorded, batch, -0.3), gradients(plain, batch, -0.3))
    assert all(each.isnan().all() for each in gradients(recorded, batch, torch.nan).values())


def test_a_backward_pass_after_the_next_replay_is_refused(device):
    task = new_game(device)
    record_steps(task)
    first, second = (task.step_loss(batch_of(seed, device=device)) for seed in (0, 1))
    second.backward()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        first.backward()


def test_validation_and_copies_of_the_task_hold_no_recording(stand_in):
    task = new_game("cpu")
    record_steps(task)
    task.step_loss(BATCHES[0]).backward()
    assert copy.deepcopy(task).stepper.recorder is None and task.stepper.recorder.recordings
    task.trainer = Trainer(accelerator="cpu", logger=False)
    task.validator.begin()
    assert not task.stepper.recorder.recordings


HOST_WORK = {
    r"the loss reads batch\.name": lambda task, batch: [len(name) for name in batch.name],
    r"line \d+ of \w+\.py makes the host wait": lambda task, batch: bool(batch.source.sum() > 0),
    "makes the host wait": lambda task, batch: batch.source[batch.source > 0],
    "the host wait": lambda task, batch: batch.source.tolist(),
    "draws from Python's random": lambda task, batch: random.random(),
    r"draws from numpy\.random": lambda task, batch: np.random.rand(),
    r"sets Game\.calls": lambda task, batch: setattr(task, "calls", task.calls + 1),
    r"sets BatchNorm1d\.running_var": lambda task, batch: setattr(
        task.model.first[1], "running_var", task.model.first[1].running_var + 1
    ),
}


@pytest.mark.parametrize("cause", HOST_WORK)
def test_what_a_replay_would_miss_is_refused_by_name(device, cause):
    task = new_game(device, also=HOST_WORK[cause])
    parameters = list(task.parameters())
    record_steps(task)
    with pytest.raises(UserError, match=f"compile=graphs cannot work, because .*{cause}"):
        task.step_loss(batch_of(0, device=device))
    assert all(ours is theirs for ours, theirs in zip(task.parameters(), parameters, strict=True))


def test_a_parameter_that_is_read_past_its_module_is_refused(device):
    task = new_game(device)
    bias = task.model.last.bias
    task.model.last.register_forward_hook(lambda _layer, _inputs, output: output + bias)
    record_steps(task)
    with pytest.raises(UserError, match=r"model\.last\.bias is not read from its module"):
        task.step_loss(batch_of(0, device=device))


def test_random_numbers_from_the_cpu_are_refused_on_another_device(stand_in):
    watching = freezing.refusing_host_work([], torch.device("cuda"))
    with pytest.raises(UserError, match="draws random numbers on the CPU"), watching:
        torch.rand(1)


# Obstacles.


class Upscaler(nn.Upsample):
    recordable = True


class Inheriting(Upscaler):
    pass


class OwnTask(SuperResolution):
    pass


class OwnCallback(Callback):
    pass


class HarmlessCallback(Callback):
    recordable = True


def own_loss(prediction, target):
    return prediction - target


def harmless_loss(prediction, target):
    return prediction - target


harmless_loss.recordable = True


@pytest.fixture(scope="module")
def settings():
    return settings_of(*TINY)


def test_the_cpu_is_an_obstacle():
    on_cpu = settings_of(*TINY, "trainer.accelerator=cpu")
    assert obstacle(build.build_task(on_cpu.task, on_cpu.model, 0), on_cpu, 1) == "without an NVIDIA GPU"


@pytest.mark.parametrize(
    ("keys", "named"),
    [
        (["strategy=deepspeed", "strategy.stage=2", "callbacks=early_stopping"], None),
        (["strategy=deepspeed", "strategy.stage=3"], "strategy.stage=3"),
        (["activation_checkpointing=true"], "activation_checkpointing=true"),
        (["trainer.detect_anomaly=true"], "trainer.detect_anomaly=true"),
        ([f"+callbacks._target_={__name__}.OwnCallback"], "the callback OwnCallback"),
        ([f"+callbacks._target_={__name__}.HarmlessCallback"], None),
    ],
)
def test_settings_that_are_obstacles(stand_in, keys, named):
    found = obstacle(SuperResolution(Upscaler()), settings_of(*TINY, *keys), 2)
    assert found is None if named is None else named in found


def test_batchnorm_is_an_obstacle_only_where_it_is_shared(stand_in, settings):
    task = SuperResolution(Upscaler())
    task.model.norm = nn.BatchNorm2d(3)
    assert "trainer.sync_batchnorm" in obstacle(task, settings, 2)
    assert obstacle(task, settings, 1) is None
    assert obstacle(task, settings_of(*TINY, "trainer.sync_batchnorm=false"), 2) is None
    task.network_set.frozen_norms = [task.model.norm]
    assert obstacle(task, settings, 2) is None


def test_a_users_code_must_ask_for_itself(stand_in, settings):
    def with_loss(function):
        task = SuperResolution(Upscaler(), extra_losses={"own": ExtraLoss(function)})
        return obstacle(task, settings, 1)

    assert "the task OwnTask" in obstacle(OwnTask(Upscaler()), settings, 1)
    assert "the model Inheriting" in obstacle(SuperResolution(Inheriting()), settings, 1)
    assert with_loss(partial(own_loss)) == "with the loss own_loss, which does not set recordable = True"
    for harmless in (harmless_loss, nn.HuberLoss(), partial(nn.functional.huber_loss, delta=0.1), torch.sub):
        assert with_loss(harmless) is None
