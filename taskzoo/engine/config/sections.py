"""The schemas of the sections that every command shares, such as `trainer` and `checkpoint`."""

from collections.abc import Mapping
from datetime import timedelta
from typing import Annotated, Any, Literal, TypeVar

from pydantic import (
    BaseModel,
    ConfigDict,
    Field,
    NonNegativeFloat,
    PositiveFloat,
    Strict,
    ValidationError,
    field_validator,
    model_validator,
)
from pydantic_core import PydanticCustomError

from taskzoo.core.annotations import locate, misfit
from taskzoo.core.bounds import MAX_BATCH, MAX_GLOBAL_BATCH, MAX_STEPS, RateFactor, WeightDecay, Width
from taskzoo.core.schedules import Length
from taskzoo.engine.config.nested import Config
from taskzoo.errors import UserError, suggestion
from taskzoo.io.urls import is_url

MAX_DEVICES = 256  # on one node
MAX_NODES = 16_384

Count = Annotated[int, Field(ge=1, le=MAX_STEPS)]
CountOrZero = Annotated[int, Field(ge=0, le=MAX_STEPS)]
BatchCount = Annotated[int, Field(ge=1, le=MAX_BATCH)]
Share = Annotated[float, Field(gt=0, le=1)]
Patterns = Annotated[tuple[str, ...], Strict(False)]
SectionT = TypeVar("SectionT", bound="Section")

#: Lightning's Trainer arguments that the engine sets, with what to do instead.
SET_BY_THE_ENGINE = {
    **{name: f"Use {name}=..." for name in ("precision", "strategy", "logger", "callbacks")},
    "default_root_dir": "Use run_dir=...",
    "plugins": "Precision, checkpoint files and the cluster are its own; use your own Trainer for others.",
    "barebones": "It would turn off saving and logging.",
    "enable_checkpointing": "A run always saves; checkpoint.every_minutes=null makes that rarer.",
    "use_distributed_sampler": "Its own sampler deals the samples round the ranks.",
    "reload_dataloaders_every_n_epochs": "The data is listed once, so that a run can resume exactly.",
    "inference_mode": "Validation runs under no_grad, so that a task can turn gradients on.",
    "limit_test_batches": "Use trainer.limit_val_batches, which eval follows.",
    "limit_predict_batches": "Name fewer inputs.",
    "enable_autolog_hparams": "Every logger gets the whole config.",
    "model_registry": "Use logger.log_checkpoint=true.",
}


class Section(BaseModel):
    model_config = ConfigDict(frozen=True, strict=True, allow_inf_nan=False, defer_build=True)

    @model_validator(mode="before")
    @classmethod
    def _refuse_unknown_keys(cls, given: Any) -> Any:
        for name in given if isinstance(given, Mapping) else ():
            if name not in cls.model_fields:
                raise PydanticCustomError("unknown_key", "", {"name": name, "known": list(cls.model_fields)})
        return given


