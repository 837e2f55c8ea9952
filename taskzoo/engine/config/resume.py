"""The config of a resumed run: what was saved, under what is newly typed."""

import logging
import os
import re
import shlex
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from taskzoo.engine.config import environment, overrides, stored, tree
from taskzoo.engine.config.components import Component, parameters_of
from taskzoo.engine.config.draft import ConfigDraft, with_typed_paths
from taskzoo.engine.config.layers import yield_to_typed_amounts
from taskzoo.engine.config.nested import (
    Config,
    as_text,
    assign,
    contains,
    is_under,
    leaves,
    link_target,
    relocated,
    select,
)
from taskzoo.engine.config.request import Request, Typed, parse
from taskzoo.engine.config.settings import TrainSettings
from taskzoo.engine.config.trust import KnownCode
from taskzoo.engine.config.user_files import with_typed
from taskzoo.errors import UserError
from taskzoo.io.urls import is_url

log = logging.getLogger(__name__)

#: One variable, and at most a path after it, so that the user's own environment chooses the server.
URL_IN_VARIABLE = re.compile(r"\$\{oc\.env:\w+\}(/[\w./*-]*)?")
#: Groups whose option may be replaced. The others say what the saved weights and optimizer state mean.
REPLACEABLE = ("scheduler", "strategy", "logger", "callbacks")
FIXED_KEYS = (
    "preset",
    "weights",
    "model",
    "parameters.freeze",
    "parameters.lora_rank",
    "data.val_fraction",
    "data.split_seed",
    "data.folds",
    "data.fold",
    "data.train_on",
)
FIXED_CLASSES = ("task", "model", "data", "optimizer")


class Change(NamedTuple):
    """A typed value that is not the saved one."""

    before: Any
    now: Any

    @property
    def is_path(self) -> bool:
        return all(_is_absolute(each) or is_url(each) for each in self)


def newly_typed(request: Request, earlier: Sequence[str]) -> Request:
    """Drop the overrides that the run was already given, as a requeued job repeats them all."""
    known = {each.key: each for each in map(parse, earlier)}
    latest = {each.key: each for each in request.overrides}.values()
    fresh = [
        each for each in latest if each.key not in known or not stored.is_repeated(known[each.key], each)
    ]
    return replace(request, overrides=tuple(fresh)).without("resume", "run_dir")


def _is_absolute(value: object) -> bool:
    return isinstance(value, str) and os.path.isabs(value)


def _leads_elsewhere(typed: Typed, saved: Config) -> bool:
    """Whether this relative path was saved from another working directory, as after a project has moved."""
    before = select(saved, typed.key)
    text = typed.as_path().value
    if not (_is_absolute(before) and isinstance(text, str)):
        return False
    path = Path(text)
    parts = Path(before).parts
    return parts[len(parts) - len(path.parts) :] == path.parts and path.absolute() != Path(before)


def resumed_draft(
    saved: Config, request: Request, earlier: Sequence[str], folder: Path
) -> tuple[ConfigDraft, dict[str, Change]]:
    """`request` is all that was typed now, and `earlier` all that the run was given before."""
    fresh = newly_typed(request, earlier)
    latest = {each.key: each for each in request.without("resume", "run_dir", *fresh.values).overrides}
    moved = tuple(each for each in latest.values() if _leads_elsewhere(each, saved))
    fresh = replace(fresh, overrides=(*moved, *fresh.overrides))
    replaced = _replaced_groups(saved, fresh, folder)
    changes = {group: Change(_option(saved, group), choice) for group, choice in replaced.items()}
    old_folder = saved.get("run_dir")
    record = saved.get(environment.RECORD, {})
    # Outputs such as a logger's folder move along even if they have not been written yet.
    saved = {key: relocated(value, old_folder, folder, key not in tree.LISTS) for key, value in saved.items()}
    # With the last two, a saved file could pull in other files.
    left_out = (*replaced, environment.RECORD, "defaults", "hydra")
    saved = KnownCode(request, folder).vetted("", {key: saved[key] for key in saved if key not in left_out})
    today = _outline_today(saved, request, earlier, replaced)
    defaults = tree.outline(Request("train"), {}).values
    config = stored.with_newer_keys(environment.revived(saved, record, ()), defaults)
    config |= {"run_dir": as_text(str(folder)), "resume": None}
    for group, choice in replaced.items():  # the option alone, as the recipe was written for the old one
        config[group] = tree.outline(request, {group: choice}).values[group]
    links = {key: target for key, value in leaves(today.values) if (target := link_target(value))}
    # The saved config is resolved, but a newly typed value must still spread.
    for key, target in links.items():
        if contains(config, key) and any(is_under(each, target) for each in fresh.values):
            assign(config, key, f"${{{target}}}")
    yield_to_typed_amounts(config, fresh.values, batch=False)
    if "checkpoint.monitor" in fresh.values:
        config["checkpoint"]["mode"] = "auto"
    overrides.refuse_unknown_keys(fresh, config, {key: today.values[key] for key in FIXED_CLASSES})
    config = with_typed_paths(overrides.apply(config, fresh), fresh)
    environment.check_still_set(config, record)
    draft = ConfigDraft(request, config, today.choices)
    if record:  # an interpolation could build a `_target_`, as `oc.create` does
        KnownCode(request, folder).vetted("", draft.interpolated(folder))
    if "run_dir" in record:
        reading = environment.Reading(old_folder, frozenset(record["run_dir"]))
        draft = replace(draft, earlier_readings={("run_dir",): reading})
    resolved = draft.resolved()
    _check_urls(config, resolved, request, today.values)
    changes |= _changed_values(resolved, defaults | saved, fresh)
    if read := sorted({name for each in environment.readings(config).values() for name in each.variables}):
        log.info("The run reads %s from the environment again.", ", ".join(read))
    fixed = [key for key in _fixed_keys(resolved, links) if key not in (each.key for each in moved)]
    for key, change in changes.items():
        if _is_fixed(key, fixed):
            raise UserError(_cannot_change(f"{key}={change.now}", folder))
    given = with_typed({}, (each for each in overrides.typed_values(fresh) if each.key in changes))
    return replace(draft, given=given), changes


