"""The Python interface: `taskzoo.load_task`, `load_model` and `predict`."""

import copy
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import groupby
from pathlib import Path
from typing import Any, Protocol, runtime_checkable

from torch import Tensor, nn
from torch.utils._pytree import tree_map

from taskzoo.commands.api_inputs import as_paths
from taskzoo.commands.predict import options_in
from taskzoo.core.data import AnyData
from taskzoo.core.items import Item
from taskzoo.core.pipeline import predictions
from taskzoo.core.task import AnyTask
from taskzoo.engine import build, idle
from taskzoo.engine.checkpoint.weights import Weights
from taskzoo.engine.config.request import Request, quote
from taskzoo.engine.config.settings import PredictSettings
from taskzoo.engine.configure import configure
from taskzoo.errors import UserError

PathLike = str | Path


class Predictions(list[Any]):
    """One prediction for each output, as a batch of one, with what says which is which."""

    #: Each one's name. An input in memory is named by its position, as 00000.
    names: list[str]
    #: The numbers of the video frames that each one covers, and their times. None for a still.
    frames: list[range | None]
    seconds: list[Sequence[float] | None]
    #: By field of a prediction: its unit, and the names along its second axis.
    units: dict[str, str]
    columns: dict[str, list[str]]


@runtime_checkable
class JoinsFrames(Protocol):
    """A task with a form of its own for a video's answer, which is otherwise the list of its batches."""

    def join_frames(self, batches: Iterator[Any]) -> Any:
        """The network runs as `batches` are taken."""


@runtime_checkable
class LinksClips(Protocol):
    """A task whose answer for a stretch of a video depends on the stretches before it."""

    def link_clips(self, clips: Sequence[Any], frames: Sequence[range]) -> Sequence[Any]:
        """Return the final answers for all stretches of one video, given each one's own and its frames."""


def _configure(
    path: PathLike, overrides: Sequence[str], config_dir: PathLike | None
) -> tuple[PredictSettings, Weights]:
    if isinstance(overrides, str):
        raise UserError(f"overrides must be a list, as in overrides=[{overrides!r}].")
    arguments = [*overrides, f"weights={quote(str(path))}"]
    invocation = configure(Request.of("predict", arguments, [] if config_dir is None else [config_dir]))
    assert invocation.weights is not None and isinstance(invocation.settings, PredictSettings)
    return invocation.settings, invocation.weights


def load_model(
    path: PathLike, *, overrides: Sequence[str] = (), config_dir: PathLike | None = None
) -> nn.Module:
    """Return the bare network of whatever `weights=` takes: its EMA if it has one, on the CPU, in eval mode."""
    return build.load_network(*_configure(path, overrides, config_dir))


def load_task(
    path: PathLike, *, overrides: Sequence[str] = (), config_dir: PathLike | None = None
) -> AnyTask:
    """Return the LightningModule of whatever `weights=` takes, on the CPU, in eval mode."""
    settings, weights = _configure(path, overrides, config_dir)
    task = build.load_for_inference(settings, weights)
    task.load_for("predict")
    idle.check_task(settings, task)
    task.data_for_inputs = build.build_data(settings)
    task.data_for_inputs.predict_options = options_in(settings)
    task.data_for_inputs.trained_on = weights.description.split
    task.description = replace(task.description, split=weights.description.split)  # for further training
    return task


def predict(
    task: AnyTask | PathLike,
    *inputs: Any,
    count: int | None = None,
    frames: Sequence[int] | None = None,
    frame_step: int | None = None,
) -> Predictions:
    """Return what the `predict` command computes, without writing it.

    `task` comes from `load_task`, or is a path for it. Each input is a file, a folder, an image file's bytes, a PIL
    image, an H x W (x C) array, a C x H x W tensor in 0..1, a stack of N such arrays or tensors, or a list of inputs.
    The keywords are the command's keys.
    """
    task = load_task(task) if isinstance(task, str | Path) else task
    if task.data_for_inputs is None:
        raise UserError("predict needs a task from taskzoo.load_task, which knows how its inputs are read.")
    data = copy.copy(task.data_for_inputs)
    keys = {"frames": frames, "frame_step": frame_step}
    given: dict[str, Any] = {key: value for key, value in keys.items() if value is not None}
    data.predict_options = replace(data.predict_options, **given)
    if not type(task).__module__.startswith("taskzoo."):
        data.val_batch_size = 1  # how to take its predictions apart is unknown
    with as_paths(inputs, data) as paths:
        data.prepare_predicting(paths, count)
        if given and not data.clips:
            raise UserError(f"{min(given)} has no effect. No input is a video. Leave it out.")
        found = _predict_all(task, data)
    results = Predictions(prediction for _, prediction in found)
    results.names = [name for name, _ in found]
    clips = [data.clips.get(name) for name in results.names]
    results.frames = [clip.frames if clip else None for clip in clips]
    results.seconds = [clip.seconds if clip else None for clip in clips]
    results.units = dict(getattr(task, "prediction_units", {}))
    results.columns = dict(getattr(task, "prediction_columns", {}))
    return results


def _predict_all(task: AnyTask, data: AnyData) -> list[tuple[str, Any]]:
    """Return each input's name and prediction, in the order of the inputs."""
    items = data.items["predict"]
    videos = data.streamed
    found = [
        (name, _row(prediction, row) if len(batch.name) > 1 else prediction)
        for batch, prediction in predictions(task, task.infer, data.inference_loader("predict", videos))
        for row, name in enumerate(batch.name)
    ]
    for _, group in groupby((item for item in items if item.name in videos), lambda item: item.source):
        clips = {item.name: _predict_video(task, data, item) for item in group}
        answers: Sequence[Any] = list(clips.values())
        if isinstance(task, LinksClips):
            answers = task.link_clips(answers, [videos[name] for name in clips])
        found += zip(clips, answers, strict=True)
    positions = {item.name: position for position, item in enumerate(items)}
    return sorted(found, key=lambda entry: positions.get(entry[0], 0))


def _predict_video(task: AnyTask, data: AnyData, item: Item) -> Any:
    """Give the video a loader of its own, so that a task can compute its frames lazily."""
    alone = copy.copy(data)
    alone.items, alone.clips = {"predict": [item]}, {item.name: data.clips[item.name]}
    alone.num_workers = "auto" if data.num_workers else 0  # workers would start anew for each stretch
    batches = (prediction for _, prediction in predictions(task, task.infer, alone.predict_dataloader()))
    return task.join_frames(batches) if isinstance(task, JoinsFrames) else list(batches)


def _row(prediction: Any, row: int) -> Any:
    """Return one sample as a batch of one. Our tasks' tensors have a row for each, as have lists of other things."""

    def has_rows(value: Any) -> bool:
        is_plain_list = isinstance(value, list) and not any(
            isinstance(each, Tensor | tuple) for each in value
        )
        return is_plain_list or isinstance(value, Tensor)

    return tree_map(
        lambda each: each[row : row + 1] if has_rows(each) else each, prediction, is_leaf=has_rows
    )
