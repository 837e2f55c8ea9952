"""A step with a non-finite gradient leaves no trace, under every optimizer."""

import pytest
import torch

from taskzoo.core.step.gradients import clip_gradients, step_if_finite
from taskzoo.engine.config import tree
from taskzoo.engine.optimization import optimizer_factory
from tests.configs import settings_of
from tests.runs import TINY, column, signal_in_step


@pytest.fixture
def empty_tensors_hold_nan():
    torch.use_deterministic_algorithms(True)
    yield
    torch.use_deterministic_algorithms(False)


@pytest.mark.usefixtures("empty_tensors_hold_nan")
@pytest.mark.parametrize("name", tree.options("optimizer"))
def test_training_goes_on_as_if_it_had_not_happened(name):
    make = optimizer_factory(settings_of(f"optimizer={name}").optimizer)

    def weights_after(*gradients):
        weight = torch.nn.Parameter(torch.ones(3))
        optimizer = make([weight])
        for gradient in gradients:
            weight.grad = torch.tensor([1.0, -2.0, gradient])
            step_if_finite(optimizer, clip_gradients(optimizer, clip=1.0))
        return weight.detach()

    clean = weights_after(0.5, 3.0)
    assert (clean != 1).all()
    assert torch.equal(weights_after(torch.inf, 0.5, torch.nan, 3.0), clean)


SPOILT_STEPS = """
from taskzoo.tasks.sr.task import SuperResolution
loss = SuperResolution.loss
def spoilt(task, batch):
    factor = float("nan") if task.global_step + 1 in (2, 3, 6) else 1
    return {name: factor * term for name, term in loss(task, batch).items()} if task.training else loss(task, batch)
SuperResolution.loss = spoilt
"""


def test_they_are_counted_once_each_across_a_stop(cli, tmp_path):
    run = (*TINY, "trainer.max_steps=8", "trainer.val_check_interval=8", "trainer.accumulate_grad_batches=2")
    run += (f"run_dir={tmp_path}", "resume=auto")
    stopped = cli.start("train", *run, patch=SPOILT_STEPS + signal_in_step(4)).wait()
    assert stopped.result["skipped_steps"] == 2
    done = cli.run("train", *run, patch=SPOILT_STEPS)
    assert done.result["skipped_steps"] == 3 and "3 of 8 steps were skipped" in done.output
    assert column(tmp_path, "train/skipped_steps")[8] == 3