class TrainerSettings(Section):
    """The keys under `trainer`. A length is a number of optimizer steps, or epochs as in `3ep`.

    Args:
        accelerator: `auto` takes CUDA if there is any.
        devices: how many to use on each node, a list of GPU numbers, or `auto` for all GPUs.
        num_nodes: how many machines share the run.
        max_steps, max_epochs: the run's length. Typing one replaces the recipe's; with both, the shorter wins.
        val_check_interval: how often to validate and save, in steps or as in `0.5ep`. A run also does both at its end.
        accumulate_grad_batches: batches to a step. Typing it unsets `data.global_batch_size`.
        gradient_clip_val: the largest gradient norm.
        limit_val_batches: validate on this many batches per device, or on this share of them.
        log_every_n_steps: the steps between two rows of `metrics.csv` and of the loggers.
        fast_dev_run: try one step and one validation batch, or this many of each.
        deterministic: ask torch for deterministic GPU kernels. `warn` goes on where it has none.
        sync_batchnorm: take BatchNorm's statistics over all devices.
        max_nonfinite_steps: a step whose gradient is not finite is skipped. This many in a row fail the run.
        gradient_clip_algorithm: `value` clips each element of the gradient instead of its norm.
        limit_train_batches: shorten the epoch to this many steps, or to this share.
        overfit_batches: train on this many batches only, or on this share, to see whether the model can learn them.
        check_val_every_n_epoch: validate after every so many epochs, in place of `trainer.val_check_interval`.
        num_sanity_val_steps: any number but 0 validates in full before the first step.
        min_steps, min_epochs: early stopping waits this long.
        max_time: stop and save after this long, as `DD:HH:MM:SS` or `{hours:12}`. The exit status is then 143, and a
            resumed run starts a fresh clock.
        enable_progress_bar: show the progress of training.
        enable_model_summary: print Lightning's table of layers.
        benchmark: let cuDNN time its kernels and take the fastest.
        detect_anomaly: have autograd name the operation that gave a NaN. It is slow.
        profiler: one of Lightning's profilers, by name or as a node with a `_target_`.
    """

    accelerator: Literal["auto", "cpu", "gpu", "cuda"]
    devices: Annotated[int, Field(le=MAX_DEVICES)] | str | list[int]
    num_nodes: Annotated[int, Field(ge=1, le=MAX_NODES)]
    max_steps: Length | None = None
    max_epochs: int | float | None = None
    val_check_interval: Length
    accumulate_grad_batches: BatchCount
    gradient_clip_val: NonNegativeFloat | None = None
    limit_val_batches: Count | Share | None = None
    log_every_n_steps: Count
    fast_dev_run: bool | CountOrZero
    deterministic: bool | Literal["warn"]
    sync_batchnorm: bool
    max_nonfinite_steps: Count
    # Lightning's other arguments, which conf/common.yaml leaves out.
    gradient_clip_algorithm: Literal["norm", "value"] | None = None
    limit_train_batches: Count | Share | None = None
    overfit_batches: CountOrZero | Annotated[float, Field(ge=0, le=1)] = 0
    check_val_every_n_epoch: Count | None = None
    num_sanity_val_steps: Annotated[int, Field(ge=-1)] | None = None
    min_steps: CountOrZero | None = None
    min_epochs: CountOrZero | None = None
    max_time: str | dict[str, float] | None = None
    enable_progress_bar: bool = True
    enable_model_summary: bool = False
    benchmark: bool | None = None
    detect_anomaly: bool = False
    profiler: Literal["simple", "advanced", "pytorch"] | dict[str, Any] | None = None

    @field_validator("max_time", mode="before")
    @classmethod
    def _is_duration(cls, given: Any) -> Any:
        if given is not None and not _seconds_in(given) > 0:
            raise PydanticCustomError("duration", "a time above 0, as DD:HH:MM:SS or {hours:12}")
        return given


def _seconds_in(duration: Any) -> float:
    """Read a duration as Lightning does. What it cannot read counts as no time."""
    try:
        if isinstance(duration, str):
            units = ("days", "hours", "minutes", "seconds")
            duration = dict(zip(units, map(int, duration.split(":")), strict=True))
        return timedelta(**duration).total_seconds()
    except (TypeError, ValueError, OverflowError):
        return 0


class CheckpointSettings(Section):
    """The keys under `checkpoint`.

    Args:
        monitor: the metric that picks `best.ckpt` and ranks sweeps. Without one, the task's lead metric.
        mode: whether that metric should fall or rise. `auto` asks the task.
        every: save `last.ckpt` this often too, in steps or as in `3ep`. Each validation saves it anyway.
        every_minutes: save `last.ckpt` at least this often.
        keep_every: write a `step_*.ckpt` this often, in steps or as in `3ep`. These are never removed.
        copy_to: a URL where the run's folder is kept too, such as `s3://bucket/runs/a`.
    """

    monitor: str | None = None
    mode: Literal["auto", "min", "max"]
    every: Length | None = None
    every_minutes: NonNegativeFloat | None = None
    keep_every: Length | None = None
    copy_to: str | None = None

    @field_validator("copy_to")
    @classmethod
    def _is_writable_url(cls, given: str | None) -> str | None:
        if given is not None and (not is_url(given) or given.startswith(("http://", "https://", "hf://"))):
            raise PydanticCustomError(
                "url", "the URL of a store, such as s3://bucket/runs/a or file:///mnt/runs/a"
            )
        return given


