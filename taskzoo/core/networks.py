"""The networks that a task holds: its model, the model's moving average, and frozen helpers."""

import copy
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, ClassVar, Generic, Self

import torch
from pytorch_lightning import LightningModule
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only
from typing_extensions import TypeVar

from taskzoo.core.kernels import inference_kernels
from taskzoo.core.protocols import HasPretrainedParts, offers, require
from taskzoo.errors import UserError

ModelT = TypeVar("ModelT", bound=nn.Module, default=nn.Module)
FrozenT = TypeVar("FrozenT", bound=nn.Module)
ResultT = TypeVar("ResultT")


class NetworkOwner(LightningModule, Generic[ModelT]):
    """Keeps each of a task's networks on the right device, in the right mode and precision."""

    #: The Protocol that every model of this task must meet. It is checked when the task is built.
    model_protocol: ClassVar[Any] = None

    def __init__(self, model: ModelT, ema_decay: float | None = None, ema_warmup: bool = True) -> None:
        super().__init__()
        if self.model_protocol is not None:
            require(model, self.model_protocol, f"the task {type(self).__name__}")
        if ema_decay is not None and not 0 <= ema_decay < 1:
            raise UserError(f"task.ema_decay={ema_decay} must be below 1, such as 0.999; null turns it off.")
        self._frozen: list[nn.Module] = []
        self._stages_loaded: set[str] = set()
        #: Whether the model has its starting values, or saved ones.
        self.model_started = False
        self.model = model
        self.ema_decay = ema_decay
        self.ema_warmup = ema_warmup
        self.ema: ModelT | None = None
        self.restart_average()
        self.inference_dtype = torch.float32
        #: Set by a strategy that shards weights. It returns a whole copy of a network.
        self.gather_network: Callable[[ModelT], ModelT] | None = None
        self._gathered: list[ModelT] = []  # a list, so that the copy does not become a submodule

    @property
    def network(self) -> ModelT:
        """The model in training; otherwise its EMA, if there is one."""
        if self.training:
            return self.model
        if self._gathered:
            return self._gathered[0]
        return self.model if self.ema is None else self.ema

    def load_frozen(self, stage: str) -> None:
        """Load what `stage` (fit, validate or predict) needs, as `self.x = self.keep_frozen(network)`."""

    def keep_frozen(self, network: FrozenT) -> FrozenT:
        """Keep `network` on this task's device and in eval mode, out of the optimizer and checkpoints."""
        self._frozen.append(network.requires_grad_(False).eval().to(self.device))
        return network

    @property
    def frozen_networks(self) -> tuple[nn.Module, ...]:
        return tuple(self._frozen)

    def initialise_model(self) -> None:
        """Give `self.model` its starting values. It follows `load_frozen("fit")`; a resumed run skips it."""

    def load_for(self, stage: str) -> None:
        """Call `load_frozen`, once per stage."""
        if stage not in self._stages_loaded:
            self.load_frozen(stage)
            self._stages_loaded.add(stage)

    def start_model(self, is_fine_tuning: bool = False) -> None:
        """Give the model its starting values, unless that is done or saved weights have been loaded.

        Fine-tuning replaces the pretrained parts, so it does without their download.
        """
        if not self.model_started:
            self.model_started = True
            if not is_fine_tuning and offers(self.model, HasPretrainedParts):
                self.model.load_pretrained()
            self.initialise_model()
            self.restart_average()

    def restart_average(self) -> None:
        """Make the EMA, if there is one, equal to the model."""
        if self.ema_decay:
            self.ema = copy.deepcopy(self.model).requires_grad_(False).eval()

    def setup(self, stage: str) -> None:
        if stage == "fit":
            self.load_for("fit")
            self.start_model()
        self.load_for("predict" if stage == "predict" else "validate")

    def _load_from_state_dict(self, *args: Any, **kwargs: Any) -> None:
        self.model_started = True
        super()._load_from_state_dict(*args, **kwargs)

    # Frozen networks are not submodules, so no strategy shards, broadcasts, casts or saves them.

    def __setattr__(self, name: str, value: Any) -> None:
        if isinstance(value, nn.Module) and any(value is each for each in self.__dict__.get("_frozen", ())):
            object.__setattr__(self, name, value)
        else:
            super().__setattr__(name, value)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        for network in self._frozen:
            network._apply(fn)
        super()._apply(fn, recurse)  # type: ignore[no-untyped-call]
        return self

    def train(self, mode: bool = True) -> Self:
        super().train(mode)
        if self.ema is not None:
            self.ema.eval()
        return self

    def transfer_batch_to_device(self, batch: Any, device: torch.device, dataloader_idx: int) -> Any:
        if device.type == "cpu":
            return batch
        return tree_map_only(Tensor, lambda tensor: tensor.to(device, non_blocking=True), batch)

    # Inference.

    def begin_inference(self) -> None:
        """Give every rank the buffers and the weights that a checkpoint would hold."""
        if self.trainer.world_size > 1 and self.trainer.state.fn == "fit":
            for buffer in self.buffers():
                torch.distributed.broadcast(buffer, 0)
        self._gathered = [self.gather_network(self.network)] if self.gather_network else []

    def end_inference(self) -> None:
        self._gathered = []

    @contextmanager
    def plain_float32(self) -> Iterator[None]:
        """No autocast and no TF32; nor compiling or tuning, which each new image size would repeat."""
        with (
            inference_kernels(),
            torch.autocast(self.device.type, enabled=False),
            torch.compiler.set_stance("force_eager"),
        ):
            yield

    def run_inference(self, function: Callable[[Any], ResultT], batch: Any) -> ResultT:
        """Call `function` in `inference_dtype`, whatever training uses, and widen what it returns."""
        with self.plain_float32():
            if self.inference_dtype == torch.float32:
                return function(batch)
            with torch.autocast(self.device.type, self.inference_dtype):
                result = function(batch)
        widened: ResultT = tree_map_only(Tensor, self._widen, result)
        return widened

    def _widen(self, tensor: Tensor) -> Tensor:
        return tensor.float() if tensor.dtype == self.inference_dtype else tensor