def _check_urls(config: Config, resolved: Config, request: Request, today: Config) -> None:
    """A saved file could send any variable to a server of its choice, as a part of the data's URL."""
    for place, (expression, _) in environment.readings(config).items():
        key = ".".join(place)
        has_url = any(is_url(value) for _, value in leaves({key: select(resolved, key)}))
        if place[0] != "data" or not has_url or URL_IN_VARIABLE.fullmatch(str(expression)):
            continue
        if expression not in (request.values.get(key), select(today, key)):
            raise UserError(
                f"The run had {key}={expression}, and a saved file may not send the environment to a server. "
                "Type that key yourself, or add the --config-dir whose YAML has it."
            )


def _option(saved: Config, group: str) -> Any:
    return select(saved, "logger.backend" if group == "logger" else f"{group}.name")


def _replaced_groups(saved: Config, fresh: Request, folder: Path) -> tree.Choices:
    replaced = {}
    for group, choice in tree.typed_choices(fresh).items():
        if choice == _option(saved, group):
            continue
        if group not in REPLACEABLE:
            raise UserError(_cannot_change(f"{group}={choice}", folder))
        replaced[group] = choice
    return replaced


def _outline_today(
    saved: Config, request: Request, earlier: Sequence[str], replaced: tree.Choices
) -> tree.Outline:
    """Outline the run's options as they are installed now. Only their links and key names are used."""
    named = {group: select(saved, f"{group}.name") for group in ("task", "model", "data")}
    named |= {each.key: each.value for each in map(parse, earlier) if each.key in tree.GROUPS} | replaced

    def is_installed(group: str, choice: Any) -> bool:
        wanted = choice if isinstance(choice, list) else [choice]
        return bool(wanted) and set(map(str, wanted)) <= set(tree.options(group, request.config_dirs))

    choices = {group: choice for group, choice in named.items() if is_installed(group, choice)}
    return tree.outline(request, choices)


def _changed_values(config: Config, saved: Config, fresh: Request) -> dict[str, Change]:
    changes = {}
    for key in (each.key for each in overrides.typed_values(fresh)):
        section, _, name = key.partition(".")
        if section not in TrainSettings.model_fields:
            raise UserError(
                f"{key} served only to fill in other keys when the run began. Set those keys themselves."
            )
        change = Change(select(saved, key), select(config, key))
        is_same = change.before == change.now
        if "oc.env" in str(typed := fresh.values[key]):  # changes are printed and logged
            change = Change(change.before, typed)
            is_same = is_same or change.before == typed
        if section in FIXED_CLASSES:
            factory = Component.of(section, saved[section]).factory
            if name == "_target_":  # a class may have several import paths
                is_same = factory is Component.of(section, config[section]).factory
            elif not contains(saved, key) and name in parameters_of(factory):
                is_same = change.now == parameters_of(factory)[name].default
        if not is_same:
            changes[key] = change
    return changes


def _fixed_keys(config: Config, links: dict[str, str]) -> list[str]:
    """Return the keys that say what the weights mean, or which samples were held out."""
    fixed = [*FIXED_KEYS, *(f"{section}._target_" for section in FIXED_CLASSES)]
    for section in ("task", "data"):
        component = Component.of(section, config[section])
        names = (
            *getattr(component.factory, "inherited", ()),
            *getattr(component.factory, "fixed_on_resume", ()),
        )
        # A file may have moved. Whether it is still the same file is for its reader to check.
        fixed += [f"{section}.{name}" for name in names if name not in component.path_arguments()]
    fixed += [target for key, target in links.items() if _is_fixed(key, fixed)]
    return fixed + [key for key, target in links.items() if _is_fixed(target, fixed)]


def _is_fixed(key: str, fixed: Sequence[str]) -> bool:
    return any(is_under(key, each) for each in fixed)


def _cannot_change(setting: str, folder: Path) -> str:
    return (
        f"{setting} differs from the run in {folder}, and resuming cannot change it. "
        f"To start a new run from it, use weights={shlex.quote(str(folder / 'checkpoints' / 'last.ckpt'))}."
    )
