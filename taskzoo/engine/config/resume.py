"""The config of a resumed run: what was saved, under what is newly typed."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from taskzoo.engine.config import overrides, tree
from taskzoo.engine.config.components import Component
from taskzoo.engine.config.draft import Draft, with_typed_paths
from taskzoo.engine.config.layers import yield_to_typed_amounts
from taskzoo.engine.config.nested import (
    Config,
    as_text,
    assign,
    contains,
    leaves,
    link_target,
    relocated,
    select,
)
from taskzoo.engine.config.request import Request, Typed, parse
from taskzoo.engine.config.settings import TrainSettings
from taskzoo.engine.config.trust import KnownCode
from taskzoo.errors import UserError

#: Groups whose option may be replaced. The others say what the saved weights and optimizer state mean.
REPLACEABLE = ("scheduler", "strategy", "logger", "callbacks")
FIXED_KEYS = ("preset", "weights", "parameters.freeze", "parameters.lora_rank")
FIXED_CLASSES = ("task", "model", "data", "optimizer")


def newly_typed(request: Request, earlier: Sequence[str]) -> Request:
    """Drop the overrides that the run was already given, as a requeued job repeats them all."""
    known = {each.key: each for each in map(parse, earlier)}
    latest = {each.key: each for each in request.overrides}.values()
    fresh = [each for each in latest if each.key not in known or not _same(known[each.key], each)]
    return replace(request, overrides=tuple(fresh)).without("resume", "run_dir")


def _same(earlier: Typed, now: Typed) -> bool:
    # Release 1 saved paths in quotes, so there 2024 is text.
    return bool(earlier.value in (now.value, now.raw))


def resumed_draft(saved: Config, request: Request, earlier: Sequence[str], folder: Path) -> Draft:
    """`request` is all that was typed now, and `earlier` all that the run was given before."""
    fresh = newly_typed(request, earlier)
    replaced = _replaced_groups(saved, fresh, folder)
    old_folder = saved.get("run_dir")
    # Outputs such as a logger's folder move along even if they have not been written yet.
    saved = {key: relocated(value, old_folder, folder, key not in tree.LISTS) for key, value in saved.items()}
    left_out = (*replaced, "defaults", "hydra")  # with the last two, a saved file could pull in other files
    saved = KnownCode(request, folder).vetted("", {key: saved[key] for key in saved if key not in left_out})
    today = _composed_today(saved, request, earlier, replaced)
    defaults = tree.compose("train", {}).config
    config = {key: as_text(_completed(key, defaults.get(key), value)) for key, value in saved.items()}
    config = defaults | config | {"run_dir": as_text(str(folder)), "resume": None}
    for group, choice in replaced.items():  # the option alone, as the recipe was written for the old one
        config[group] = tree.compose("train", {group: choice}, request.config_dirs).config[group]
    links = {key: target for key, value in leaves(today.config) if (target := link_target(value))}
    for (
        key,
        target,
    ) in links.items():  # the saved config is resolved, but a newly typed value must still spread
        if contains(config, key) and any(f"{each}.".startswith(f"{target}.") for each in fresh.values):
            assign(config, key, f"${{{target}}}")
    yield_to_typed_amounts(config, fresh.values, batch=False)
    if "checkpoint.monitor" in fresh.values:
        config["checkpoint"]["mode"] = "auto"
    overrides.refuse_unknown_keys(fresh, config, {key: today.config[key] for key in FIXED_CLASSES})
    config = with_typed_paths(overrides.apply(config, overrides.typed_values(fresh)), fresh)
    draft = Draft(request, config, today.choices)
    _refuse_changes(draft.resolved(), defaults | saved, fresh, links, folder)
    return draft


def _completed(key: str, default: Any, saved: Any) -> Any:
    """Add the engine's keys that came after the run began. For a class, its constructor's defaults stand in."""
    is_section = key not in tree.GROUPS and isinstance(default, dict) and isinstance(saved, dict)
    return default | saved if is_section else saved


def _replaced_groups(saved: Config, fresh: Request, folder: Path) -> tree.Choices:
    replaced = {}
    for group, choice in tree.typed_choices(fresh).items():
        if choice == select(saved, "logger.backend" if group == "logger" else f"{group}.name"):
            continue
        if group not in REPLACEABLE:
            raise UserError(_cannot_change(f"{group}={choice}", folder))
        replaced[group] = choice
    return replaced


def _composed_today(
    saved: Config, request: Request, earlier: Sequence[str], replaced: tree.Choices
) -> tree.Composition:
    """Compose the run's options as they are installed now. Only their links and key names are used."""
    named = {group: select(saved, f"{group}.name") for group in ("task", "model", "data")}
    named |= {each.key: each.value for each in map(parse, earlier) if each.key in tree.GROUPS} | replaced

    def is_installed(group: str, choice: Any) -> bool:
        wanted = choice if isinstance(choice, list) else [choice]
        return bool(wanted) and set(map(str, wanted)) <= set(tree.options(group, request.config_dirs))

    choices = {group: choice for group, choice in named.items() if is_installed(group, choice)}
    return tree.compose("train", choices, request.config_dirs)


def _refuse_changes(
    config: Config, saved: Config, fresh: Request, links: dict[str, str], folder: Path
) -> None:
    model_links = {target for key, target in links.items() if key.startswith("model.")}
    for key in fresh.values:
        section, _, name = key.partition(".")
        if section not in TrainSettings.model_fields and not tree.is_group(key, fresh.config_dirs):
            raise UserError(
                f"{key} served only to fill in other keys when the run began. Set those keys themselves."
            )
        if name == "_target_" and section in FIXED_CLASSES:
            is_changed = (
                Component.of(section, config[section]).factory
                is not Component.of(section, saved[section]).factory
            )
        else:
            is_fixed = key in (*FIXED_KEYS, *model_links) or key.startswith("model.")
            is_changed = is_fixed and select(config, key) != select(saved, key)
        if is_changed:
            raise UserError(_cannot_change(f"{key}={select(config, key)}", folder))


def _cannot_change(setting: str, folder: Path) -> str:
    return (
        f"{setting} differs from the run in {folder}, and resuming cannot change it. "
        f"To start a new run from it, use weights={folder / 'checkpoints' / 'last.ckpt'}."
    )
