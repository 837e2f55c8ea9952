"""What may leave the machine: a config for a dashboard, and a description for weights that are handed on.

docs/privacy.md says the same for users, and must follow any change here.
"""

import functools
import hashlib
import inspect
import os
import re
from collections.abc import Collection, Mapping
from dataclasses import replace
from importlib.resources import files
from pathlib import Path
from typing import Any

from taskzoo.core.annotations import choices_of
from taskzoo.core.checkpoint import Description, Part
from taskzoo.core.data import DataModule
from taskzoo.engine.config.components import Component, is_node, parameters_of
from taskzoo.engine.config.environment import RECORD
from taskzoo.engine.config.layers import data_sources, names_data
from taskzoo.engine.config.nested import Config
from taskzoo.engine.config.settings import PATH_KEYS, Settings
from taskzoo.errors import UserError

WITHHELD = "<withheld>"
#: Their words say how a run trains. In any other section a word may be a name from the data, or a password.
RECIPE_SECTIONS = ("model", "optimizer", "scheduler", "strategy", "trainer", "checkpoint", "parameters")
#: The entries of a split record that name nothing.
NAMELESS_SPLIT = ("seen", "fingerprint", "counts", "listing_rules", "fold", "normalise")

_WORD = re.compile(r"[\w+]+")
_SETTING = re.compile(r"(val/)?[\w.+*-]+")
_AMOUNT = re.compile(r"\d{1,4}(\.\d+)?(%|ep)|\d\d(:\d\d){3}")
_VARIABLE = re.compile(r"\$\{oc\.env:\w+\}")
_FILE_SUFFIX = re.compile(r"\.(pth?|ckpt|safetensors|bin|pkl|np[yz]|json|ya?ml|csv|txt|png|jpe?g|tiff?)$")


def is_bundled(settings: Settings, run_dir: Path) -> bool:
    """Whether a command reads nothing of the user's: no data, no weights, and no file but those of its own folder."""
    data = settings.data
    if settings.weights or not (data.target.startswith("taskzoo.") and data.get("demo")):
        return False
    named = [data.get(name) for name in {*data_sources(data), *data.path_arguments()}]
    networks = (each.get(name) for each in (settings.task, settings.model) for name in each.path_arguments())
    named += [each for each in networks if not str(each).startswith("hf:")]
    return all(Path(str(each)).is_relative_to(run_dir) for each in named if each)


def alias(path: str | Path) -> str:
    """A few digits that tell folders apart where their names are withheld."""
    return hashlib.blake2b(os.fsencode(path), digest_size=3).hexdigest()


def _is_place(value: Any) -> bool:
    """Whether this is, or lists, a path or a URL. A model's name on a hub is neither."""
    if isinstance(value, list):
        return any(map(_is_place, value))
    if not isinstance(value, str) or value.startswith("hf:"):
        return False
    is_relative = _FILE_SUFFIX.search(value) or (os.sep in value and os.path.exists(value))
    return (
        os.path.isabs(value) or value.startswith(("~/", "./", "../")) or "://" in value or bool(is_relative)
    )


# The config.


def public_config(config: Config) -> Config:
    """Return `config` with all its keys and numbers, but without text that may be a path or a name."""
    public = {
        key: _public(value, None if key in RECIPE_SECTIONS else _our_words(), key in PATH_KEYS)
        for key, value in config.items()
        if key != RECORD
    }
    if is_node(task := config.get("task")) and "name" in task:  # saved workspaces pick their runs by it
        public["task"]["name"] = task["name"]
    return public


@functools.cache
def _our_words() -> frozenset[str]:
    """The words of taskzoo's own YAML files."""
    texts = (file.read_text(encoding="utf-8") for file in Path(str(files("taskzoo.conf"))).rglob("*.yaml"))
    return frozenset(_WORD.findall(" ".join(texts)))


def _public(value: Any, known: frozenset[str] | None, is_path: bool = False) -> Any:
    """Only words among `known` pass, or any single word where that is None."""
    if is_node(value):
        component = Component.of("", value, label="")
        try:
            paths = component.path_arguments() + component.text_arguments()
        except UserError:  # a node that this command never builds may name a class that is not installed
            return WITHHELD
        known = known and known | _documented_words(component)
        return {
            name: each if name == "_target_" else _public(each, known, name in paths or _may_name_file(name))
            for name, each in value.items()
        }
    if isinstance(value, Mapping):
        return {
            name if is_node(each) or _passes(str(name), known) else f"<withheld {index}>": _public(
                each, known, is_path or _may_name_file(name)
            )
            for index, (name, each) in enumerate(value.items())
        }
    if isinstance(value, list | tuple):
        entries = [_public(each, known, is_path) for each in value]
        return WITHHELD if entries and all(each == WITHHELD for each in entries) else entries
    if value is None or isinstance(value, int | float):
        return value
    is_public = isinstance(value, str) and (
        _VARIABLE.fullmatch(value) or (not is_path and _passes(value, known))
    )
    return value if is_public else WITHHELD


def _may_name_file(key: object) -> bool:
    return str(key).endswith(("root", "_file"))


def _documented_words(component: Component) -> frozenset[str]:
    """The words of a class's docstrings, and the choices in its annotations."""
    factory = component.factory
    texts = (inspect.getdoc(each) or "" for each in getattr(factory, "__mro__", [factory]))
    choices = (
        each for argument in parameters_of(factory).values() for each in choices_of(argument.annotation)
    )
    return frozenset([*_WORD.findall(" ".join(texts)), *map(str, choices)])


def _passes(text: str, known: Collection[str] | None) -> bool:
    if _AMOUNT.fullmatch(text):
        return True
    return text in known if known is not None else bool(_SETTING.fullmatch(text)) and not _is_place(text)


# The description of weights.


def public_description(description: Description, settings: Settings) -> Description:
    """Return what it takes to use the weights, without any path, name of a sample or identity of a run.

    An argument that is left out takes the value of its YAML file again. `settings` supplies the classes.
    """
    data = description.data
    if data is not None and names_data(settings.data.with_values(**data.args)):
        places = {*settings.data.subclass_of(DataModule).locations, *data_sources(settings.data)}
        data = replace(data, args={name: each for name, each in data.args.items() if name not in places})
    split = description.split
    had_root = {"root": WITHHELD} if split.get("root") else {}
    return Description(
        task=description.task and _public_part(description.task, settings.task),
        model=description.model and _public_part(description.model, settings.model),
        data=data and _public_part(data, settings.data),
        step=description.step,
        split={key: split[key] for key in NAMELESS_SPLIT if key in split} | had_root,
    )


def _public_part(part: Part, component: Component) -> Part:
    if not component.target.startswith("taskzoo."):
        return replace(part, args=_without_places(part.args))
    # The other text of our own classes is a choice or a label, which may look like anything.
    paths, texts = component.path_arguments(), component.text_arguments()
    kept = {
        name: each
        for name, each in part.args.items()
        if not (name in texts or (name in paths and _is_place(each)))
    }
    nested = {name: _without_places(each) for name, each in kept.items() if isinstance(each, dict)}
    return replace(part, args=kept | nested)


def _without_places(entries: dict[str, Any]) -> dict[str, Any]:
    kept = {}
    for name, each in entries.items():
        if isinstance(each, dict):
            # An entry such as {file: age.pt, amounts: [3]} means nothing without its file.
            if is_node(each) or not isinstance(each.get("file"), str):
                kept[name] = _without_places(each)
        elif not _is_place(each):
            kept[name] = each
    return kept
