"""Autocast and loss scaling around the step of `core/step/`, for all but DeepSpeed."""

from collections.abc import Callable, Generator
from contextlib import contextmanager
from typing import Any

import torch
from pytorch_lightning.plugins.precision import Precision
from torch import Tensor

from taskzoo.core.checkpoint import Checkpoint
from taskzoo.core.step.gradients import summed_at_once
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
        model.stepper.update(optimizer, self.clip, self.clip_by)
        if self.scaler:
            self.scaler.update()
        return loss

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        if self.scaler:
            Checkpoint(checkpoint).store_loss_scaler(self.scaler.state_dict())

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        if self.scaler and (saved := Checkpoint(checkpoint).loss_scaler):
            self.scaler.load_state_dict(saved)
