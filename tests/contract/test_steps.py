"""What makes a training step quick on a GPU, as far as it can be seen without one."""

from contextlib import nullcontext

import pytest
import torch
from pytorch_lightning import Trainer

from taskzoo.core.data.samples import collate
from taskzoo.core.task.optional import as_in_a_run
from taskzoo.core.trainable import total_loss
from tests.configs import settings_of, task_and_data


def test_a_step_reads_nothing_back_from_the_device(tiny, tmp_path, monkeypatch):
    """Meta tensors have no values, so whatever would make the host wait for a GPU raises here."""
    task, data = task_and_data(settings_of(*tiny), tmp_path)
    task.load_for("fit")
    batch = as_in_a_run(task, collate([data.dataset("train")[index] for index in range(2)]))
    task.to("meta")
    # Autocast does not know this device.
    monkeypatch.setattr(torch, "autocast", lambda *_, **__: nullcontext())
    monkeypatch.setattr(torch, "is_autocast_enabled", lambda *_: False)
    loss = total_loss(task.loss(task.transfer_batch_to_device(batch, torch.device("meta"), 0)))
    loss.backward()
    assert all(each.grad.is_meta for each in task.model.parameters() if each.requires_grad)
    with pytest.raises(RuntimeError, match="meta"):
        bool(loss > 0)


def test_a_step_is_one_graph_that_is_compiled_once(tiny, tmp_path):
    """Each step has other samples and another `global_step`."""
    task, data = task_and_data(settings_of(*tiny), tmp_path)
    task.load_for("fit")
    graphs = []

    def count(graph, _inputs):
        graphs.append(graph)
        return graph

    torch.compiler.reset()
    step_loss = torch.compile(task.step_loss, backend=count, fullgraph=True, dynamic=False)
    task.trainer = trainer = Trainer(accelerator="cpu", logger=False)
    samples = data.dataset("train")
    for step in (1, 2, 3):  # step 0 may take a discriminator's R1 penalty, which is a phase of its own
        trainer.fit_loop.epoch_loop.automatic_optimization.optim_progress.optimizer.step.total.completed = (
            step
        )
        batch = as_in_a_run(task, collate([samples[step], samples[step - 1]]))
        task.stepper.set_phase(task.global_step)
        torch.manual_seed(step)
        traced = step_loss(batch)
        reported = task.stepper.reported
    torch.manual_seed(step)
    torch.testing.assert_close(traced, task.step_loss(batch))
    torch.testing.assert_close(reported, task.stepper.reported, equal_nan=True)
    assert task.global_step == 3 and len(graphs) == 1
