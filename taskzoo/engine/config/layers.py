"""Layers the config of a new command: the groups, a preset, the weights, and last what the user typed."""

import copy
import itertools
from collections.abc import Collection, Mapping
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from taskzoo.core.checkpoint import Description, Part, without_extra_losses
from taskzoo.engine.config import overrides, tree
from taskzoo.engine.config.components import INSTRUCTIONS, WITHHELD, Component, import_target, is_node
from taskzoo.engine.config.draft import SINGLE, Draft, with_typed_paths
from taskzoo.engine.config.given import given_keys, is_given
from taskzoo.engine.config.nested import (
    Config,
    as_text,
    assign,
    contains,
    is_same_value,
    is_under,
    leaves,
    link_target,
    select,
)
from taskzoo.engine.config.ownership import drop_inherited_keys, prefer_own_options
from taskzoo.engine.config.request import Request
from taskzoo.engine.config.tree import Choices, Composition
from taskzoo.engine.config.trust import KnownCode
from taskzoo.errors import UserError, check_choice

if TYPE_CHECKING:
    from taskzoo.core.data import DataModule
    from taskzoo.core.preparable import Preparable

NEW_RUN_COMMANDS = ("train", "benchmark", "check")
PRESETS = ("auto", "demo", "full", "tiny")
#: The beginnings of the keys that only training reads.
TRAINING_KEYS = (
    "checkpoint.every",
    "checkpoint.keep_every",
    "optimizer.",
    "parameters.",
    "scheduler.",
    "trainer.accumulate_grad_batches",
    "trainer.check_val_every_n_epoch",
    "trainer.gradient_clip_",
    "trainer.limit_train_batches",
    "trainer.max_epochs",
    "trainer.max_steps",
    "trainer.min_",
    "trainer.val_check_interval",
)
#: What the DataModule base takes, as opposed to a task's preprocessing.
LOADER_KEYS = (
    "split",
    "batch_size",
    "global_batch_size",
    "val_batch_size",
    "num_workers",
    "on_error",
    "seed",
)


def new_draft(request: Request, saved: Description | None = None, saved_in: Path = Path()) -> Draft:
    """`saved` describes the weights that the command names, in the file `saved_in`."""
    choices = tree.typed_choices(request, saved.task.name if saved and saved.task else None)
    if saved is not None:
        choices = _choices_for(saved, saved_in, request, choices)
    composition = tree.compose(request.command, choices, request.config_dirs)
    _check_recipe(composition, request)
    small = {preset: _with_preset(preset, composition, choices, request) for preset in ("demo", "tiny")}
    if saved is None:
        overrides.refuse_unknown_keys(request, *(each.config for each in (composition, *small.values())))
    preset = _choose_preset(composition.config, request, has_weights=saved is not None)
    composition = small.get(preset, composition)
    for file in composition.shadowed:
        raise UserError(f"{file} would not be used, because taskzoo has a file of that name. Rename it.")
    config = prefer_own_options(composition, request)
    _name_after_options(config, composition)
    _take_hydra_keys(config, composition)
    given = given_keys(config, composition, request)
    _yield_to_own_length(config, composition, given)
    draft = Draft(request, config, composition.choices, given)
    taken: Config = {}
    if saved is not None:
        draft, taken = _under_weights(draft, saved, saved_in, composition.experiment_keys)
    yield_to_typed_amounts(draft.config, request.values)
    overrides.refuse_unknown_keys(request, draft.config)
    config = _with_typed_values(draft.config, request, composition.choices)
    config["preset"] = preset
    if preset != "full":
        assign(config, "data.demo", True)
    drop_inherited_keys(config, composition, choices, request, taken)
    draft = replace(draft, config=config)
    draft.check_extra_keys(composition.user_files)
    draft.check_shared_keys()
    return _for_inference(draft) if request.command in ("eval", "predict", "export") else draft


def _for_inference(draft: Draft) -> Draft:
    """Hold only typed keys to account, since the user's YAML files serve training too."""
    typed = {key: given for key, given in draft.given.items() if given.file is None}
    command = draft.request.command
    for key, given in typed.items():
        if key.startswith(TRAINING_KEYS):
            raise UserError(f"{given.in_words(key)} has no effect: {command} does not train. Leave it out.")
    return replace(draft, given=typed)


def _task_class(config: Config) -> "type[Preparable]":
    from taskzoo.core.task import Task  # here, so that a typo is answered before torch is loaded

    return Component.of("task", config.get("task")).subclass_of(Task)


