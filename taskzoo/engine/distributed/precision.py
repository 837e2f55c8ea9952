"""Autocast, loss scaling, clipping and the skipping of non-finite steps, for all but DeepSpeed."""

from collections.abc import Callable, Generator, Iterable
from contextlib import contextmanager
from typing import Any

import torch
from pytorch_lightning.plugins.precision import Precision
from torch import Tensor

from taskzoo.core.checkpoint import Checkpoint
from taskzoo.core.task import AnyTask
from taskzoo.engine.hardware import DTYPES
from taskzoo.engine.lightning_compat import run_hooks_before_step


class GuardedPrecision(Precision):
    """Unlike Lightning's MixedPrecision, it clips under a fused optimizer and runs real fp16 on a CPU."""

    def __init__(
        self,
        precision: str,
        accelerator: str,
        clip: float | None,
        clip_by: str = "norm",
        sums_at_once: bool = False,
    ) -> None:
        self.sums_at_once = sums_at_once
        self.dtype = DTYPES[precision]
        self.device_type = accelerator
        self.clip = clip
        self.clip_by = clip_by
        self.scaler = torch.amp.GradScaler(accelerator) if precision == "16" else None

    @contextmanager
    def train_step_context(self) -> Generator[None, None, None]:
        with torch.autocast(self.device_type, self.dtype, enabled=self.dtype != torch.float32):
            yield

    def pre_backward(self, tensor: Tensor, module: Any) -> Tensor:
        return super().pre_backward(self.scaler.scale(tensor) if self.scaler else tensor, module)

    def backward(self, tensor: Tensor, model: Any, *args: Any, **kwargs: Any) -> None:
        with summed_at_once(model.parameters() if self.sums_at_once else ()):
            super().backward(tensor, model, *args, **kwargs)

    def optimizer_step(  # type: ignore[override]
        self, optimizer: Any, model: AnyTask, closure: Callable[[], Any], **kwargs: Any
    ) -> Any:
        loss = closure()
        if self.scaler:
            self.scaler.unscale_(optimizer)
        run_hooks_before_step(self, model, optimizer)
        discriminator = model.adversary.parameters() if model.adversary else ()
        model.gradient_norm = step_if_finite(optimizer, self.clip, self.clip_by, discriminator)
        if self.scaler:
            self.scaler.update()
        return loss

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        if self.scaler:
            Checkpoint(checkpoint).store_loss_scaler(self.scaler.state_dict())

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        if self.scaler and (saved := Checkpoint(checkpoint).loss_scaler):
            self.scaler.load_state_dict(saved)


@contextmanager
def summed_at_once(parameters: Iterable[Tensor]) -> Generator[None, None, None]:
    """Add a backward pass to the earlier gradients in one launch, where autograd takes one for each parameter."""
    earlier = {each: each.grad for each in parameters if each.grad is not None}
    for parameter in earlier:
        parameter.grad = None
    yield
    new = {each: each.grad for each in earlier if each.grad is not None}
    if new:
        torch._foreach_add_([earlier[each] for each in new], list(new.values()))
    for parameter, total in earlier.items():
        parameter.grad = total


def step_if_finite(
    optimizer: Any, clip: float | None, clip_by: str = "norm", discriminator: Iterable[Tensor] = ()
) -> Tensor:
    """Clip and step, unless a gradient is not finite. Returns the norm before clipping.

    The parameters of a `discriminator` are clipped by themselves, and count in the norm only if they spoil it.
    """
    apart = dict.fromkeys(each for each in discriminator if each.grad is not None)
    parameters = [
        each for group in optimizer.param_groups for each in group["params"] if each.grad is not None
    ]
    norm = _clip([each for each in parameters if each not in apart], clip, clip_by)
    if apart:
        norm = norm + 0 * _clip(list(apart), clip, clip_by)
    local = getattr(optimizer, "optim", optimizer)  # a sharded optimizer wraps this rank's own
    if _skips_on_device(local):
        local.found_inf = (~norm.isfinite()).float()
        optimizer.step()
    elif norm.isfinite():
        optimizer.step()
    return norm


def _clip(parameters: list[Any], clip: float | None, clip_by: str) -> Tensor:
    """Return the norm that the gradients had."""
    # In memory order: the norm of a channels-last tensor is several times slower otherwise.
    norm = torch.nn.utils.get_total_norm([_flat(each.grad) for each in parameters])
    if clip and clip_by == "value":
        torch.nn.utils.clip_grad_value_(parameters, clip)
    elif clip:
        torch.nn.utils.clip_grads_with_norm_(parameters, clip, norm)
    return norm


def _skips_on_device(optimizer: Any) -> bool:
    """Whether a fused kernel can skip the step, so that the host need not wait to learn the norm."""
    # Fused SGD would keep uninitialised momentum after a skipped first step.
    fused = getattr(optimizer, "_step_supports_amp_scaling", False)
    return fused and not isinstance(optimizer, torch.optim.SGD)


def _flat(tensor: Tensor) -> Tensor:
    is_channels_last = tensor.ndim == 4 and tensor.is_contiguous(memory_format=torch.channels_last)
    return tensor.permute(0, 2, 3, 1) if is_channels_last else tensor
