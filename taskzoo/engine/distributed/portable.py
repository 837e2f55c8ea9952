"""The protocol that every strategy meets, so that all of them write and read one kind of checkpoint."""

from collections.abc import Mapping
from typing import Any

import torch
from pytorch_lightning.strategies import Strategy
from torch import Tensor, nn
from torch.optim import Optimizer

from taskzoo.core.checkpoint import Checkpoint, ParameterState, portable_optimizer_state
from taskzoo.core.task import AnyTask
from taskzoo.engine.config.settings import Settings
from taskzoo.engine.distributed.cluster import Cluster
from taskzoo.engine.plan import Plan

#: A group's settings that choose its kernels, and so follow this machine rather than a checkpoint.
KERNEL_SETTINGS = ("fused", "foreach", "capturable", "differentiable")


class PortableStrategy(Strategy):
    """The defaults suit an optimizer that is whole on every rank."""

    @classmethod
    def check(cls, settings: Settings, cluster: Cluster, precision: str) -> None:
        """Refuse a combination that cannot work."""

    @classmethod
    def check_adversarial(cls, settings: Settings) -> None:
        """Refuse a combination that cannot train a discriminator."""

    @classmethod
    def shards_weights(cls, settings: Settings) -> bool:
        return False

    @classmethod
    def for_training(
        cls, task: AnyTask, settings: Settings, plan: Plan, cluster: Cluster
    ) -> "PortableStrategy":
        """Return the strategy that trains `task`."""
        raise NotImplementedError

    def parameter_groups(self) -> list[list[nn.Parameter]]:
        """The model's own parameters in each of the optimizer's groups."""
        return [group["params"] for group in self.optimizers[0].param_groups]

    def gather_states(self) -> dict[nn.Parameter, ParameterState]:
        """Each parameter's whole optimizer state. All ranks call it, and rank zero's answer counts."""
        return dict(self.optimizers[0].state)  # type: ignore[arg-type]

    def restore_states(self, states: Mapping[nn.Parameter, ParameterState]) -> None:
        """Keep this rank's share of these whole states."""
        load_states(self.optimizers[0], states)

    # Checkpoints, in terms of the three methods above.

    def _parameters(self) -> dict[str, nn.Parameter]:
        assert self.lightning_module is not None
        return dict(self.lightning_module.named_parameters())

    def optimizer_state(self, optimizer: Optimizer) -> dict[str, Any]:
        name_of = {parameter: name for name, parameter in self._parameters().items()}
        names = [[name_of[parameter] for parameter in group] for group in self.parameter_groups()]
        states = {name_of[parameter]: state for parameter, state in self.gather_states().items() if state}
        return portable_optimizer_state(optimizer.param_groups, names, states)

    def restore_optimizer(self, checkpoint: Checkpoint) -> None:
        parameters = self._parameters()
        trained = [name for name, each in parameters.items() if each.requires_grad]
        self.restore_states(
            {parameters[name]: state for name, state in checkpoint.optimizer_states(trained).items()}
        )

    def restore_group_settings(self, saved: list[dict[str, Any]]) -> None:
        """Give each group the rate, momentum and the like that a scheduler or a callback had left it with."""
        for group, settings in zip(self.optimizers[0].param_groups, saved, strict=True):
            group.update({key: value for key, value in settings.items() if key not in KERNEL_SETTINGS})


def is_elementwise(value: object) -> bool:
    return isinstance(value, Tensor) and value.ndim > 0


def load_states(optimizer: Optimizer, states: Mapping[Any, ParameterState]) -> None:
    """Give each of the optimizer's parameters its state, and leave the groups' settings as they are."""
    parameters = [each for group in optimizer.param_groups for each in group["params"]]
    own = {
        index: {key: _laid_out_like(value, parameter) for key, value in states[parameter].items()}
        for index, parameter in enumerate(parameters)
        if parameter in states
    }
    optimizer.load_state_dict({"state": own, "param_groups": optimizer.state_dict()["param_groups"]})


def _laid_out_like(value: Any, parameter: Tensor) -> Any:
    # Fused kernels walk a parameter and its state by memory address.
    if is_elementwise(value) and value.shape == parameter.shape:
        return torch.empty_like(parameter).copy_(value)
    return value.clone() if isinstance(value, Tensor) else value
