"""BatchNorm over the batches of all ranks. torch's own runs only on GPUs."""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn


class _SumOverRanks(torch.autograd.Function):
    @staticmethod
    def forward(_context: Any, values: Tensor) -> Tensor:
        total = values.clone()
        dist.all_reduce(total)
        return total

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> Tensor:
        return _SumOverRanks.forward(context, gradients[0].contiguous())


class SharedBatchNorm2d(nn.BatchNorm2d):
    """Assumes that all ranks have batches of one size, as our sampler gives them."""

    def forward(self, input: Tensor) -> Tensor:
        if not self.training:
            return super().forward(input)
        features = input.float()
        ranks = dist.get_world_size()
        variance, mean = (each.double() for each in torch.var_mean(features, (0, 2, 3), correction=0))
        mean, square = _SumOverRanks.apply(torch.stack([mean, variance + mean.square()])) / ranks
        mean, variance = mean.float(), (square - mean.square()).clamp(min=0).float()
        self._track(mean.detach(), variance.detach(), ranks * input.numel() // input.shape[1])
        scale = torch.rsqrt(variance + self.eps)
        centred: Tensor = features - mean[:, None, None]
        if not self.affine:
            return (centred * scale[:, None, None]).to(input.dtype)
        return torch.addcmul(self.bias[:, None, None], centred, (scale * self.weight)[:, None, None]).to(
            input.dtype
        )

    def _track(self, mean: Tensor, variance: Tensor, count: int) -> None:
        if self.running_mean is None or self.running_var is None or self.num_batches_tracked is None:
            return
        self.num_batches_tracked += 1
        momentum = 1 / int(self.num_batches_tracked) if self.momentum is None else self.momentum
        self.running_mean.lerp_(mean, momentum)
        self.running_var.lerp_(variance * count / max(1, count - 1), momentum)


def synchronise_batchnorm(model: nn.Module, accelerator: str) -> None:
    if accelerator == "cuda":
        nn.SyncBatchNorm.convert_sync_batchnorm(model)
        return
    for module in model.modules():
        if type(module) is nn.BatchNorm2d:
            module.__class__ = SharedBatchNorm2d
