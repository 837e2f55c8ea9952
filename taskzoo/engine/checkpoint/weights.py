"""Reads what `weights=` names, ours or published, into one description."""

import shlex
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from torch import Tensor

from taskzoo.core.arguments import our_model_class
from taskzoo.core.checkpoint import Checkpoint, Description, Export, Part
from taskzoo.core.published import Imported
from taskzoo.core.task import Task
from taskzoo.core.weights import check_described
from taskzoo.engine.config import stored, tree
from taskzoo.engine.config.components import Component, is_node, nodes_in
from taskzoo.engine.config.draft import absolute
from taskzoo.engine.config.nested import as_text, relocated
from taskzoo.engine.config.request import Request
from taskzoo.engine.lora import merged_state
from taskzoo.errors import UserError
from taskzoo.io.kinds import some
from taskzoo.io.limits import expands_too_far
from taskzoo.io.tensor_files import WeightsFile, read_weights, strip_prefixes

#: Where other training scripts keep a network's state dict.
WRAPPERS = ("state_dict", "model_state_dict", "model", "params_ema", "params")


@dataclass(frozen=True)
class Weights:
    path: Path
    description: Description
    state: dict[str, Tensor]  # of the bare network: the EMA, if there is one
    baseline: dict[str, Tensor] = field(default_factory=dict)
    discriminator: dict[str, Tensor] = field(default_factory=dict)


def read_named(named: str, request: Request) -> Weights:
    source: str | Path = named if named.startswith("hf:") else Path(named).expanduser().absolute()
    if isinstance(source, Path) and (source / "checkpoints" / "last.ckpt").is_file():
        best = shlex.quote(str(source / "checkpoints" / "best.ckpt"))
        raise UserError(f"weights: {source} is a run folder. Name a file, such as {best}")
    file = read_weights(source)
    weights = _read_ours(file) or _read_published(file, request)
    if weights is None and (tensors := file.tensors(*WRAPPERS)) and _names_model(request):
        weights = Weights(file.path, Description(), tensors)
    if weights is None:
        keys = some(file.contents)
        raise UserError(
            f"weights: {file.path} is in no layout that taskzoo knows{f' (it begins with {keys})' if keys else ''}. "
            "Each page in docs/tasks/ lists the published weights that its task reads. "
            "For a plain state dict, name its task and model, as in task=sr model=mine."
        )
    if weights.description.model is None and not _names_model(request):
        raise UserError(
            f"weights: {file.path} does not say which model it holds. Name it, as in model=mine, with its "
            "--config-dir."
        )
    if (model := weights.description.model) is not None and "model" not in request.values:
        check_model(stored.with_class(model), weights.state, weights.path)
    return weights


def check_model(model: Part, state: dict[str, Tensor], source: Path) -> None:
    """Compare one of our models with its saved `state`, adapters merged, before that model is built."""
    names_code = any(nodes_in(as_text(model.args)))  # which the config vets, and alone may build
    if (network := our_model_class(model)) is not None and not names_code:
        check_described(network, model.args, state, source)


def _names_model(request: Request) -> bool:
    has_own_task = request.values.get("task") not in (None, *tree.options("task"))
    return has_own_task or bool(request.values.keys() & {"model", "model._target_", "experiment"})


def _read_ours(file: WeightsFile) -> Weights | None:
    if export := Export.read(file.contents, file.metadata, file.path):
        description = _bounded(export.description, file.path)
        own_path = dict.fromkeys(description.embedded, str(file.path))
        task = description.task and replace(description.task, args=description.task.args | own_path)
        return Weights(file.path, replace(description, task=task), export.network, export.baseline)
    checkpoint = Checkpoint(file.contents, file.path)
    if not checkpoint.holds_task:
        return None
    description = _bounded(checkpoint.description, file.path)

    def moved(part: Part | None) -> Part | None:
        return part and replace(part, args=relocated(part.args, description.run_dir, file.path.parent.parent))

    description = replace(description, task=moved(description.task), data=moved(description.data))
    state = merged_state(checkpoint.network)
    if any("_orig_mod." in key for key in state):  # a user's own script compiled the model
        state = strip_prefixes({f"model.{key}": value for key, value in state.items()})
    return Weights(file.path, description, state, checkpoint.baseline, checkpoint.discriminator)


def _bounded(description: Description, path: Path) -> Description:
    """A pickle can hold one list many times over, as YAML's aliases do."""
    parts = (description.task, description.model, description.data)
    if expands_too_far([part.args for part in parts if part]):
        raise UserError(f"{path}: its saved settings expand without end. Use another copy of the file.")
    return description


def _read_published(file: WeightsFile, request: Request) -> Weights | None:
    for name, found in _readings(file, request):
        if found:
            description = Description(Part(name, found.task_args), Part(found.model, found.model_args))
            return Weights(file.path, description, found.state, discriminator=found.discriminator)
    return None


def _readings(file: WeightsFile, request: Request) -> Iterator[tuple[str, Imported | None]]:
    """Yield what each task makes of the file, the typed one first: by itself, and then through a library."""
    typed = tree.typed_task(request)
    tasks = {}
    for name in sorted(tree.options("task", request.config_dirs), key=lambda name: name != typed):
        node = tree.outline(request, {"task": name}).values["task"]
        if is_node(node):  # and not a file that other task files only build on
            tasks[name] = Component.of("task", node)
            yield name, _recognise(tasks[name], file, request)
    if not _names_own_model(request):
        for name in [typed] if typed in tasks else tasks:
            yield name, tasks[name].subclass_of(Task).recognise_by_library(file)


def _names_own_model(request: Request) -> bool:
    model = tree.outline(request, tree.typed_choices(request)).values.get("model")
    target = request.values.get("model._target_") or (model["_target_"] if is_node(model) else "")
    return not str(target).startswith("taskzoo.")


def _recognise(task: Component, file: WeightsFile, request: Request) -> Imported | None:
    try:
        return task.subclass_of(Task).recognise(file, _typed_arguments(task, request))
    except (LookupError, ValueError, TypeError, ZeroDivisionError) as error:
        if isinstance(error, UserError) or not task.target.startswith("taskzoo."):
            raise
        # Our readers take a network's size from its tensors' shapes.
        raise UserError(
            f"weights: {file.path} has the tensor names of a published {task.name} network, but not their "
            f"shapes ({error}). It may be a variant that taskzoo does not support."
        ) from error


def _typed_arguments(task: Component, request: Request) -> dict[str, Any]:
    typed = {
        each.key.removeprefix("task."): each for each in request.overrides if each.key.startswith("task.")
    }
    paths = task.path_arguments()
    return {
        name: absolute(each.key, each.as_path().value) if name in paths else each.value
        for name, each in typed.items()
    }
