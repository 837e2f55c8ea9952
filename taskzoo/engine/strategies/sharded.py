"""DDP with the optimizer's state divided among the ranks."""

from collections.abc import Iterable
from typing import Any

import torch
from pytorch_lightning.strategies import DDPStrategy
from torch import nn

from taskzoo.core.trainable import OptimizerFactory
from taskzoo.engine.cluster import Cluster


def sharded(make_optimizer: OptimizerFactory) -> OptimizerFactory:
    def make_local(groups: Any, **_defaults: Any) -> torch.optim.Optimizer:
        return make_optimizer(groups)

    def make(parameters: Iterable[nn.Parameter]) -> torch.optim.Optimizer:
        from torch.distributed.optim import ZeroRedundancyOptimizer

        defaults, local = make_optimizer([nn.Parameter(torch.zeros(1))]).defaults, make_local
        return ZeroRedundancyOptimizer(list(parameters), local, **defaults)  # type: ignore[arg-type]

    return make


class ShardedDDP(DDPStrategy):
    def __init__(self, cluster: Cluster, **arguments: Any) -> None:
        super().__init__(**arguments)
        self._cluster = cluster

    def optimizer_state(self, optimizer: Any) -> dict[str, Any]:
        """torch's own consolidation converts the state byte by byte in Python, and on the GPU."""
        (group,) = optimizer.param_groups
        own = {
            index: {key: value.cpu() if torch.is_tensor(value) else value for key, value in state.items()}
            for index, parameter in enumerate(group["params"])
            if (state := optimizer.optim.state.get(parameter))
        }
        states = {index: state for part in self._cluster.collect(own) for index, state in part.items()}
        return {"state": states, "param_groups": [group | {"params": list(range(len(group["params"])))}]}