class StrategySettings(Section):
    """The keys under `strategy`.

    Args:
        name: set by the option that `strategy=` chooses.
        timeout: the seconds that a rank waits for the others.
        stage: for DeepSpeed: 1 shards the optimizer's state, 2 the gradients too, and 3 the weights too.
    """

    name: str
    timeout: Annotated[float, Field(gt=0, le=10**9)]
    stage: Literal[1, 2, 3] | None = None


class GroupSettings(Section):
    """The keys under `parameters.groups.NAME`.

    Args:
        match: shell patterns of its parameters. A parameter joins the first group that matches it.
        lr_factor: its learning rate, as a multiple of `optimizer.lr`.
        weight_decay: replaces `optimizer.weight_decay`.
    """

    match: Patterns | str
    lr_factor: RateFactor = 1.0
    weight_decay: WeightDecay | None = None


class ParameterSettings(Section):
    """The keys under `parameters`. They take shell patterns over the names of `model.named_parameters()`.

    Args:
        freeze: patterns of the parameters that are not trained. A frozen BatchNorm keeps its statistics too.
        no_decay: patterns of the parameters that get no weight decay, or `auto` for norms and biases.
        groups: parameters with a rate or decay of their own, as `NAME: {match: [...], lr_factor: 0.1}`.
        layer_decay: each block's learning rate is this times that of the block after it.
        lora_rank: freeze the model, and train LoRA adapters of this rank. It needs the `lora` extra.
    """

    freeze: Patterns | str = ()
    no_decay: Patterns | str = ()
    groups: dict[str, GroupSettings | None] = {}
    layer_decay: Share | None = None
    lora_rank: Width | None = None


class LimitSettings(Section):
    """The keys under `limits`. A larger file is refused before memory is allocated for it.

    Args:
        max_pixels: the most in one image, flow field or grid. Without a value, 500 million.
        max_label_bytes: the most in a label file or table. Without a value, 2 GiB.
    """

    max_pixels: PositiveFloat | None = None
    max_label_bytes: PositiveFloat | None = None


class BatchSettings(Section):
    """The keys under `data` that the plan reads.

    Args:
        batch_size: the most samples that a device takes at a time. `auto` takes what fits, and is the default on a GPU
            for a full recipe with a global batch. Typing a number alone unsets `data.global_batch_size`.
        global_batch_size: the samples in one optimizer step, over all devices. Gradients are accumulated to reach it.
    """

    batch_size: BatchCount | Literal["auto"]
    global_batch_size: Annotated[int, Field(ge=1, le=MAX_GLOBAL_BATCH)] | None = None


def validated(schema: type[SectionT], prefix: str, given: Config) -> SectionT:
    try:
        return schema.model_validate(given)
    except ValidationError as error:
        faults = error.errors()
    first = faults[0]
    place = locate(prefix, given, first["loc"])[0]
    if first["type"] == "unknown_key":
        key = f"{place}.{first['ctx']['name']}"
        raise UserError(
            f"{key} is not a key. {suggestion(key, (f'{place}.{each}' for each in first['ctx']['known']))}"
        )
    if first["type"] == "missing":
        raise UserError(
            f"{place}.{first['loc'][-1]}".lstrip(".") + " needs a value, so it cannot be left out."
        )
    raise misfit(prefix, given, [each for each in faults if each["type"] not in ("unknown_key", "missing")])
