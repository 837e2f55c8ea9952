"""What makes a training step quick on a GPU, as far as it can be seen without one."""

from contextlib import nullcontext

import pytest
import torch

from taskzoo.core.loading import collate
from taskzoo.core.trainable import total_loss
from taskzoo.engine import build, preparation
from taskzoo.engine.config.request import Request
from taskzoo.engine.config.settings import configure


def test_a_step_reads_nothing_back_from_the_device(tiny, tmp_path, monkeypatch):
    """Meta tensors have no values, so whatever would make the host wait for a GPU raises here."""
    config, _ = configure(Request.of("train", tiny))
    data = build.build_data(config)
    data.prepare_training()
    preparation.learn_from_data(config, data, tmp_path)
    task = build.build_task(config)
    task.load_for("fit")
    task.to("meta")
    # Autocast does not know this device.
    monkeypatch.setattr(torch, "autocast", lambda *_, **__: nullcontext())
    monkeypatch.setattr(torch, "is_autocast_enabled", lambda *_: False)
    batch = collate([data.dataset("train")[index] for index in range(2)])
    loss = total_loss(task.loss(task.transfer_batch_to_device(batch, torch.device("meta"), 0)))
    loss.backward()
    assert all(each.grad.is_meta for each in task.model.parameters() if each.requires_grad)
    with pytest.raises(RuntimeError, match="meta"):
        bool(loss > 0)
