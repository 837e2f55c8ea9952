"""Settles which of a node's keys belong to its class, when one file chose the class and another set the keys."""

import logging

from taskzoo.engine.config import tree
from taskzoo.engine.config.components import INSTRUCTIONS, Component, is_node
from taskzoo.engine.config.nested import Config, merged
from taskzoo.engine.config.request import Request
from taskzoo.engine.config.tree import Choices, Composition, UserFile

log = logging.getLogger(__name__)

#: The keys beside a node's arguments that the engine itself reads.
ENGINE_KEYS = {
    "task": ("name",),
    "model": ("name",),
    "data": ("name", "global_batch_size"),
    "optimizer": ("name",),
    "scheduler": ("name",),
    "logger": ("backend",),
}


def prefer_own_options(composition: Composition, request: Request) -> Config:
    """Return the config with the values of the user's own model, optimizer and the like put back on top.

    Our recipes come later in Hydra's order, but were not written for that class.
    """
    config = composition.config
    for group in ("model", "data", "optimizer", "scheduler"):
        if any(file.group == group for file in composition.user_files):
            for file in composition.user_files:
                if group in file.values and not (file.group == "task" and group in request.values):
                    config = merged(config, {group: file.values[group]})
    return config


def drop_inherited_keys(
    config: Config, composition: Composition, typed_choices: Choices, request: Request, saved: Config
) -> None:
    """Remove what was written for another class, such as a recipe's `scheduler.pct_start` under `cosine`.

    Keys that are typed or `saved` in a file of weights stay, so that a misspelt one is refused. So do those in
    the user's files, but for the arguments of a class that has been replaced.
    """
    for group, engine_keys in ENGINE_KEYS.items():
        if not is_node(node := config.get(group)):
            continue
        component = Component.of(group, node)
        typed = {key.split(".")[1] for key in request.values if key.startswith(f"{group}.")}
        for key in list(node):
            if key in (*engine_keys, *INSTRUCTIONS, *typed, *saved.get(group, ())) or component.takes(key):
                continue
            writers = [file for file in composition.user_files if key in (file.values.get(group) or ())]
            if not all(
                _is_overruled(file, group, composition, request)
                and _written_for(file, group, typed_choices, request).takes(key)
                for file in writers
            ):
                continue
            del node[key]
            if writers:
                log.info(
                    "%s.%s of %s.yaml is left out: %s has no such argument.",
                    group,
                    key,
                    writers[-1].name,
                    component.target,
                )


def _is_overruled(file: UserFile, group: str, composition: Composition, request: Request) -> bool:
    """Whether the group's class was chosen on top of this file."""
    if f"{group}._target_" in request.values:
        return True
    if file.group == group:
        return False
    return group in request.values or (file.group == "task" and "experiment" in composition.choices)


def _written_for(file: UserFile, group: str, typed_choices: Choices, request: Request) -> Component:
    """Return the group's class as it is without what was chosen on top of this file."""
    on_top = {group, "experiment" if file.group == "task" else group} - {file.group}
    choices = {name: choice for name, choice in typed_choices.items() if name not in on_top}
    node = tree.compose(request.command, choices, request.config_dirs).config.get(group)
    return Component.of(group, node if is_node(node) else {"_target_": "builtins.object"})
