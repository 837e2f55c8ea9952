"""Each command's schema: a checked config, as frozen and typed settings. conf/common.yaml has the default values."""

import copy
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple, Self

from pydantic import Field, InstanceOf, PositiveFloat, Strict

from taskzoo.core.annotations import takes_path
from taskzoo.engine.config.components import Component
from taskzoo.engine.config.environment import Readings, unresolved
from taskzoo.engine.config.nested import Config, map_text
from taskzoo.engine.config.sections import (
    SET_BY_THE_ENGINE,
    BatchSettings,
    CheckpointSettings,
    LimitSettings,
    ParameterSettings,
    Section,
    StrategySettings,
    TrainerSettings,
    validated,
)
from taskzoo.errors import UserError
from taskzoo.io.urls import without_known_secrets

MAX_PREDICTIONS = 2_000_000
MAX_SHEET_SAMPLES = 1024

Location = Annotated[Path, Strict(False)]
PathOrUrl = str | Path  # it stays text, as a Path would make one slash of a URL's two
Compiling = bool | Literal["graphs"]
Built = InstanceOf[Component]


class Given(NamedTuple):
    """A value that the user gave, as they wrote it."""

    value: Any
    file: str | None = None  # None if it was typed
    #: The file defines a task, a model or a DataModule, so weights trained with another value may overrule it.
    is_default: bool = False

    def in_words(self, key: str) -> str:
        value = str(self.value).lower() if isinstance(self.value, bool) else self.value
        return f"{key}={value}" + (f" of {self.file}" if self.file else "")


class Settings(Section):
    """What every command has.

    Args:
        preset: the size of the run: `full`, `demo` for a laptop, or `tiny` for tests. `auto` is the demo until you
            name data, weights, a model or an experiment.
        weights: a checkpoint, an export, a published file or `hf:owner/name`. `train` fine-tunes it.
        needs_weights: set by a recipe that fine-tunes, to say what it expects in `weights`.
        from_scratch: run such a recipe without `weights`.
        run_dir: the folder that the run writes. Without one, `runs/<task>/<time>`.
        seed: decides the initial weights, the order of the data, augmentation and sampling, but not the split.
        precision: `32`, `bf16` or `16`. `auto` takes mixed precision for training where the device is fast at it.
        compile: `true` compiles the model's blocks, and `graphs` also replays each step as a CUDA graph. `auto` keeps
            what a trial shows to be right and faster.
        kernels: use a model's own fused kernels. `auto` keeps them if a trial shows them to be right and faster.
        trial_seconds: the longest that the trial of one fast path may take.
        activation_checkpointing: save memory by computing each block again in the backward pass.
        trainer: the devices, the run's length and how often it validates.
        checkpoint: when to save, and which checkpoint is best.
        strategy: how several devices share the work.
        parameters: which parameters are trained, and how fast.
        limits: the largest files that are read.
        task: the workload, with its losses and scores.
        model: the network.
        data: where the data is, and how it is split and prepared.
        optimizer: the optimizer and its learning rate.
        scheduler: how the learning rate moves.
        logger: where metrics go besides `metrics.csv`. It may be a list.
        callbacks: `early_stopping`, or your own. It may be a list.
    """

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
        settings = validated(cls, "", known | dict(components))
        settings._given = given
        settings._readings = readings
        batch = {key: value for key, value in config["data"].items() if key in BatchSettings.model_fields}
        settings._batch = validated(BatchSettings, "data", batch)
        settings._config = copy.deepcopy(config)
        return settings


class TrainSettings(Settings):
    """The keys of `train`.

    Args:
        resume: the folder, `last.ckpt` or URL of a run to continue. `auto` starts or continues `run_dir`.
    """

    resume: str | Path | None = None


class EvalSettings(Settings):
    """The keys of `eval`.

    Args:
        sets: folders to score in one table, as `sets.NAME=DIR`.
        log_to_run: add the scores to the W&B run that trained the weights.
    """

    sets: dict[str, PathOrUrl]
    log_to_run: bool


class PredictSettings(Settings):
    """The keys of `predict`.

    Args:
        input: a file, a folder or a URL, or a list of them.
        output: the folder for the results.
        count: how many samples a generative model makes.
        overwrite: replace earlier results of the same names.
        resume: `auto` goes on with a stopped `predict` into this `output`.
        frames: a part of each video, as `[FIRST,LAST]`, counted from 0 with both ends included.
        frame_step: take every so many frames.
        overlay: draw keypoints and flow, as pictures or as a labelled video.
        output_format: of the images: `png`, `jpg`, `webp` or `tiff`. `auto` is PNG, or TIFF for inputs that need it.
        video_quality: that of the videos, from 0 to 100, which loses nothing in compression.
    """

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
    """The keys of `export`.

    Args:
        output: a `.safetensors`, `.onnx` or `.pth` file, or the folder for a `format` that needs one.
        overwrite: replace an earlier export.
        embed: put the frozen networks that prediction needs into a `.safetensors` file. `auto` omits those on a hub.
        format: `auto` goes by the suffix of `output`. Diffusion also has `diffusers`.
    """

    output: Location | None = None
    overwrite: bool
    embed: bool | Literal["auto"]
    format: str


class CheckSettings(Settings):
    """The keys of `check`.

    Args:
        count: how many augmented training samples `samples.png` shows.
    """

    count: Annotated[int, Field(ge=0, le=MAX_SHEET_SAMPLES)] | None = None


class BenchmarkSettings(Settings):
    """The keys of `benchmark`.

    Args:
        steps: how many are timed, after three of warm-up.
        max_seconds: fewer steps are timed if they take longer than this.
    """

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
