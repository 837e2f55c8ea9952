"""A config with all its layers in place, and its way to checked settings."""

import difflib
import os
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, cast

from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from taskzoo.engine.config import tree
from taskzoo.engine.config.components import Component, is_node, nodes_in
from taskzoo.engine.config.environment import Readings, readings
from taskzoo.engine.config.expansion import check_interpolations
from taskzoo.engine.config.hydra_session import Runtime, running
from taskzoo.engine.config.nested import Config, as_text, assign, leaves, map_text, revealed, select
from taskzoo.engine.config.overrides import typed_values
from taskzoo.engine.config.request import COPY_KEY, URL_KEY, Request
from taskzoo.engine.config.settings import PATH_KEYS, SCHEMAS, Given, Settings
from taskzoo.errors import UserError, check_local
from taskzoo.io.urls import hide_secret, is_url

SINGLE = ("task", "model", "data", "optimizer", "scheduler")


def components(config: Config) -> Iterator[Component]:
    """Yield each node that the engine builds."""
    yield from (Component.of(key, config.get(key)) for key in SINGLE)
    for group in tree.LISTS:
        yield from _members(group, config.get(group) or {})


def _members(group: str, node: Any) -> Iterator[Component]:
    """A group holds one node, or several by name; a recipe may also add named ones beside a single one."""
    if not isinstance(node, dict):
        raise UserError(f"{group}={node} is not an option. Choose one, or a list such as [a,b].")
    label = "backend" if group == "logger" else "name"
    named = node
    if is_node(node):
        whole = Component.of(group, node, label)
        named = {name: each for name, each in node.items() if is_node(each) and not whole.takes(name)}
        yield whole.without(*named)
    yield from (
        Component.of(f"{group}.{name}", each, label) for name, each in named.items() if each is not None
    )


def _with_secrets(component: Component, read: Readings) -> Component:
    """Mark the text from the environment that goes to the user's own code, which may be a password.

    Our own arguments, numbers and paths stay in checkpoints, which are rebuilt and scored from them.
    """
    secrets = []
    for group, name, *inner in (place for place in read if len(place) > 1):
        if group == component.key and name not in component.path_arguments():
            value = component.get(name)
            if not component.target.startswith("taskzoo.") or any(nodes_in(value)):
                secrets.append((name, *inner))
    return replace(component, secrets=tuple(secrets))


def with_typed_paths(config: Config, request: Request) -> Config:
    """Now that the classes are known, read typed paths and texts as the shell gave them."""
    paths = {f"{each.key}.{name}" for each in components(config) for name in each.path_arguments()}
    texts = {f"{each.key}.{name}" for each in components(config) for name in each.text_arguments()}
    for typed in {each.key: each for each in typed_values(request)}.values():  # the later one counts
        if typed.key in paths and (path := typed.as_path(may_be_list=True)).verbatim:
            assign(config, typed.key, as_text(path.value))
        elif typed.key in texts and (text := typed.as_texts()).verbatim:
            assign(config, typed.key, as_text(text.value))
        elif typed.problem:
            raise UserError(typed.problem)
    return config


def absolute(key: str, value: Any, is_ours: bool = True) -> Any:
    """Make paths absolute, and mask the secrets of URLs. Other code than ours may take a URL in any key."""

    def make(text: str) -> str:
        if not text:
            raise UserError(f"{key} is empty. Give a path, or leave the key out.")
        if is_url(text) and URL_KEY.fullmatch(key):
            return hide_secret(text)
        if is_ours:
            check_local(key, text)
        is_local = not (text.startswith("hf:") or "://" in text or (key, text) == ("resume", "auto"))
        return str(Path(text).expanduser().absolute()) if is_local else text

    is_number = isinstance(value, int | float) and not isinstance(value, bool)  # a folder named 2024, in YAML
    return map_text(str(value) if is_number else value, make)