def _data_class(config: Config) -> "type[DataModule[Any, Any]]":
    from taskzoo.core.data import DataModule

    return Component.of("data", config.get("data")).subclass_of(DataModule)


def data_sources(data: Component) -> list[str]:
    """Return the arguments by which a user names their own data."""
    roots = [name for name in data.path_arguments() if name.endswith("root")]
    return [*roots, *_data_class({"data": {"_target_": data.target}}).sources]


def names_data(data: Component) -> bool:
    return any(data.get(name) for name in data_sources(data))


# Presets and recipes.


def _with_preset(preset: str, full: Composition, choices: Choices, request: Request) -> Composition:
    if request.values.get("preset", full.config["preset"]) not in (
        preset,
        "auto" if preset == "demo" else None,
    ):
        return full
    name = select(full.config, "task.name") or full.choices["task"]
    groups = ("demo", "tiny") if preset == "tiny" else ("demo",)
    overlays = {group: name for group in groups if name in tree.options(group, request.config_dirs)}
    return tree.compose(request.command, choices | overlays, request.config_dirs) if overlays else full


def _choose_preset(config: Config, request: Request, has_weights: bool) -> str:
    asked = request.values.get("preset", config["preset"])
    check_choice("preset", asked, PRESETS)
    if asked != "auto":
        return str(asked)
    if has_weights or any(request.values.get(key) for key in ("experiment", "model", "model._target_")):
        return "full"
    task = _task_class(config)
    sources = [f"task.{name}" for name in (*task.sources, task.settings_argument)]
    sources += [f"data.{name}" for name in data_sources(Component.of("data", config.get("data")))]
    return "full" if any(request.values.get(key, select(config, key)) for key in sources) else "demo"


def _check_recipe(composition: Composition, request: Request) -> None:
    for file in composition.user_files:
        if file.group == "task" and list(file.values) == ["task"] and "task" in file.values["task"]:
            raise UserError(tree.missing_header(f"{file.name}.yaml"))
        for group in ("model", "data"):
            if file.group == "task" and group in request.values and is_node(file.values.get(group)):
                raise UserError(
                    f"{group}={request.values[group]} would have no effect, because {file.name}.yaml spells out "
                    f"{group} itself. Move that block to a file in {group}/."
                )
    _check_model_suits(composition, request)
    experiment = composition.choices.get("experiment")
    if experiment and "task" in request.values:
        owner = tree.compose(request.command, {"experiment": experiment}, request.config_dirs).choices["task"]
        default = tree.compose(request.command, {}, request.config_dirs).choices["task"]
        # An experiment that names no task composes with the default one, and suits any.
        if owner != composition.choices["task"] and (owner != default or experiment.split("_")[0] == default):
            raise UserError(f"experiment={experiment} belongs to task={owner}. Leave task= out.")


def _check_model_suits(composition: Composition, request: Request) -> None:
    """Refuse one of our models under another of our tasks."""
    task = composition.choices["task"]
    model = request.values.get("model")
    has_own_class = "task._target_" in request.values or any(
        contains(file.values, "task._target_") for file in composition.user_files
    )
    if has_own_class or model not in tree.options("model") or tree.task_of("model", model) == "none":
        return
    if model not in (suitable := tree.options_for("model", task, request.config_dirs)):
        raise UserError(
            f"model={model} is for task={tree.task_of('model', model)}, but the task is {task}. "
            f"Name that task, or choose from: {', '.join(suitable)}."
        )


def _name_after_options(config: Config, composition: Composition) -> None:
    for group in SINGLE:
        node = config.get(group)
        if is_node(node) and "name" not in node and not Component.of(group, node).takes("name"):
            node["name"] = composition.choices.get(group) or composition.choices["task"]


def _take_hydra_keys(config: Config, composition: Composition) -> None:
    for file in composition.user_files:
        if (run_dir := select(file.values, "hydra.run.dir")) is not None:
            config["run_dir"] = run_dir
        for key, value in leaves(file.values):
            is_so_anyway = key == "hydra.job.chdir" and not value
            if key.startswith(("hydra.job", "hydra.callbacks")) and not is_so_anyway:
                raise UserError(
                    f"{key} of {file.name}.yaml has no effect: a run manages its own folder and log. Remove it."
                )


