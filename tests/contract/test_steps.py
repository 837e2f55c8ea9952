"""What makes a training step quick on a GPU, as far as it can be seen without one."""

from contextlib import nullcontext

import pytest
import torch

from taskzoo.core.loading import collate
from taskzoo.core.trainable import total_loss
from tests.configs import settings_of, task_and_data


def test_a_step_reads_nothing_back_from_the_device(tiny, tmp_path, monkeypatch):
    """Meta tensors have no values, so whatever would make the host wait for a GPU raises here."""
    task, data = task_and_data(settings_of(*tiny), tmp_path)
    task.load_for("fit")
    batch = task.as_in_a_run(collate([data.dataset("train")[index] for index in range(2)]))
    task.to("meta")
    # Autocast does not know this device.
    monkeypatch.setattr(torch, "autocast", lambda *_, **__: nullcontext())
    monkeypatch.setattr(torch, "is_autocast_enabled", lambda *_: False)
    loss = total_loss(task.loss(task.transfer_batch_to_device(batch, torch.device("meta"), 0)))
    loss.backward()
    assert all(each.grad.is_meta for each in task.model.parameters() if each.requires_grad)
    with pytest.raises(RuntimeError, match="meta"):
        bool(loss > 0)
