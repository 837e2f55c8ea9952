"""The config of a resumed run: what was saved, under what is newly typed."""

from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from taskzoo.engine.config import tree
from taskzoo.engine.config.nested import Config, assign, contains, leaves, select
from taskzoo.engine.config.request import Request, literal, parse
from taskzoo.engine.config.settings import (
    configure,
    link_target,
    option_name,
    relocated,
    replace_length,
    with_named_options,
)
from taskzoo.engine.run_folder import RunFolder
from taskzoo.errors import UserError

if TYPE_CHECKING:
    from taskzoo.engine.weights import Weights

NAMED_GROUPS = ("model", "data", "optimizer", "scheduler", "strategy", "logger")
FIXED = ("task", "model", "data", "optimizer", "experiment", "preset", "weights")


def training_config(request: Request) -> tuple[Config, "Weights | None", list[str]]:
    """Return the config of a new or resumed run, its weights, and all overrides that it has been given."""
    resume, run_dir = request.values.get("resume"), request.values.get("run_dir")
    if resume == "auto" and run_dir is None:
        raise UserError("resume=auto needs a fixed folder to look in. Add run_dir=DIR.")
    texts = [each.text for each in request.without("resume", "run_dir").overrides]
    if resume is not None:
        folder = RunFolder(Path(str(run_dir if resume == "auto" else resume)).expanduser().absolute())
        if resume != "auto" and run_dir is not None and Path(run_dir).expanduser().absolute() != folder.path:
            raise UserError("A resumed run stays in its folder. Leave run_dir out, or copy the folder first.")
        if (saved := folder.read("config.yaml")) is not None:
            if not isinstance(saved, dict) or "resume" not in saved:
                raise UserError(f"resume: {folder.path} does not hold a training run.")
            earlier = folder.read("overrides.yaml", [])
            fresh = newly_typed(request, earlier)
            return (
                resumed_config(saved, fresh, folder.path),
                None,
                earlier + [each.text for each in fresh.overrides],
            )
        if resume != "auto":
            raise UserError(
                f"resume: {folder.path} is not a run folder. Name the folder that holds config.yaml."
            )
    config, weights = configure(request)
    return config | {"resume": None}, weights, texts


def newly_typed(request: Request, earlier: list[str]) -> Request:
    """Drop the overrides that the run was already given, as a requeued job repeats them all."""
    known = {each.key: each.value for each in map(parse, earlier)}
    latest = {each.key: each for each in request.overrides}.values()
    fresh = [each for each in latest if each.key not in known or known[each.key] != each.value]
    return replace(request, overrides=tuple(fresh)).without("resume", "run_dir")


def resumed_config(saved: Config, request: Request, folder: Path) -> Config:
    """Classes come from the installed tree by name, never from the saved `_target_`."""
    saved = relocated(saved, saved.get("run_dir"), folder)
    for key, value in request.values.items():
        before = option_name(saved, key) if key in tree.GROUPS else saved.get(key)
        if key in FIXED and value != before:
            raise UserError(_cannot_change(f"{key}={value}", folder))
    typed = {
        group: choice
        for group, choice in tree.group_choices(request).items()
        if choice != option_name(saved, group)
    }
    choices = {"task": saved["task"]["name"]} | typed
    callbacks = [
        name for name in saved["callbacks"] if name in tree.options("callbacks", request.config_dirs)
    ]
    if callbacks and "callbacks" not in typed:
        choices["callbacks"] = callbacks
    choices = with_named_options(
        request, choices, {group: option_name(saved, group) for group in NAMED_GROUPS}
    )
    config = tree.compose("train", choices, request.config_dirs)
    links = {key: target for key, value in leaves(config) if (target := link_target(value))}
    for key, value in saved.items():
        if key == "scheduler" and key in typed:
            config[key] = {
                name: each for name, each in config[key].items() if name in _own_keys(typed[key], request)
            }
        elif key not in typed:
            config[key] = _over(config.get(key), literal(value), nested=key == "callbacks")
    for (
        key,
        target,
    ) in links.items():  # the saved config is resolved, but a newly typed value must still spread
        if contains(config, key) and any(f"{each}.".startswith(f"{target}.") for each in request.values):
            assign(config, key, f"${{{target}}}")
    tree.apply_values(config, request)
    replace_length(config, request.values)
    if "checkpoint.monitor" in request.values and "checkpoint.mode" not in request.values:
        config["checkpoint"]["mode"] = "auto"
    config = tree.resolve(config)
    model_links = {target for key, target in links.items() if key.startswith("model.")}
    for key in request.values:
        describes_model = key.startswith("model.") or key in model_links
        if describes_model and select(config, key) != select(saved, key):
            raise UserError(_cannot_change(f"{key}={select(config, key)}", folder))
    return config | {"run_dir": str(folder), "resume": None}


def _own_keys(scheduler: str, request: Request) -> set[str]:
    return set(tree.compose("train", {"scheduler": scheduler}, request.config_dirs)["scheduler"])


def _over(installed: Any, saved: Any, nested: bool) -> Any:
    if not isinstance(saved, dict):
        return saved
    installed = installed or {}
    if nested:
        return {name: _over(installed.get(name), node, nested=False) for name, node in saved.items()}
    # Keys that the installed recipe adds would change the run; a constructor's default stands in for them.
    base = {"_target_": installed["_target_"]} if "_target_" in installed else installed
    return base | {key: value for key, value in saved.items() if key != "_target_"}


def _cannot_change(setting: str, folder: Path) -> str:
    return (
        f"{setting} differs from the run in {folder}, and resuming cannot change it. "
        f"To start a new run from it, use weights={folder / 'checkpoints' / 'last.ckpt'}."
    )