def _yield_to_own_length(config: Config, composition: Composition, given: Collection[str]) -> None:
    """A length in the user's file replaces our recipe's in the other unit, which might end the run first."""
    for key, other in itertools.permutations(("trainer.max_steps", "trainer.max_epochs")):
        if key in given and not any(contains(file.values, other) for file in composition.user_files):
            assign(config, other, None)


# Weights.


def _choices_for(saved: Description, saved_in: Path, request: Request, typed: Choices) -> Choices:
    """Return the typed options, and those of the task and the model that the weights imply."""
    choices = dict(typed)
    if saved.task is not None and typed.keys() & {"task", "experiment"}:
        asked = tree.compose(request.command, typed, request.config_dirs)
        name = select(asked.config, "task.name") or asked.choices["task"]
        implied = _option_for("task", saved.task, request, {})
        if implied not in (None, name, asked.choices["task"]) and saved.task.name != name:
            if "task" in typed or asked.choices["task"] != tree.compose(request.command, {}).choices["task"]:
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
        present = tree.compose(request.command, choices, request.config_dirs).config.get("model")
        if not _is_same(saved.model, present):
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
        if _is_same(
            part,
            tree.compose(request.command, others | {group: option}, request.config_dirs).config.get(group),
        ):
            return option
    return None


def _is_same(part: Part, node: Any) -> bool:
    if not is_node(node):
        return False
    if part.target is None:
        return bool(node.get("name") == part.name)
    if part.target.rpartition(".")[2] != node["_target_"].rpartition(".")[2]:
        return False
    factory = import_target("", node["_target_"])  # a class may have several import paths
    return part.target in (node["_target_"], f"{factory.__module__}.{factory.__qualname__}")


def _refuse_missing(group: str, part: Part, saved_in: Path) -> str:
    raise UserError(
        f"{saved_in} needs {group}={part.name or part.target}, which is not installed. "
        f"Add the --config-dir that has it, or name the {group} to load it into."
    )


def _under_weights(
    draft: Draft, saved: Description, saved_in: Path, experiment_keys: Collection[str]
) -> tuple[Draft, Config]:
    """Return the draft with what the weights say, and those arguments by group."""
    request = draft.request
    config = copy.deepcopy(draft.config)
    known = KnownCode(request, saved_in)
    asked = [key for key, given in draft.given.items() if not given.is_default]
    taken: Config = {}
    is_new_run = request.command in NEW_RUN_COMMANDS
    names_recipe = bool(request.values.keys() & {"task", "experiment"})
    if saved.task is not None:
        if not names_recipe:
            _take_class(config, "task", saved.task, request, known)
        task = _task_class(config)
        if is_new_run:
            inherited = {key: each for key, each in saved.task.args.items() if key in task.inherited}
            taken["task"] = _carried("task", task, saved.task, [*asked, *experiment_keys]) | inherited
        else:
            taken["task"] = saved.task.args
        if request.command != "eval":
            taken["task"] = without_extra_losses(taken["task"])
    if saved.data is not None and is_new_run:
        taken["data"] = _carried("data", _data_class(config), saved.data, [*asked, *experiment_keys])
    elif saved.data is not None:
        if "data" not in request.values and not names_recipe:
            _take_class(config, "data", saved.data, request, known)
        taken["data"] = _preprocessing(config, saved.data, request, asked)
    if saved.model is not None and "model" not in request.values:
        _take_class(config, "model", saved.model, request, known)
        taken["model"] = saved.model.args
    for group in ("data", "model", "task"):
        arguments = {key: value for key, value in taken.get(group, {}).items() if key not in INSTRUCTIONS}
        for key, value in as_text(known.vetted(group, arguments)).items():
            if group == "model" and (link := link_target(config[group].get(key))):
                assign(config, link, value)
            else:
                config[group][key] = value
    _restore_secrets(config, draft, saved_in)
    return _settled(draft, replace(draft, config=config), saved_in), taken


def _restore_secrets(config: Config, own: Draft, saved_in: Path) -> None:
    """A saved file may not read the environment, so what it withholds must come from the user's own config."""
    for key in [key for key, value in leaves(config) if value == WITHHELD]:
        is_typed = any(is_under(key, each) for each in own.request.values if "." in each)
        if not (is_typed or "${" in str(select(own.config, key))):
            raise UserError(
                f"{saved_in} does not hold {key}, which its run took from the environment. "
                f"Give it again, as in '++{key}=${{oc.env:NAME}}'."
            )
        assign(config, key, select(own.config, key))


