"""Lookahead and Ranger, around torch's optimizers. All state is per parameter, so they shard and resume alike."""

from collections.abc import Callable, Sequence
from typing import Annotated, Any, ClassVar

import torch
from pydantic import Field
from torch.optim import Adam, Optimizer, RAdam
from torch.optim.optimizer import ParamsT

from taskzoo.core.bounds import Betas, Epsilon, LearningRate, WeightDecay, bounded

SlowPeriod = Annotated[int, Field(ge=1, le=10_000)]
SlowShare = Annotated[float, Field(gt=0, le=1)]


def add_settings(optimizer: Optimizer, **settings: Any) -> None:
    """Give every parameter group these settings besides torch's, unless it has its own."""
    for group in (optimizer.defaults, *optimizer.param_groups):
        for name, value in settings.items():
            group.setdefault(name, value)


class _SlowWeights(Optimizer):
    """Every `k` steps, slow weights move `alpha` of the way to the fast ones and then replace them."""

    def __init__(self, params: ParamsT, betas: Sequence[float], k: int, alpha: float, **fast: Any) -> None:
        super().__init__(params, **fast, betas=(float(betas[0]), float(betas[1])))  # type: ignore[call-arg]
        add_settings(self, k=k, alpha=alpha)

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        with torch.enable_grad():
            loss = None if closure is None else closure()
        stepped = [
            (each, group) for group in self.param_groups for each in group["params"] if each.grad is not None
        ]
        # torch sets up a parameter's state only while it is empty, so the slow copy goes in afterwards.
        starts = {each: each.detach().clone() for each, _ in stepped if not self.state[each]}
        with torch.no_grad():
            self._adjust_gradients([each.grad for each, _ in stepped])
            super().step()
            for parameter, group in stepped:
                state = self.state[parameter]
                if parameter in starts:
                    state["slow"] = starts[parameter]
                if int(state["step"]) % group["k"] == 0:
                    parameter.copy_(state["slow"].lerp_(parameter, group["alpha"]))
        return loss

    def _adjust_gradients(self, gradients: list[torch.Tensor]) -> None:
        pass


class Lookahead(_SlowWeights, Adam):
    """Adam with slow weights: Zhang et al., "Lookahead Optimizer: k steps forward, 1 step back" (2019).

    Args:
        params: the parameters, or their groups.
        lr: the learning rate.
        betas, eps, weight_decay: as for `torch.optim.Adam`.
        k: the steps between two updates of the slow weights.
        alpha: how far the slow weights move towards the fast ones.
    """

    #: Whether the update depends on each parameter's shape, which flat partitions do not keep.
    needs_shapes: ClassVar[bool] = False

    @bounded("optimizer")
    def __init__(
        self,
        params: ParamsT,
        lr: LearningRate = 1e-3,
        betas: Betas = (0.9, 0.999),
        eps: Epsilon = 1e-8,
        weight_decay: WeightDecay = 0.0,
        k: SlowPeriod = 5,
        alpha: SlowShare = 0.5,
    ) -> None:
        super().__init__(params, betas, k, alpha, lr=lr, eps=eps, weight_decay=weight_decay)


class Ranger(_SlowWeights, RAdam):
    """RAdam (Liu et al., 2020) with slow weights, gradient centralisation and decoupled weight decay.

    Args:
        params: the parameters, or their groups.
        lr: the learning rate.
        betas, eps, weight_decay: as for `torch.optim.RAdam`.
        k: the steps between two updates of the slow weights.
        alpha: how far the slow weights move towards the fast ones.
    """

    needs_shapes: ClassVar[bool] = True

    @bounded("optimizer")
    def __init__(
        self,
        params: ParamsT,
        lr: LearningRate = 1e-3,
        betas: Betas = (0.95, 0.999),
        eps: Epsilon = 1e-5,
        weight_decay: WeightDecay = 0.0,
        k: SlowPeriod = 6,
        alpha: SlowShare = 0.5,
    ) -> None:
        super().__init__(
            params, betas, k, alpha, lr=lr, eps=eps, weight_decay=weight_decay, decoupled_weight_decay=True
        )

    def _adjust_gradients(self, gradients: list[torch.Tensor]) -> None:
        for gradient in gradients:
            if gradient.ndim > 1:
                gradient.sub_(gradient.mean(tuple(range(1, gradient.ndim)), keepdim=True))
