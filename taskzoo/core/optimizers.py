"""Lookahead and Ranger. All state is per parameter, so they shard and resume like Adam."""

import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.optim.optimizer import Optimizer, ParamsT

from taskzoo.errors import UserError, check_at_least


class Lookahead(Optimizer):
    """Adam on fast weights. Every `k` steps slow weights move `alpha` of the way there and replace them.

    Zhang et al., "Lookahead Optimizer: k steps forward, 1 step back" (2019).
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
        for key, value in (("lr", lr), ("eps", eps), ("weight_decay", weight_decay)):
            check_at_least(f"optimizer.{key}", value, 0)
        if len(betas) != 2 or not all(0 <= beta < 1 for beta in betas):
            raise UserError(f"optimizer.betas={list(betas)} must be two numbers from 0 up to, but not, 1.")
        if not isinstance(k, int) or k < 1:
            raise UserError(f"optimizer.k={k} must be a whole number of steps, at least 1.")
        if not 0 < alpha <= 1:
            raise UserError(f"optimizer.alpha={alpha} must be above 0 and at most 1.")
        adam = {"lr": lr, "betas": tuple(betas), "eps": eps, "weight_decay": weight_decay}
        super().__init__(params, adam | {"k": k, "alpha": alpha})

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        with torch.enable_grad():
            loss = None if closure is None else closure()
        with torch.no_grad():
            for group in self.param_groups:
                by_step: dict[int, list[Tensor]] = defaultdict(list)
                for parameter in group["params"]:
                    if parameter.grad is not None:
                        by_step[self._advance(parameter)].append(parameter)
                for step, parameters in by_step.items():
                    # A GPU wants few launches; a CPU wants each tensor to stay in its cache.
                    for chunk in [[each] for each in parameters] if parameters[0].is_cpu else [parameters]:
                        self._update(chunk, group, step)
        return loss

    def _advance(self, parameter: Tensor) -> int:
        state = self.state[parameter]
        if not state:
            state["step"] = torch.zeros((), device="cpu")
            state["exp_avg"], state["exp_avg_sq"] = torch.zeros_like(parameter), torch.zeros_like(parameter)
            state["slow"] = parameter.detach().clone()
        state["step"] += 1
        return int(state["step"])

    def _update(self, parameters: list[Tensor], group: dict[str, Any], step: int) -> None:
        gradients = [each.grad for each in parameters if each.grad is not None]
        self._fast_step(parameters, gradients, group, step)
        if step % group["k"] == 0:
            slow = [self.state[each]["slow"] for each in parameters]
            torch._foreach_lerp_(slow, parameters, group["alpha"])
            torch._foreach_copy_(parameters, slow)

    def _moments(
        self, parameters: list[Tensor], gradients: list[Tensor], betas: Sequence[float]
    ) -> tuple[list[Tensor], list[Tensor]]:
        means = [self.state[each]["exp_avg"] for each in parameters]
        squares = [self.state[each]["exp_avg_sq"] for each in parameters]
        torch._foreach_lerp_(means, gradients, 1 - betas[0])
        torch._foreach_mul_(squares, betas[1])
        torch._foreach_addcmul_(squares, gradients, gradients, 1 - betas[1])
        return means, squares

    def _fast_step(
        self, parameters: list[Tensor], gradients: list[Tensor], group: dict[str, Any], step: int
    ) -> None:
        beta1, beta2 = group["betas"]
        if group["weight_decay"]:
            gradients = list(torch._foreach_add(gradients, parameters, alpha=group["weight_decay"]))
        means, squares = self._moments(parameters, gradients, group["betas"])
        correction = math.sqrt(1 - beta2**step)
        roots = torch._foreach_sqrt(squares)
        torch._foreach_add_(roots, group["eps"] * correction)
        torch._foreach_addcdiv_(parameters, means, roots, -group["lr"] * correction / (1 - beta1**step))


class Ranger(Lookahead):
    """Lookahead around RAdam (Liu et al., 2020), with gradient centralisation and decoupled weight decay."""

    needs_shapes = True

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
        super().__init__(params, lr, betas, eps, weight_decay, k, alpha)

    def _fast_step(
        self, parameters: list[Tensor], gradients: list[Tensor], group: dict[str, Any], step: int
    ) -> None:
        beta1, beta2 = group["betas"]
        for gradient in gradients:
            if gradient.ndim > 1:
                gradient.sub_(gradient.mean(tuple(range(1, gradient.ndim)), keepdim=True))
        if group["weight_decay"]:
            torch._foreach_mul_(parameters, 1 - group["lr"] * group["weight_decay"])
        means, squares = self._moments(parameters, gradients, group["betas"])
        rate = group["lr"] / (1 - beta1**step)
        limit = 2 / (1 - beta2) - 1
        length = limit - 2 * step * beta2**step / (1 - beta2**step)
        if length <= 5:  # too few steps to trust the variance: plain momentum
            torch._foreach_add_(parameters, means, alpha=-rate)
            return
        rectifier = (length - 4) * (length - 2) * limit / ((limit - 4) * (limit - 2) * length)
        roots = torch._foreach_sqrt(squares)
        torch._foreach_add_(roots, group["eps"])
        torch._foreach_addcdiv_(parameters, means, roots, -rate * math.sqrt(rectifier * (1 - beta2**step)))
