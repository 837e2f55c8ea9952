"""The training half of a task: the step, the optimizer and its schedule, the EMA and frozen networks."""

import copy
import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any, ClassVar, Generic, NamedTuple, Self

import torch
import torch.distributed as dist
from pytorch_lightning import LightningModule
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only
from typing_extensions import TypeVar

from taskzoo.core.distributed import world_size
from taskzoo.core.ema import update_average
from taskzoo.core.loading import BatchT
from taskzoo.core.protocols import require
from taskzoo.core.schedules import Schedule
from taskzoo.core.seeds import derive_seed
from taskzoo.errors import UserError

ModelT = TypeVar("ModelT", bound=nn.Module, default=nn.Module)
FrozenT = TypeVar("FrozenT", bound=nn.Module)
ResultT = TypeVar("ResultT")
OptimizerFactory = Callable[[Iterable[nn.Parameter]], torch.optim.Optimizer]


class ExtraLoss(NamedTuple):
    """A loss of the user's own, called with the prediction and the target."""

    function: Callable[[Tensor, Tensor], Tensor]
    weight: float = 1.0


def total_loss(terms: Mapping[str, Tensor]) -> Tensor:
    return torch.stack([term.float() for term in terms.values()]).sum()


class Trainable(LightningModule, Generic[BatchT, ModelT]):
    """Owns Lightning's training hooks, so that a task only says what its loss is."""

    #: The Protocol that every model of this task must meet. It is checked when the task is built.
    model_protocol: ClassVar[Any] = None

    def __init__(
        self,
        model: ModelT,
        ema_decay: float | None = None,
        ema_warmup: bool = True,
        extra_losses: Mapping[str, ExtraLoss] | None = None,
    ) -> None:
        super().__init__()
        if self.model_protocol is not None:
            require(model, self.model_protocol, f"the task {type(self).__name__}")
        if ema_decay is not None and not 0 <= ema_decay < 1:
            raise UserError(f"task.ema_decay={ema_decay} must be below 1, such as 0.999; null turns it off.")
        self._frozen: list[nn.Module] = []
        self._stages_loaded: set[str] = set()
        self._model_started = False
        self.model = model
        self.ema_decay, self.ema_warmup = ema_decay, ema_warmup
        self.ema: ModelT | None = copy.deepcopy(model).requires_grad_(False).eval() if ema_decay else None
        self.optimize_with(partial(torch.optim.AdamW, lr=1e-4))
        self.inference_dtype = torch.float32
        #: Under a strategy that shards weights: a whole copy of the network, alive while it is scored.
        self.gathered: list[ModelT] = []
        self.reported: dict[str, Tensor] = {}
        self.gradient_norm: Tensor | None = None
        self.learning_rate = 0.0
        self.extra_losses = dict(extra_losses or {})
        for loss in self.extra_losses.values():
            if isinstance(loss.function, nn.Module):
                self.keep_frozen(loss.function)

    # What a task supplies or calls.

    def loss(self, batch: BatchT) -> dict[str, Tensor]:
        """Named scalar terms, already weighted, each a mean over samples. The base sums and logs them."""
        raise NotImplementedError

    def load_frozen(self, stage: str) -> None:
        """Load what `stage` (fit, validate or predict) needs, as `self.x = self.keep_frozen(network)`."""

    def initialise_model(self) -> None:
        """Give `self.model` its starting values. It follows `load_frozen("fit")`; a resumed run skips it."""

    def extra_terms(self, prediction: Tensor, target: Tensor) -> dict[str, Tensor]:
        """Return the user's own losses, weighted. `loss` and `validation_loss` add them to their terms."""
        return {
            name: loss.weight * loss.function(prediction, target).mean()
            for name, loss in self.extra_losses.items()
        }

    def keep_frozen(self, network: FrozenT) -> FrozenT:
        """Keep `network` on this task's device and in eval mode, out of the optimizer and checkpoints."""
        self._frozen.append(network.requires_grad_(False).eval().to(self.device))
        return network

    def report(self, name: str, value: Tensor) -> None:
        """From `loss`: log a scalar that is not trained on. NaN means that this batch has no value."""
        self.reported[name] = value.detach()

    @property
    def network(self) -> ModelT:
        """The model in training; otherwise its EMA, if there is one."""
        if self.training:
            return self.model
        if self.gathered:
            return self.gathered[0]
        return self.model if self.ema is None else self.ema

    def optimize_with(self, optimizer: OptimizerFactory, schedule: Schedule | None = None) -> None:
        """Choose the optimizer, as a function of the parameters, and its schedule."""
        self.make_optimizer, self.schedule = optimizer, schedule or Schedule()

    # Frozen networks are not submodules: no strategy shards, broadcasts, casts or saves them.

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

    def setup(self, stage: str) -> None:
        self.load_for({"fit": "fit", "predict": "predict"}.get(stage, "validate"))
        if stage == "fit":
            self.start_model()
            self.load_for("validate")

    def start_model(self) -> None:
        """Call `initialise_model`, unless that is done or saved weights have been loaded."""
        if not self._model_started:
            self._model_started = True
            self.initialise_model()
            if self.ema is not None:
                self.ema.load_state_dict(self.model.state_dict())

    def load_for(self, stage: str) -> None:
        """Call `load_frozen`, once per stage."""
        if stage not in self._stages_loaded:
            self.load_frozen(stage)
            self._stages_loaded.add(stage)

    # Inference.

    def begin_inference(self) -> None:
        """Give every rank the buffers that a checkpoint would hold."""
        if world_size() > 1 and self.trainer.state.fn == "fit":
            for buffer in self.buffers():
                dist.broadcast(buffer, 0)
        gather = getattr(self.trainer.strategy, "gather_network", None)
        self.gathered = gather(self.network) if gather else []

    def end_inference(self) -> None:
        self.gathered = []

    @contextmanager
    def plain_float32(self) -> Iterator[None]:
        """No autocast, no TF32 and no compiled code, which each new image size would compile again."""
        tf32 = torch.backends.cuda.matmul.allow_tf32, torch.backends.cudnn.allow_tf32
        torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = False
        try:
            with torch.autocast(self.device.type, enabled=False), torch.compiler.set_stance("force_eager"):
                yield
        finally:
            torch.backends.cuda.matmul.allow_tf32, torch.backends.cudnn.allow_tf32 = tf32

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

    # Training.

    def configure_optimizers(self) -> torch.optim.Optimizer:
        optimizer = self.make_optimizer([each for each in self.model.parameters() if each.requires_grad])
        self._base_rates = [group["lr"] for group in optimizer.param_groups]
        return optimizer

    def on_fit_start(self) -> None:
        trainer, data = self.trainer, getattr(self.trainer, "datamodule", None)
        self._seed = getattr(data, "seed", 0)
        steps_per_epoch = 1
        if data is not None and hasattr(data, "items"):
            global_batch = data.batch_size * trainer.world_size * trainer.accumulate_grad_batches
            steps_per_epoch = math.ceil(len(data.items["train"]) / global_batch)
        total = trainer.max_steps if trainer.max_steps > 0 else (trainer.max_epochs or 1) * steps_per_epoch
        self.schedule.bind(total, steps_per_epoch)

    def on_train_batch_start(self, _batch: BatchT, index: int) -> None:
        step, micro_batch = self.global_step, index % self.trainer.accumulate_grad_batches
        seed = derive_seed(self._seed, step, micro_batch, self.global_rank)
        # Not torch.manual_seed, which walks the Python stack for every device kind that is not in use.
        torch.default_generator.manual_seed(seed)
        if self.device.type == "cuda":
            torch.cuda.manual_seed(seed)
        factor, momentum = self.schedule.factor(step), self.schedule.momentum(step)
        for group, base in zip(self.trainer.optimizers[0].param_groups, self._base_rates, strict=True):
            group["lr"] = self.learning_rate = base * factor
            if momentum is not None and "betas" in group:
                group["betas"] = (momentum, group["betas"][1])
            elif momentum is not None and "momentum" in group:
                group["momentum"] = momentum

    def training_step(self, batch: BatchT, _index: int) -> dict[str, Tensor]:
        self.reported = {}
        terms = self.loss(batch)
        total = total_loss(terms)
        self.reported = {
            "loss": total.detach(),
            **{f"loss_{name}": term.detach() for name, term in terms.items()},
            **self.reported,
        }
        if self.loggers:
            self.log_dict({f"train/{name}": value for name, value in self.reported.items()}, batch_size=1)
        # A loss that is not finite can have finite gradients; this factor spoils them, so the step is skipped.
        return {"loss": total * (1 + 0 * total.detach())}

    def optimizer_step(self, epoch: int, batch_idx: int, *args: Any, **kwargs: Any) -> None:
        step = self.global_step
        super().optimizer_step(epoch, batch_idx, *args, **kwargs)
        # Here, so that a checkpoint of this step holds the update. DeepSpeed comes by on each micro-batch.
        if self.ema is not None and self.ema_decay and self.ends_step(batch_idx):
            ramp = (1 + step) / (10 + step) if self.ema_warmup else 1.0
            update_average(self.ema, self.model, min(self.ema_decay, ramp))

    def ends_step(self, batch_index: int) -> bool:
        """Whether this micro-batch is the last of its optimizer step."""
        return (batch_index + 1) % self.trainer.accumulate_grad_batches == 0

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        checkpoint["schedule"] = self.schedule.state_dict()

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        self._model_started = True
        self.schedule.load_state_dict(checkpoint.get("schedule", {}))