@dataclass(frozen=True)
class ConfigDraft:
    """A config whose interpolations are unresolved, because some depend on a run folder that is not yet made."""

    request: Request
    config: Config
    choices: tree.Choices
    given: dict[str, Given] = field(default_factory=dict)
    #: How a resumed run's folder was named when it began, if that was through the environment.
    earlier_readings: Readings = field(default_factory=dict)

    def settings(self, run_dir: Path | None = None) -> Settings:
        """Check it. `run_dir` is the folder that was made for a command which was given none."""
        config = self.resolved(run_dir)
        read = self.earlier_readings | readings(self.config)
        found = [_with_secrets(each, read) for each in components(config)]
        parts: dict[str, Any] = {each.key: each for each in found if each.key in SINGLE}
        parts["data"] = parts["data"].without("global_batch_size")
        if parts["data"].get("batch_size") == "auto":  # the plan gives the number
            parts["data"] = parts["data"].without("batch_size")
        for group in tree.LISTS:
            parts[group] = tuple(each for each in found if each.key.partition(".")[0] == group)
        return SCHEMAS[self.request.command].checked(config, parts, self.given, read)

    def hydra_runtime(self, run_dir: Path | None) -> Runtime:
        return Runtime(self.request, self.choices, run_dir or Path("runs").absolute())

    def named_folder(self) -> Path | None:
        named = self.config.get("run_dir")
        named = self.interpolated(None, "run_dir") if "${" in str(named) else revealed(named)
        return None if named is None else Path(absolute("run_dir", named))

    def resolved(self, run_dir: Path | None = None) -> Config:
        """Return the config with its interpolations filled in and its paths absolute."""
        run_dir = run_dir or self.named_folder()
        config = cast(Config, self.interpolated(run_dir))
        config["run_dir"] = run_dir and str(run_dir)
        for key in PATH_KEYS & config.keys():
            config[key] = absolute(key, config[key])
        if is_url(copy_to := select(config, COPY_KEY)):
            assign(config, COPY_KEY, hide_secret(copy_to))
        for component in list(components(config)):
            for name in component.path_arguments():
                value = component.get(name)
                is_ours = component.target.startswith("taskzoo.")
                if (
                    value is not None
                    and not is_node(value)
                    and (_exists(value) or component.takes_only_path(name))
                ):
                    select(config, component.key)[name] = absolute(f"{component.key}.{name}", value, is_ours)
        return config

    def interpolated(self, run_dir: Path | None, only: str | None = None) -> Any:
        check_interpolations(self.config)
        runtime = self.hydra_runtime(run_dir)
        config = OmegaConf.create(self.config | ({} if only else {"run_dir": as_text(str(runtime.run_dir))}))
        try:
            with running(runtime):
                return revealed(
                    config[only]
                    if only
                    else OmegaConf.to_container(config, resolve=True, throw_on_missing=True)
                )
        except OmegaConfBaseException as error:
            raise UserError(f"{error.full_key}: {str(error).splitlines()[0]}") from None

    def check_shared_keys(self) -> None:
        """Our DataModules repeat some of their task's keys. Typing only the copy would set the two apart."""
        typed = [key for key in self.request.values if key.startswith("data.")]
        if not typed or not all(
            str(select(self.config, f"{each}._target_")).startswith("taskzoo.") for each in ("task", "data")
        ):
            return
        for name in {key.split(".")[1] for key in typed} & self.config["task"].keys() - {"name", "_target_"}:
            config = self.resolved()
            followed = config["task"][name]
            if followed not in (None, "auto", config["data"].get(name)):  # the data fills in the first two
                raise UserError(
                    f"data.{name}={config['data'].get(name)} differs from task.{name}={followed}, which it must "
                    f"follow. Set task.{name} instead."
                )

    def check_extra_keys(self, files: Iterable[tree.ConfigFile]) -> None:
        """A top-level key of the user's own may serve interpolation, even one that a typed value has replaced."""
        known = SCHEMAS[self.request.command].model_fields
        values = (
            value for config in (self.config, *(file.values for file in files)) for _, value in leaves(config)
        )
        links = " ".join(str(value) for value in values if "${" in str(value))
        for key, value in self.config.items():
            if key in known or re.search(rf"(?<![\w.]){re.escape(str(key))}\b", links):
                continue
            if key in self.choices and isinstance(value, dict) and value.keys() & known.keys():
                raise UserError(tree.missing_header(f"{key}/{self.choices[key]}.yaml"))
            near = difflib.get_close_matches(str(key), known, n=1, cutoff=0.75)
            is_typed = key not in self.choices and any(
                each.partition(".")[0] == key for each in self.request.values
            )
            if any(key in schema.model_fields for schema in SCHEMAS.values()) and not is_typed:
                continue  # one recipe serves all commands
            advice = (
                f"Did you mean {near[0]}?"
                if near
                else "Nothing reads it, and no ${...} refers to it. Remove it."
            )
            raise UserError(f"{key} is not a key. {advice}")


def typed_folder(request: Request) -> Path | None:
    """Return the typed `run_dir` of a sweep, which has no one config whose keys it could refer to."""
    typed = {each.key: each for each in request.overrides}.get("run_dir")
    named = typed and (as_text(typed.value) if typed.verbatim else typed.value)
    return ConfigDraft(request, {"run_dir": named}, {}).named_folder()


def _exists(value: object) -> bool:
    return isinstance(value, str) and bool(value) and os.path.exists(os.path.expanduser(value))
