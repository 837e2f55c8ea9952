"""BatchNorm over the batches of all ranks.

torch's own runs only on GPUs, where it makes the host wait three times a layer and splits compiled graphs.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.modules.batchnorm import _BatchNorm
from torch.overrides import TorchFunctionMode

from taskzoo.errors import UserError

AXES = (0, 2, 3)


def _sum_over_ranks(values: Tensor) -> Tensor:
    total = values.clone()
    dist.all_reduce(total)
    return total


class _SumOverRanks(torch.autograd.Function):
    @staticmethod
    def forward(_context: Any, values: Tensor) -> Tensor:
        # A copy, since compiled under torch 2.11 an output that was changed in place gets a wrong gradient.
        return _sum_over_ranks(values).clone()

    @staticmethod
    def backward(_context: Any, *gradients: Tensor) -> Tensor:
        return _sum_over_ranks(gradients[0].contiguous())


def _moments(features: Tensor) -> tuple[Tensor, Tensor]:
    """Return each channel's mean and variance over all ranks."""
    variance, mean = (each.double() for each in torch.var_mean(features, AXES, correction=0))
    mean, square = _SumOverRanks.apply(torch.stack([mean, variance + mean.square()])) / dist.get_world_size()
    return mean.float(), (square - mean.square()).clamp(min=0).float()


def _values_per_channel(features: Tensor) -> int:
    return dist.get_world_size() * features.numel() // features.shape[1]


def _normalise(features: Tensor, mean: Tensor, scale: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    centred = features - mean[:, None, None]
    return torch.addcmul(bias[:, None, None], centred, (scale * weight)[:, None, None])


class _LeanNormalise(torch.autograd.Function):
    """`_normalise` with the gradient through the moments too. It keeps only its input, where autograd would
    keep two float32 copies: four times the memory under mixed precision."""

    @staticmethod
    def forward(
        context: Any, features: Tensor, mean: Tensor, scale: Tensor, weight: Tensor, bias: Tensor
    ) -> Tensor:
        context.save_for_backward(features, mean, scale, weight)
        return _normalise(features, mean, scale, weight, bias).to(features.dtype)

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> tuple[Tensor, None, None, Tensor, Tensor]:
        features, mean, scale, weight = context.saved_tensors
        gradient = gradients[0].float()
        centred = features - mean[:, None, None]
        to_bias = gradient.sum(AXES)
        to_weight = (gradient * centred).sum(AXES) * scale
        sums = _sum_over_ranks(torch.stack([to_bias, to_weight * scale]))
        shift, slope = sums[:, :, None, None] / _values_per_channel(features)
        to_features = (
            torch.addcmul(gradient - shift, centred, slope, value=-1) * (scale * weight)[:, None, None]
        )
        return to_features.to(features.dtype), None, None, to_weight, to_bias


def _shared_batch_norm(
    input: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    weight: Tensor | None,
    bias: Tensor | None,
    momentum: float | Tensor,
    eps: float,
) -> Tensor:
    """Normalise N x C x H x W in training. Assumes that all ranks have batches of one size, as our sampler gives."""
    features = input.float()
    mean, variance = _moments(features.detach() if input.is_cuda else features)
    if running_mean is not None and running_var is not None:
        count = _values_per_channel(input)
        running_mean.lerp_(mean.detach(), momentum)
        running_var.lerp_(variance.detach() * count / max(1, count - 1), momentum)
    scale = torch.rsqrt(variance + eps)
    weight = torch.ones_like(mean) if weight is None else weight
    bias = torch.zeros_like(mean) if bias is None else bias
    if input.is_cuda:  # where memory is scarce
        output: Tensor = _LeanNormalise.apply(input, mean, scale, weight, bias)
        return output
    return _normalise(features, mean, scale, weight, bias).to(input.dtype)


class SharedBatchNorm2d(nn.BatchNorm2d):
    def forward(self, input: Tensor) -> Tensor:
        if not self.training:
            return super().forward(input)
        momentum: float | Tensor = self.momentum or 0.0
        if self.num_batches_tracked is not None:
            self.num_batches_tracked += 1
            momentum = 1 / self.num_batches_tracked if self.momentum is None else momentum
        return _shared_batch_norm(
            input, self.running_mean, self.running_var, self.weight, self.bias, momentum, self.eps
        )


class _SharingStatistics(TorchFunctionMode):
    """Answers `batch_norm` with the shared one, so that a layer keeps whatever else its `forward` does."""

    was_asked = False

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        if func is not functional.batch_norm:
            return func(*args, **(kwargs or {}))
        self.was_asked = True
        return _batch_norm(*args, **(kwargs or {}))


def _batch_norm(
    input: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Tensor:
    if not training:
        return functional.batch_norm(input, running_mean, running_var, weight, bias, False, momentum, eps)
    planes = input if input.ndim == 4 else input.reshape(*input.shape[:2], -1, 1)
    return _shared_batch_norm(planes, running_mean, running_var, weight, bias, momentum, eps).view_as(input)


def _forward_sharing(norm: _BatchNorm, *args: Any, **kwargs: Any) -> Any:
    if not norm.training:
        return type(norm).forward(norm, *args, **kwargs)
    sharing = _SharingStatistics()
    with sharing:
        output = type(norm).forward(norm, *args, **kwargs)
    if not sharing.was_asked:
        raise UserError(
            f"trainer.sync_batchnorm cannot reach {type(norm).__name__}, which does not call batch_norm. "
            "To let each device normalise its own batch, set trainer.sync_batchnorm=false."
        )
    return output


def synchronise_batchnorm(model: nn.Module, accelerator: str) -> None:
    """Share the statistics of every kind of BatchNorm, such as timm's with an activation inside."""
    for parent in list(model.modules()):
        for name, child in parent.named_children():
            if not isinstance(child, _BatchNorm) or isinstance(child, SharedBatchNorm2d | nn.SyncBatchNorm):
                continue
            if type(child) is nn.BatchNorm2d:
                child.__class__ = SharedBatchNorm2d
            elif accelerator == "cuda" and type(child).forward is _BatchNorm.forward:
                # torch's layer also takes batches of unequal size, as those of points or tokens may be.
                setattr(parent, name, nn.SyncBatchNorm.convert_sync_batchnorm(child))
            else:
                # A partial of the layer, not a closure, so that a deep copy runs on its own weights.
                child.forward = partial(_forward_sharing, child)  # type: ignore[method-assign]
