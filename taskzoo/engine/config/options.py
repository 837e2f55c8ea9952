"""Decides the option of each group and the preset, so that the config is composed once."""

from pathlib import Path

from taskzoo.core.checkpoint import Description, Part
from taskzoo.engine.config import tree
from taskzoo.engine.config.components import Component, is_node, is_same_class
from taskzoo.engine.config.layers import data_sources, task_class
from taskzoo.engine.config.nested import contains, select
from taskzoo.engine.config.overrides import refuse_unknown_keys
from taskzoo.engine.config.request import Request
from taskzoo.engine.config.tree import Choices, Outline
from taskzoo.errors import UserError, check_choice

PRESETS = ("auto", "demo", "full", "tiny")
#: The groups whose file for the task a preset adds.
PRESET_GROUPS = {"full": (), "demo": ("demo",), "tiny": ("demo", "tiny")}


def decide(request: Request, saved: Description | None, saved_in: Path) -> tuple[Choices, str]:
    """Return the options, those of the preset among them, and the preset."""
    choices = tree.typed_choices(request, saved.task.name if saved and saved.task else None)
    if saved is not None:
        choices = _choices_for(saved, saved_in, request, choices)
    full = tree.outline(request, choices)
    _check_recipe(full, request)
    preset = str(request.values.get("preset", full.values["preset"]))
    check_choice("preset", preset, PRESETS)
    if preset == "auto":
        preset = "demo" if saved is None and _wants_demo(full, request) else "full"
    return _with_preset(preset, full, request), preset


def _with_preset(preset: str, full: Outline, request: Request) -> Choices:
    name = select(full.values, "task.name") or full.choices["task"]
    groups = (group for group in PRESET_GROUPS[preset] if name in tree.options(group, request.config_dirs))
    choices = full.requested | dict.fromkeys(groups, name)
    # An experiment beats its task's demo, so what makes it small comes after it.
    experiment = full.choices.get("experiment")
    if preset != "full" and experiment in tree.options("experiment_demo", request.config_dirs):
        choices["experiment_demo"] = experiment
    return choices


def _wants_demo(full: Outline, request: Request) -> bool:
    """Whether the user has named no recipe, no model and no data."""
    if any(request.values.get(key) for key in ("experiment", "model", "model._target_")):
        return False
    # A typo is answered before the classes, and so torch, are imported.
    refuse_unknown_keys(
        request, full.values, tree.outline(request, _with_preset("demo", full, request)).values
    )
    task = task_class(full.values)
    sources = [f"task.{name}" for name in (*task.sources, task.settings_argument)]
    sources += [f"data.{name}" for name in data_sources(Component.of("data", full.values.get("data")))]
    return not any(request.values.get(key, select(full.values, key)) for key in sources)


def _check_recipe(outline: Outline, request: Request) -> None:
    for file in outline.user_files:
        if file.group == "task" and list(file.values) == ["task"] and "task" in file.values["task"]:
            raise UserError(tree.missing_header(f"{file.name}.yaml"))
        for group in ("model", "data"):
            if file.group == "task" and group in request.values and is_node(file.values.get(group)):
                raise UserError(
                    f"{group}={request.values[group]} would have no effect, because {file.name}.yaml spells out "
                    f"{group} itself. Move that block to a file in {group}/."
                )
    _check_model_suits(outline, request)
    experiment = outline.choices.get("experiment")
    if experiment and "task" in request.values:
        owner = tree.outline(request, {"experiment": experiment}).choices["task"]
        # An experiment that names no task has the default one, and suits any.
        names_task = owner != _default_task(request) or experiment.split("_")[0] == owner
        if names_task and owner != outline.choices["task"]:
            raise UserError(f"experiment={experiment} belongs to task={owner}. Leave task= out.")


def _default_task(request: Request) -> str:
    return str(tree.outline(request, {}).choices["task"])


def _check_model_suits(outline: Outline, request: Request) -> None:
    """Refuse one of our models under another of our tasks."""
    task = outline.choices["task"]
    model = request.values.get("model")
    has_own_class = "task._target_" in request.values or any(
        contains(file.values, "task._target_") for file in outline.user_files
    )
    if has_own_class or model not in tree.options("model") or tree.task_of("model", model) == "none":
        return
    if model not in (suitable := tree.options_for("model", task, request.config_dirs)):
        raise UserError(
            f"model={model} is for task={tree.task_of('model', model)}, but the task is {task}. "
            f"Name that task, or choose from: {', '.join(suitable)}."
        )


def _choices_for(saved: Description, saved_in: Path, request: Request, typed: Choices) -> Choices:
    """Return the typed options, and those of the task and the model that the weights imply."""
    choices = dict(typed)
    if saved.task is not None and typed.keys() & {"task", "experiment"}:
        asked = tree.outline(request, typed)
        name = select(asked.values, "task.name") or asked.choices["task"]
        implied = _option_for("task", saved.task, request, {})
        if implied not in (None, name, asked.choices["task"]) and saved.task.name != name:
            if "task" in typed or asked.choices["task"] != _default_task(request):
                raise UserError(
                    f"weights: {saved_in} holds a {implied} model, but the task is {name}. "
                    f"Use task={implied}, or other weights."
                )
            choices["task"] = implied
    elif saved.task is not None:
        choices["task"] = _option_for("task", saved.task, request, {}) or _refuse_missing(
            "task", saved.task, saved_in
        )
    if saved.model is not None and "model" not in typed:
        present = tree.outline(request, choices).values.get("model")
        if not is_same_class(saved.model, present):
            if option := _option_for("model", saved.model, request, choices):
                choices["model"] = option
            elif saved.model.target is None:
                _refuse_missing("model", saved.model, saved_in)
    return choices


def _option_for(group: str, part: Part, request: Request, others: Choices) -> str | None:
    """Find the option by its name or, for a file from a user's own Trainer, by its class."""
    known = tree.options(group, request.config_dirs)
    if part.name in known:
        return part.name
    for option in known if part.target else ():
        if is_same_class(part, tree.outline(request, others | {group: option}).values.get(group)):
            return option
    return None


def _refuse_missing(group: str, part: Part, saved_in: Path) -> str:
    raise UserError(
        f"{saved_in} needs {group}={part.name or part.target}, which is not installed. "
        f"Add the --config-dir that has it, or name the {group} to load it into."
    )
