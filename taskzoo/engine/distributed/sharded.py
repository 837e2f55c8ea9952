"""DDP with the optimizer's state divided among the ranks."""

from collections.abc import Mapping
from typing import Any

import torch
from pytorch_lightning import Trainer
from torch import nn

from taskzoo.core.checkpoint import ParameterState
from taskzoo.core.parameters import OptimizerFactory
from taskzoo.engine.distributed.ddp import DataParallel
from taskzoo.engine.distributed.portable import load_states
from taskzoo.errors import UserError


class ShardedDDP(DataParallel):
    """`strategy=ddp_sharded`."""

    def sharded_optimizer(self, make: OptimizerFactory, parameters: list[Any]) -> torch.optim.Optimizer:
        from torch.distributed.optim import ZeroRedundancyOptimizer  # slow to import

        def make_local(groups: list[Any], **_defaults: Any) -> torch.optim.Optimizer:
            return make(groups)

        defaults = make([nn.Parameter(torch.zeros(2, 2))]).defaults
        return ZeroRedundancyOptimizer(parameters, make_local, **defaults)  # type: ignore[arg-type]

    def setup_optimizers(self, trainer: Trainer) -> None:
        super().setup_optimizers(trainer)
        if not hasattr(self.optimizers[0], "optim"):
            raise UserError(
                "strategy=ddp_sharded cannot shard an optimizer that the task's configure_optimizers builds by "
                "itself. Build it with self.optimization.make_optimizer(parameters), or use strategy=ddp."
            )

    @property
    def _local(self) -> torch.optim.Optimizer:
        local: torch.optim.Optimizer = self.optimizers[0].optim  # type: ignore[attr-defined]
        return local

    def gather_states(self) -> dict[nn.Parameter, ParameterState]:
        # Not torch's own consolidation, which converts the state byte by byte in Python, and on the GPU.
        parameters = [each for group in self.parameter_groups() for each in group]
        own = {
            index: {key: value.cpu() if torch.is_tensor(value) else value for key, value in state.items()}
            for index, parameter in enumerate(parameters)
            if (state := self._local.state.get(parameter))
        }
        return {
            parameters[index]: state for part in self.cluster.collect(own) for index, state in part.items()
        }

    def restore_states(self, states: Mapping[nn.Parameter, ParameterState]) -> None:
        load_states(self._local, states)
