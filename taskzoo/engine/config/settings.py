"""The schema: a checked config, as frozen and typed settings. conf/common.yaml has the default values."""

import copy
from collections.abc import Mapping
from datetime import timedelta
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple, Self, TypeVar

from pydantic import (
    BaseModel,
    ConfigDict,
    Field,
    InstanceOf,
    NonNegativeFloat,
    PositiveFloat,
    Strict,
    ValidationError,
    field_validator,
    model_validator,
)
from pydantic_core import PydanticCustomError

from taskzoo.core.annotations import locate, misfit, takes_path
from taskzoo.core.bounds import MAX_BATCH, MAX_GLOBAL_BATCH, MAX_STEPS, RateFactor, WeightDecay, Width
from taskzoo.core.schedules import Length
from taskzoo.engine.config.components import Component
from taskzoo.engine.config.environment import Readings, unresolved
from taskzoo.engine.config.nested import Config, map_text
from taskzoo.errors import UserError, suggestion
from taskzoo.io.urls import is_url, without_known_secrets

MAX_DEVICES = 256  # on one node
MAX_NODES = 16_384
MAX_PREDICTIONS = 2_000_000
MAX_SHEET_SAMPLES = 1024

Location = Annotated[Path, Strict(False)]
PathOrUrl = str | Path  # it stays text, as a Path would make one slash of a URL's two
Count = Annotated[int, Field(ge=1, le=MAX_STEPS)]
CountOrZero = Annotated[int, Field(ge=0, le=MAX_STEPS)]
BatchCount = Annotated[int, Field(ge=1, le=MAX_BATCH)]
Share = Annotated[float, Field(gt=0, le=1)]
Compiling = bool | Literal["graphs"]
Patterns = Annotated[tuple[str, ...], Strict(False)]
Built = InstanceOf[Component]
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


class Given(NamedTuple):
    """A value that the user gave, as they wrote it."""

    value: Any
    file: str | None = None  # None if it was typed
    #: The file defines a task, a model or a DataModule, so weights trained with another value may overrule it.
    is_default: bool = False

    def in_words(self, key: str) -> str:
        value = str(self.value).lower() if isinstance(self.value, bool) else self.value
        return f"{key}={value}" + (f" of {self.file}" if self.file else "")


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
    name: str
    timeout: Annotated[float, Field(gt=0, le=10**9)]
    stage: Literal[1, 2, 3] | None = None


class GroupSettings(Section):
    match: Patterns | str
    lr_factor: RateFactor = 1.0
    weight_decay: WeightDecay | None = None


class ParameterSettings(Section):
    freeze: Patterns | str = ()
    no_decay: Patterns | str = ()
    groups: dict[str, GroupSettings | None] = {}
    layer_decay: Share | None = None
    lora_rank: Width | None = None


class LimitSettings(Section):
    max_pixels: PositiveFloat | None = None
    max_label_bytes: PositiveFloat | None = None


class BatchSettings(Section):
    """The keys under `data` that the plan reads."""

    batch_size: BatchCount | Literal["auto"]
    global_batch_size: Annotated[int, Field(ge=1, le=MAX_GLOBAL_BATCH)] | None = None


class Settings(Section):
    """What every command has."""

    preset: Literal["demo", "full", "tiny"]
    weights: str | Path | None = None  # text, as it may be hf:owner/name
    needs_weights: str | None = None
    from_scratch: bool
    run_dir: Location | None = None
    seed: Annotated[int, Field(ge=-(2**63), lt=2**64)]
    precision: str | int
    compile: bool | Literal["auto", "graphs"]
    kernels: bool | Literal["auto"]
    trial_seconds: Annotated[float, Field(gt=0, le=6 * 3600)]
    activation_checkpointing: bool
    trainer: TrainerSettings
    checkpoint: CheckpointSettings
    strategy: StrategySettings
    parameters: ParameterSettings
    limits: LimitSettings
    task: Built
    model: Built
    data: Built
    optimizer: Built
    scheduler: Built
    logger: tuple[Built, ...]
    callbacks: tuple[Built, ...]

    _batch: BatchSettings
    _config: Config
    _given: dict[str, Given]
    _readings: Readings

    @property
    def given(self) -> Mapping[str, Given]:
        """The keys that were typed or are in the user's own YAML files; in a resumed run, the newly typed."""
        return self._given

    @property
    def batch(self) -> BatchSettings:
        return self._batch

    def as_config(self) -> Config:
        """Return a copy of the resolved config that these settings were checked from."""
        return copy.deepcopy(self._config)

    def as_record(self, config: Config) -> Config:
        """Return `config`, an amended `as_config()`, for files and loggers: with `${oc.env:...}` unresolved."""
        # A URL's secret may also stand in an expression, or in a key that a URL was put together from.
        return dict(map_text(unresolved(config, self._config, self._readings), without_known_secrets))

    @classmethod
    def checked(
        cls, config: Config, components: Mapping[str, Any], given: dict[str, Given], readings: Readings
    ) -> Self:
        """Check a resolved config, whose nodes with a `_target_` are given as `components`."""
        trainer = config["trainer"] if isinstance(config.get("trainer"), dict) else {}
        for name in trainer.keys() & SET_BY_THE_ENGINE.keys():
            raise UserError(f"trainer.{name} is set by the engine. {SET_BY_THE_ENGINE[name]}")
        known = {key: value for key, value in config.items() if key in cls.model_fields}
        settings = _validated(cls, "", known | dict(components))
        settings._given = given
        settings._readings = readings
        batch = {key: value for key, value in config["data"].items() if key in BatchSettings.model_fields}
        settings._batch = _validated(BatchSettings, "data", batch)
        settings._config = copy.deepcopy(config)
        return settings


class TrainSettings(Settings):
    resume: str | Path | None = None


class EvalSettings(Settings):
    sets: dict[str, PathOrUrl]
    log_to_run: bool


class PredictSettings(Settings):
    input: PathOrUrl | list[PathOrUrl] | None = None
    output: Location | None = None
    count: Annotated[int, Field(ge=1, le=MAX_PREDICTIONS)] | None = None
    overwrite: bool
    resume: Literal["auto"] | None = None
    # `PredictOptions` checks the ranges of these, also for `taskzoo.predict`.
    frames: list[int] | None = None
    frame_step: int = 1
    overlay: bool = True
    output_format: str = "auto"
    video_quality: int = 67


class ExportSettings(Settings):
    output: Location | None = None
    overwrite: bool
    embed: bool | Literal["auto"]
    format: str


class CheckSettings(Settings):
    count: Annotated[int, Field(ge=0, le=MAX_SHEET_SAMPLES)] | None = None


class BenchmarkSettings(Settings):
    steps: Annotated[int, Field(ge=1, le=10**6)]
    max_seconds: PositiveFloat


SCHEMAS: dict[str, type[Settings]] = {
    "train": TrainSettings,
    "eval": EvalSettings,
    "predict": PredictSettings,
    "export": ExportSettings,
    "check": CheckSettings,
    "benchmark": BenchmarkSettings,
    "fetch": Settings,
    "workspace": Settings,
}
#: The commands' own keys that hold paths.
PATH_KEYS = frozenset(
    name
    for each in SCHEMAS.values()
    for name, field in each.model_fields.items()
    if takes_path(field.annotation)
)


def _validated(schema: type[SectionT], prefix: str, given: Config) -> SectionT:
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
