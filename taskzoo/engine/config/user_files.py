"""What the user's own YAML files change: whose values win, and which keys count as given."""

import itertools
from collections.abc import Collection, Iterable
from typing import Any

from taskzoo.engine.config import overrides, tree
from taskzoo.engine.config.components import Component, is_node, parameters_of
from taskzoo.engine.config.draft import SINGLE, ConfigDraft
from taskzoo.engine.config.nested import (
    Config,
    assign,
    contains,
    is_under,
    leaves,
    link_target,
    merged,
    select,
)
from taskzoo.engine.config.request import Request, Typed
from taskzoo.engine.config.settings import Given
from taskzoo.engine.config.tree import Composition, ConfigFile
from taskzoo.errors import UserError

#: These ask for no particular value.
UNSET: tuple[Any, ...] = (None, "auto", [], {})
CHOSEN_BY_WEIGHTS = ("task", "model", "data", "model_recipe")


def with_user_files(composition: Composition, request: Request) -> ConfigDraft:
    """Return the first draft, which has neither the typed values nor those of any weights."""
    config, files = composition.config, composition.user_files
    # Our recipes come later in Hydra's order, but were not written for the user's own model or optimizer.
    for group in ("model", "data", "optimizer", "scheduler"):
        for file in files if any(each.group == group for each in files) else ():
            if group in file.values and not (file.group == "task" and group in request.values):
                config = merged(config, {group: file.values[group]})
    for group in SINGLE:
        node = config.get(group)
        if is_node(node) and "name" not in node and not Component.of(group, node).takes("name"):
            node["name"] = composition.choices.get(group) or composition.choices["task"]
    for file in files:
        _take_hydra_keys(config, file)
    given = _given_keys(config, composition, request)
    # A length in the user's file replaces our recipe's in the other unit, which might end the run first.
    for key, other in itertools.permutations(("trainer.max_steps", "trainer.max_epochs")):
        if key in given and not any(contains(file.values, other) for file in files):
            assign(config, other, None)
    return ConfigDraft(request, config, composition.choices, given)


def _take_hydra_keys(config: Config, file: ConfigFile) -> None:
    if (run_dir := select(file.values, "hydra.run.dir")) is not None:
        config["run_dir"] = run_dir
    for key, value in leaves(file.values):
        if key.startswith(("hydra.job", "hydra.callbacks")) and (value or key != "hydra.job.chdir"):
            raise UserError(
                f"{key} of {file.name}.yaml has no effect: a run manages its own folder and log. Remove it."
            )


def _given_keys(config: Config, composition: Composition, request: Request) -> dict[str, Given]:
    # Our options of the same names, without the user's files.
    names = {group: select(config, f"{group}.name") for group in tree.GROUPS}
    ours = {group: name for group, name in names.items() if name in tree.options(group)}
    shipped = tree.outline(Request(request.command), ours).values if composition.user_files else {}
    given: dict[str, Given] = {}
    for file in composition.user_files:
        for key, value in leaves(file.values):
            is_in_force = value not in UNSET and select(config, key) == value
            if is_in_force and not _spells_out_default(file, key, config, shipped):
                is_default = file.group in CHOSEN_BY_WEIGHTS or file.defines(key.partition(".")[0])
                given[key] = Given(value, f"{file.name}.yaml", is_default)
    given = with_typed(given, overrides.typed_values(request))
    return {key: each for key, each in given.items() if link_target(each.value) in (None, *given)}


def with_typed(given: dict[str, Given], values: Iterable[Typed]) -> dict[str, Given]:
    for typed in values:
        for key, value in leaves({typed.key: typed.value}):
            given = {name: each for name, each in given.items() if not is_under(name, key)}
            if value not in UNSET and not typed.deletes:
                given[key] = Given(value)
    return given


def is_given(key: str, given: Collection[str]) -> bool:
    """Whether the user gave this key, or an entry of it."""
    return any(is_under(each, key) for each in given)


def _spells_out_default(file: ConfigFile, key: str, config: Config, shipped: Config) -> bool:
    """A file that names a class may list all its arguments, as ours do, and so may a copy of one of ours."""
    if not any(map(is_node, file.values.values())):
        return False
    value = select(file.values, key)
    group, _, name = key.partition(".")
    if file.defines(group) and is_node(node := config.get(group)):
        parameter = parameters_of(Component.of(group, node).factory).get(name)
        as_default = tuple(value) if isinstance(value, list) else value
        if parameter is not None and parameter.default in (value, as_default):
            return True
    return bool(select(shipped, key) == value)