def _settled(own: Draft, under_weights: Draft, saved_in: Path) -> Draft:
    """Weights overrule the defaults of the user's classes. Anything else in the user's files must agree."""
    replaced = [
        key
        for key, given in own.given.items()
        if given.file and select(own.config, key) != select(under_weights.config, key)
    ]
    if asked := [key for key in replaced if not own.given[key].is_default]:
        # Paths and interpolations compare only when they are resolved.
        wanted, found = (
            replace(each, config=_with_typed_values(each.config, own.request, own.choices)).resolved()
            for each in (own, under_weights)
        )
        for key in asked:
            if not is_same_value(select(wanted, key), value := select(found, key)):
                raise UserError(
                    f"{own.given[key].in_words(key)} has no effect, because {saved_in} says {value}. "
                    "Type the key to overrule the weights, or leave it out of the file."
                )
    return replace(under_weights, given={key: own.given[key] for key in own.given if key not in replaced})


def _carried(group: str, owner: type, part: Part, chosen: Collection[str]) -> Config:
    """Return the saved arguments that a new run keeps, since none of the `chosen` keys says otherwise."""
    names = set(getattr(owner, "carried", ())) - _set_aside(group, owner, chosen)
    return {
        name: each
        for name, each in part.args.items()
        if name in names and not is_given(f"{group}.{name}", chosen)
    }


def _set_aside(group: str, owner: type, chosen: Collection[str]) -> set[str]:
    """Return the arguments that belong with one of the `chosen` keys, and so not with the weights."""
    leaders: Mapping[str, Collection[str]] = getattr(owner, "belongs_with", {})
    return {
        each for name in leaders if is_given(f"{group}.{name}", chosen) for each in (name, *leaders[name])
    }


def _take_class(config: Config, group: str, part: Part, request: Request, known: KnownCode) -> None:
    if part.target is None or _is_same(part, config.get(group)) or f"{group}._target_" in request.values:
        return
    target = known.vetted(
        group, {**part.args, "_target_": part.target} if group == "model" else {"_target_": part.target}
    )["_target_"]
    node = config.get(group) or {}
    # Another model's arguments mean nothing to this one, but for those that follow the task's.
    kept = {
        key: value
        for key, value in node.items()
        if group != "model" or (link_target(value) and key in part.args)
    }
    config[group] = kept | {"_target_": target} | ({"name": as_text(part.name)} if part.name else {})


def _preprocessing(config: Config, part: Part, request: Request, asked: Collection[str]) -> Config:
    """Preprocessing carries over unless the user asks for another, and the data's place likewise."""
    data = Component.of("data", config.get("data"))
    sources = {f"data.{name}" for name in data_sources(data)}
    skipped = {*LOADER_KEYS, *(key for key, value in config["data"].items() if link_target(value))}
    skipped |= _set_aside("data", _data_class(config), asked)
    if request.command == "predict" or any(
        key in sources or key.startswith("sets") for key in (*request.values, *asked)
    ):
        skipped |= {*_data_class(config).locations, *data.path_arguments()}
    return {key: value for key, value in part.args.items() if key not in skipped}


# Typed values.


def yield_to_typed_amounts(config: Config, typed: Mapping[str, Any], batch: bool = True) -> None:
    """A typed length replaces the one in the other unit, and a typed batch size the global one."""
    for given, other in (("max_steps", "max_epochs"), ("max_epochs", "max_steps")):
        if typed.get(f"trainer.{given}") is not None:
            assign(config, f"trainer.{other}", None)
    if batch and typed.keys() & {"data.batch_size", "trainer.accumulate_grad_batches"}:
        assign(config, "data.global_batch_size", None)


def _with_typed_values(layers: Config, request: Request, choices: Choices) -> Config:
    values = overrides.typed_values(request)
    config = with_typed_paths(overrides.apply(layers, values), request)
    task = _task_class(config)
    key = f"task.{task.settings_argument}"
    # A checkpoint already holds what the file that it was trained from said.
    if select(config, key) is None or not (request.command in NEW_RUN_COMMANDS or key in request.values):
        return config
    layers = copy.deepcopy(layers)
    arguments = Component.of("task", Draft(request, config, choices).resolved()["task"]).arguments
    for name, value in task.settings(arguments).items():
        assign(layers, link_target(select(layers, name)) or name, as_text(value))
    yield_to_typed_amounts(layers, request.values)
    return with_typed_paths(overrides.apply(layers, values), request)
