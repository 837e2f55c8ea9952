"""Muon: orthogonalised momentum for matrices and kernels, and AdamW for the other parameters.

torch's own takes only matrices, works on one at a time, and always in bfloat16, which most CPUs are very slow at.
"""

import math
from collections import defaultdict
from collections.abc import Callable
from typing import Annotated, Any, ClassVar

import torch
from pydantic import Field
from torch import Tensor
from torch.optim import AdamW
from torch.optim.optimizer import ParamsT

from taskzoo.core.bounds import BelowOne, Betas, Epsilon, LearningRate, WeightDecay, bounded
from taskzoo.core.optimizers import add_settings

#: Of the odd polynomial that pushes all singular values towards 1, from Jordan et al., "Muon" (2024).
COEFFICIENTS = (3.4445, -4.7750, 2.0315)
SMALLEST_NORM = 1e-7


def orthogonalise(matrices: Tensor, iterations: int) -> Tensor:
    """Bring the singular values of a stack of matrices near 1, by Newton-Schulz iterations."""
    is_tall = matrices.shape[1] > matrices.shape[2]
    x = matrices.mT if is_tall else matrices
    x = x / torch.linalg.matrix_norm(x, keepdim=True).clamp(min=SMALLEST_NORM)
    linear, cubic, quintic = COEFFICIENTS
    for _ in range(iterations):
        gram = x @ x.mT
        x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=cubic, alpha=quintic), x, beta=linear)
    return x.mT if is_tall else x


def _shorter_side(parameter: Tensor) -> int:
    return min(len(parameter), math.prod(parameter.shape[1:])) if parameter.ndim > 1 else 1


class Muon(AdamW):
    """Orthogonalised momentum for matrices, and AdamW for the rest. A kernel has a row for each output channel.

    Args:
        params: the parameters, or their groups.
        lr: the learning rate. That of the recipe's Adam is a good start.
        betas, eps: AdamW's, for biases, norms and thin matrices.
        weight_decay: decoupled, and for all parameters.
        momentum: the matrices' Nesterov momentum.
        scale: the root mean square of a matrix's update, as a share of `lr`. AdamW's is about 0.2 to 0.4.
        iterations: Newton-Schulz steps.
        min_side: a matrix with fewer rows or columns is thin, and goes to AdamW. Layers that read or write an image
            are thin, as are tables of attention biases.
    """

    #: The update depends on each parameter's shape, which flat partitions do not keep.
    needs_shapes: ClassVar[bool] = True

    @bounded("optimizer")
    def __init__(
        self,
        params: ParamsT,
        lr: LearningRate = 1e-3,
        betas: Betas = (0.9, 0.999),
        eps: Epsilon = 1e-8,
        weight_decay: WeightDecay = 0.0,
        momentum: BelowOne = 0.9,
        scale: Annotated[float, Field(gt=0, le=100)] = 0.6,
        iterations: Annotated[int, Field(ge=1, le=50)] = 5,
        min_side: Annotated[int, Field(ge=2, le=65536)] = 16,
    ) -> None:
        super().__init__(params, lr, (float(betas[0]), float(betas[1])), eps, weight_decay, fused=True)
        add_settings(self, momentum=momentum, scale=scale, iterations=iterations, min_side=min_side)

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        with torch.enable_grad():
            loss = None if closure is None else closure()
        gradients: dict[Tensor, Tensor] = {}
        with torch.no_grad():
            for group in self.param_groups:
                alike = defaultdict(list)
                for each in group["params"]:
                    if each.grad is not None and _shorter_side(each) >= group["min_side"]:
                        alike[each.shape, each.dtype].append(each)
                        gradients[each] = each.grad
                for matrices in alike.values():
                    self._step_matrices(matrices, group)
        for parameter in gradients:  # AdamW passes over those without a gradient
            parameter.grad = None
        super().step()
        for parameter, gradient in gradients.items():
            parameter.grad = gradient
        return loss

    def _step_matrices(self, parameters: list[Any], group: dict[str, Any]) -> None:
        """Update equally shaped parameters as one stack, so that the kernels launched do not grow with their count."""
        for parameter in parameters:
            if not self.state[parameter]:
                # AdamW looks for a step in every state that it loads.
                self.state[parameter] = {
                    "step": torch.zeros(()),
                    "momentum_buffer": torch.zeros_like(parameter),
                }
        buffers = [self.state[each]["momentum_buffer"] for each in parameters]
        gradients = torch.stack([each.grad for each in parameters])
        earlier = torch.stack(buffers)
        # As for fused AdamW, a loss scaler or the engine may say on the device that this step is to be skipped.
        if (loss_scale := getattr(self, "grad_scale", None)) is not None:
            gradients = gradients / loss_scale
        momenta = earlier.lerp(gradients, 1 - group["momentum"])
        directions = gradients.lerp(momenta, group["momentum"]).flatten(2)
        updates = orthogonalise(directions, group["iterations"]).reshape(gradients.shape)
        updates = updates * (group["scale"] * math.sqrt(max(directions.shape[1:])))
        if group["weight_decay"]:
            updates.add_(torch.stack(parameters), alpha=group["weight_decay"])
        if (found_inf := getattr(self, "found_inf", None)) is not None:
            momenta = torch.where(found_inf > 0, earlier, momenta)
            updates = torch.where(found_inf > 0, 0, updates)
        torch._foreach_copy_(buffers, momenta.unbind())
        torch._foreach_add_(parameters, updates.unbind(), alpha=-group["lr"])
