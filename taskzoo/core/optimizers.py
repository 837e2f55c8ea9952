"""Lookahead and Ranger, around torch's optimizers. All state is per parameter, so they shard and resume alike."""

from collections.abc import Callable, Sequence
from typing import Any, ClassVar

import torch
from torch.optim import Adam, Optimizer, RAdam
from torch.optim.optimizer import ParamsT

from taskzoo.errors import UserError, check_at_least


class _SlowWeights(Optimizer):
    """Every `k` steps, slow weights move `alpha` of the way to the fast ones and then replace them."""

    def __init__(self, params: ParamsT, betas: Sequence[float], k: int, alpha: float, **fast: Any) -> None:
        for key in ("lr", "eps", "weight_decay"):
            check_at_least(f"optimizer.{key}", fast[key], 0)
        if len(betas) != 2 or not all(0 <= beta < 1 for beta in betas):
            raise UserError(f"optimizer.betas={list(betas)} must be two numbers from 0 up to, but not, 1.")
        if not isinstance(k, int) or k < 1:
            raise UserError(f"optimizer.k={k} must be a whole number of steps, at least 1.")
        if not 0 < alpha <= 1:
            raise UserError(f"optimizer.alpha={alpha} must be above 0 and at most 1.")
        super().__init__(params, **fast, betas=(float(betas[0]), float(betas[1])))  # type: ignore[call-arg]
        for settings in (self.defaults, *self.param_groups):
            settings.setdefault("k", k)
            settings.setdefault("alpha", alpha)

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
        params, lr, betas, eps, weight_decay: as for `torch.optim.Adam`.
        k: the steps between two updates of the slow weights.
        alpha: how far the slow weights move towards the fast ones.
    """

    #: Whether the update depends on each parameter's shape, which flat partitions do not keep.
    needs_shapes: ClassVar[bool] = False

    def __init__(
        self,
        params: ParamsT,
        lr: float = 1e-3,
        betas: Sequence[float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0.0,
        k: int = 5,
        alpha: float = 0.5,
    ) -> None:
        super().__init__(params, betas, k, alpha, lr=lr, eps=eps, weight_decay=weight_decay)


class Ranger(_SlowWeights, RAdam):
    """RAdam (Liu et al., 2020) with slow weights, gradient centralisation and decoupled weight decay.

    Args:
        params, lr, betas, eps, weight_decay: as for `torch.optim.RAdam`.
        k, alpha: as for `Lookahead`.
    """

    needs_shapes: ClassVar[bool] = True

    def __init__(
        self,
        params: ParamsT,
        lr: float = 1e-3,
        betas: Sequence[float] = (0.95, 0.999),
        eps: float = 1e-5,
        weight_decay: float = 0.0,
        k: int = 6,
        alpha: float = 0.5,
    ) -> None:
        super().__init__(
            params, betas, k, alpha, lr=lr, eps=eps, weight_decay=weight_decay, decoupled_weight_decay=True
        )

    def _adjust_gradients(self, gradients: list[torch.Tensor]) -> None:
        for gradient in gradients:
            if gradient.ndim > 1:
                gradient.sub_(gradient.mean(tuple(range(1, gradient.ndim)), keepdim=True))
