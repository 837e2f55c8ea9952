"""What `compile=graphs` needs between micro-batches."""

from typing import Any

import torch
from pytorch_lightning import Callback, LightningModule, Trainer


class GraphReplays(Callback):
    """A CUDA graph writes to the same memory at each replay, so nothing may be left there when the next begins."""

    def on_train_batch_start(self, trainer: Trainer, task: LightningModule, _batch: Any, index: int) -> None:
        gradients = {each: each.grad for each in task.parameters() if each.grad is not None}
        if gradients and index % trainer.accumulate_grad_batches:
            copies = torch._foreach_mul(list(gradients.values()), 1)
            for parameter, copy in zip(gradients, copies, strict=True):
                parameter.grad = copy
        torch.compiler.cudagraph_mark_step_begin()
