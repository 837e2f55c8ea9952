"""Reads what `weights=` names, ours or published, into one description."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from torch import Tensor

from taskzoo import __version__
from taskzoo.engine.config import tree
from taskzoo.engine.config.classes import arguments_of, class_of
from taskzoo.engine.config.nested import Config
from taskzoo.engine.config.request import PATH_KEY, Request
from taskzoo.engine.config.settings import relocated
from taskzoo.errors import UserError
from taskzoo.io.tensor_files import WeightsFile, read_weights

FORMAT = 1


@dataclass(frozen=True)
class Weights:
    path: Path
    task: str
    task_args: dict[str, Any]
    model: str
    model_args: dict[str, Any]
    state: dict[str, Tensor]  # of the bare network: the EMA, if there is one
    not_a_task: str | None = None
    data_args: dict[str, Any] = field(default_factory=dict)
    baseline: dict[str, Tensor] = field(default_factory=dict)
    split: dict[str, Any] = field(default_factory=dict)
    step: int | None = None
    logger: dict[str, Any] = field(default_factory=dict)


def describe(config: Config) -> dict[str, Any]:
    """Return the entry of plain data that rebuilds a config's task and model."""
    parts = {
        key: {"name": config[key].get("name"), "args": arguments_of(config[key])}
        for key in ("task", "model", "data")
    }
    return {"format": FORMAT, "version": __version__, **parts}


def check_format(entry: Any, path: Path) -> None:
    if not isinstance(entry, dict) or not isinstance(entry.get("format"), int):
        raise UserError(f"{path} has a damaged taskzoo entry. Use another copy of the file.")
    if entry["format"] > FORMAT:
        raise UserError(
            f"{path} has format {entry['format']}, from taskzoo {entry.get('version')}, and this is taskzoo "
            f"{__version__}, which reads up to format {FORMAT}. Upgrade taskzoo."
        )


def with_prefix(tensors: Mapping[str, Tensor], prefix: str) -> dict[str, Tensor]:
    return {key.removeprefix(prefix): value for key, value in tensors.items() if key.startswith(prefix)}


def read_for(request: Request, named: str) -> Weights:
    source: str | Path = named if named.startswith("hf:") else Path(named).expanduser().absolute()
    if isinstance(source, Path) and (source / "checkpoints" / "last.ckpt").is_file():
        raise UserError(
            f"weights: {source} is a run folder. Name a file, such as {source}/checkpoints/best.ckpt."
        )
    file = read_weights(source)
    if "taskzoo" in file.metadata or "taskzoo" in file.contents:
        try:
            return _read_ours(file)
        except (KeyError, TypeError, AttributeError, json.JSONDecodeError) as error:
            raise UserError(
                f"{file.path} has a damaged taskzoo entry ({error!r}). Use another copy."
            ) from None
    return _read_published(file, request)


def _read_ours(file: WeightsFile) -> Weights:
    exported = "taskzoo" in file.metadata
    entry = json.loads(file.metadata["taskzoo"]) if exported else file.contents["taskzoo"]
    check_format(entry, file.path)
    entry = relocated(entry, entry.get("run_dir"), file.path.parent.parent)
    tensors = file.contents if exported else file.contents["state_dict"]
    return Weights(
        file.path,
        task=entry["task"]["name"],
        task_args=entry["task"]["args"] | dict.fromkeys(entry.get("embedded", ()), str(file.path)),
        model=entry["model"]["name"],
        model_args=entry["model"]["args"],
        state=with_prefix(tensors, "ema.") or with_prefix(tensors, "model."),
        data_args=entry["data"]["args"],
        baseline=with_prefix(tensors, "baseline.") if exported else file.contents.get("baseline", {}),
        split=entry.get("split", {}),
        step=entry.get("step"),
        logger=entry.get("logger", {}),
    )


def _read_published(file: WeightsFile, request: Request) -> Weights:
    typed = {
        key.removeprefix("task."): str(Path(value).expanduser().absolute())
        if PATH_KEY.fullmatch(key) and value
        else value
        for key, value in request.values.items()
        if key.startswith("task.")
    }
    tasks = tree.options("task", request.config_dirs)
    for name in sorted(tasks, key=lambda name: name != request.values.get("task")):
        node = tree.compose(request.command, {"task": name}, request.config_dirs)["task"]
        if found := class_of("task", node).recognise(file, typed):
            return Weights(
                file.path,
                name,
                found.task_args,
                found.model,
                found.model_args,
                found.state,
                found.not_a_task,
            )
    keys = ", ".join(map(str, list(file.contents)[:3]))
    raise UserError(
        f"weights: {file.path} is in no layout that taskzoo knows{f' (it begins with {keys})' if keys else ''}. "
        "Each page in docs/tasks/ lists the published weights that its task reads."
    )
