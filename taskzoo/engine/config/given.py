"""Tells the keys that the user gave, typed or in YAML files of their own, from those of our recipes."""

from collections.abc import Collection, Iterable
from typing import Any

from taskzoo.engine.config import overrides, tree
from taskzoo.engine.config.components import Component, is_node, parameters_of
from taskzoo.engine.config.nested import Config, is_under, leaves, link_target, select
from taskzoo.engine.config.request import Request, Typed
from taskzoo.engine.config.settings import Given
from taskzoo.engine.config.tree import Composition, UserFile

#: These ask for no particular value.
UNSET: tuple[Any, ...] = (None, "auto", [], {})
CHOSEN_BY_WEIGHTS = ("task", "model", "data", "model_recipe")


def given_keys(config: Config, composition: Composition, request: Request) -> dict[str, Given]:
    """`config` has neither the typed values nor those of any weights yet."""
    given: dict[str, Given] = {}
    for file in composition.user_files:
        for key, value in leaves(file.values):
            is_in_force = value not in UNSET and select(config, key) == value
            if is_in_force and not _spells_out_default(file, key, composition, request):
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


def _spells_out_default(file: UserFile, key: str, composition: Composition, request: Request) -> bool:
    """A file that names a class may list all its arguments, as ours do, and so may a copy of one of ours."""
    if not any(map(is_node, file.values.values())):
        return False
    value = select(file.values, key)
    group, _, name = key.partition(".")
    if file.defines(group) and is_node(node := composition.config.get(group)):
        parameter = parameters_of(Component.of(group, node).factory).get(name)
        if parameter is not None and parameter.default in (value, _as_tuple(value)):
            return True
    return bool(select(_shipped(composition, request), key) == value)


def _as_tuple(value: Any) -> Any:
    return tuple(value) if isinstance(value, list) else value


def _shipped(composition: Composition, request: Request) -> Config:
    """Return the config of our task and options of the same names, without the user's files."""
    names = {group: select(composition.config, f"{group}.name") for group in tree.GROUPS}
    choices = {group: name for group, name in names.items() if name in tree.options(group)}
    return tree.compose(request.command, choices).config
