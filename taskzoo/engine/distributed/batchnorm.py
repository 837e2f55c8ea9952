"""BatchNorm over the batches of all ranks.

torch's own runs only on GPUs, where it makes the host wait three times a layer and splits compiled graphs.
"""

import logging
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

log = logging.getLogger(__name__)

AXES = (0, 2, 3)


def _sum_over_ranks(values: Tensor) -> Tensor:
    total = values.clone()
    dist.all_reduce(total)
    return total


class _SumOverRanks(torch.autograd.Function):
    @staticmethod
    def forward(_context: Any, values: Tensor) -> Tensor:
        return _sum_over_ranks(values)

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


class SharedBatchNorm2d(nn.BatchNorm2d):
    """Assumes that all ranks have batches of one size, as our sampler gives them."""

    def forward(self, input: Tensor) -> Tensor:
        if not self.training:
            return super().forward(input)
        features = input.float()
        mean, variance = _moments(features.detach() if input.is_cuda else features)
        self._track(mean.detach(), variance.detach(), _values_per_channel(input))
        scale = torch.rsqrt(variance + self.eps)
        affine = (self.weight, self.bias) if self.affine else (torch.ones_like(mean), torch.zeros_like(mean))
        if input.is_cuda:  # where memory is scarce
            output: Tensor = _LeanNormalise.apply(input, mean, scale, *affine)
            return output
        return _normalise(features, mean, scale, *affine).to(input.dtype)

    def _track(self, mean: Tensor, variance: Tensor, count: int) -> None:
        if self.running_mean is None or self.running_var is None or self.num_batches_tracked is None:
            return
        self.num_batches_tracked += 1
        momentum = 1 / self.num_batches_tracked if self.momentum is None else self.momentum
        self.running_mean.lerp_(mean, momentum)
        self.running_var.lerp_(variance * count / max(1, count - 1), momentum)


def synchronise_batchnorm(model: nn.Module, accelerator: str) -> None:
    """Share the statistics of every `BatchNorm2d`. On GPUs, torch's own layer takes the other plain kinds."""
    for module in model.modules():
        if type(module) is nn.BatchNorm2d:
            module.__class__ = SharedBatchNorm2d
    for parent in list(model.modules()) if accelerator == "cuda" else ():
        for name, child in parent.named_children():
            # Converting a layer with a forward of its own would drop that, such as the activation in timm's.
            if isinstance(child, _BatchNorm) and type(child).forward is _BatchNorm.forward:
                setattr(parent, name, nn.SyncBatchNorm.convert_sync_batchnorm(child))
    unshared = {
        type(each).__name__
        for each in model.modules()
        if isinstance(each, _BatchNorm) and not isinstance(each, SharedBatchNorm2d | nn.SyncBatchNorm)
    }
    if unshared:
        log.warning(
            "trainer.sync_batchnorm does not reach %s, so there each device normalises its own batch. "
            "Keep data.batch_size large enough for that.",
            ", ".join(sorted(unshared)),
        )
