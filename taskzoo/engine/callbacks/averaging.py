"""Lets Lightning's StochasticWeightAveraging end a run without adding steps to it."""

from typing import cast

import torch
from pytorch_lightning import Callback, LightningModule, Trainer
from pytorch_lightning.callbacks import StochasticWeightAveraging
from torch.nn.modules.batchnorm import _BatchNorm

from taskzoo.core.step.loop import datamodule_of
from taskzoo.core.task import AnyTask
from taskzoo.engine.lightning_compat import skip_batchnorm_epoch
from taskzoo.errors import UserError


class AveragingEnd(Callback):
    """Follows `averaging`. It gives the averaged model new BatchNorm statistics, and makes it the one scored."""

    def __init__(self, averaging: StochasticWeightAveraging, steps_per_epoch: int) -> None:
        self.averaging = averaging
        self.steps_per_epoch = steps_per_epoch

    def on_fit_start(self, trainer: Trainer, _task: LightningModule) -> None:
        skip_batchnorm_epoch(self.averaging, trainer)
        if self.averaging.swa_start > self.averaging.swa_end:
            raise UserError(
                f"StochasticWeightAveraging would never start: the run has {trainer.max_epochs} epoch(s). "
                "Lower its swa_epoch_start."
            )

    def on_train_end(self, trainer: Trainer, module: LightningModule) -> None:
        if trainer.current_epoch - 1 != self.averaging.swa_end:
            return  # the run ended early, and nothing was averaged
        task = cast(AnyTask, module)
        norms = [each for each in task.model.modules() if isinstance(each, _BatchNorm) and each.training]
        if norms:
            self._measure_statistics(trainer, task, norms)
        task.network_set.restart_average()

    def _measure_statistics(self, trainer: Trainer, task: AnyTask, norms: list[_BatchNorm]) -> None:
        data = datamodule_of(task)
        assert data is not None
        momenta = [norm.momentum for norm in norms]
        for norm in norms:
            norm.reset_running_stats()
            norm.momentum = None  # a plain mean over the epoch
        torch.manual_seed(data.seed)
        with torch.no_grad(), trainer.precision_plugin.train_step_context():
            for batch in data.loader_for_steps(lambda: range(self.steps_per_epoch)):
                task.loss(task.transfer_batch_to_device(batch, task.device, 0))
        for norm, momentum in zip(norms, momenta, strict=True):
            norm.momentum = momentum
