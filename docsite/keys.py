"""Write docs/keys/ from conf/ and the constructors: python -m docsite.keys [--missing]"""

import argparse
import functools
import importlib
import itertools
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import replace
from operator import attrgetter
from pathlib import Path
from typing import Any

from pydantic import BaseModel

from docsite.arguments import Argument, allowed, arguments_of, as_typed
from taskzoo.datamodules.keypoints.augmentation import Augmentation
from taskzoo.datamodules.keypoints.targets import TargetStyle
from taskzoo.datamodules.pairs import ranges
from taskzoo.engine.config import settings, tree
from taskzoo.engine.config.components import import_target, is_node
from taskzoo.engine.config.nested import Config, link_target, merged
from taskzoo.engine.config.request import Request
from taskzoo.engine.config.sections import BatchSettings

FOLDER = Path(__file__).parents[1] / "docs" / "keys"
UNDESCRIBED = "(undescribed)"
NOTICE = "<!-- Written by `python -m docsite.keys`. Edit the constructors' docstrings or conf/ instead. -->"
#: The engine hands these to a constructor, so they are no keys.
NOT_KEYS = ("task.model", "data.demo", "data.seed", "optimizer.params", "logger.save_dir")

Keys = dict[str, Argument]


def _damage() -> Keys:
    """The keys of the second pass are the first's, with a 2."""
    described = arguments_of(ranges.PassRanges) | arguments_of(ranges.Ranges)
    keys = {}
    for key, (part, name, annotation) in ranges.KEYS.items():
        default = attrgetter(f"{part}.{name}".lstrip("."))(ranges.Ranges())
        meaning = f"`{name}` of the second pass." if part == "second" else described[name].meaning
        keys[key] = Argument(default, annotation, meaning)
    return keys


#: The dicts whose entries are keys of their own, by the task on whose page they are listed.
GROUPS: dict[str, dict[str, Callable[[], Keys]]] = {
    "sr": {"data.damage": _damage},
    "keypoints": {
        "task.targets": lambda: arguments_of(TargetStyle),
        "data.augmentation": lambda: arguments_of(Augmentation),
    },
}


def pages() -> dict[str, str]:
    """Return each page's text by its file name."""
    blocks = {"common": _common(), "commands": _commands()}
    blocks |= {task: _task(task) for task in tree.options("task")}
    return {f"{name}.md": "\n\n".join([*filter(None, each), NOTICE]) + "\n" for name, each in blocks.items()}


def _common() -> Iterator[str]:
    config = _merged("common")
    yield "# Keys of every task"
    yield (
        "Type a key as `trainer.devices=4`, with a `+` before it if `--cfg job` does not list it. "
        "A [task's recipe](../configuration.md) changes some of these defaults."
    )
    keys = arguments_of(settings.Settings)
    sections = {name: each.annotation for name, each in keys.items() if _is_section(each.annotation)}
    yield "## Top level"
    yield _table(_keys("", keys, config, leave=(*sections, *tree.GROUPS)))
    for name, base in (("task", "taskzoo.core.task.Task"), ("data", "taskzoo.core.data.DataModule")):
        own = arguments_of(import_target(name, base))
        own |= arguments_of(BatchSettings) if name == "data" else {}
        yield from (f"## {name}", _table(_keys(f"{name}.", own, config[name])))
    for name in (name for name in sections if name not in tree.GROUPS):
        yield from (f"## {name}", _table(_keys(f"{name}.", arguments_of(sections[name]), config[name])))
    yield "## strategy"
    yield _options_table("strategy", tree.options("strategy"))
    yield _table(
        _keys(
            "strategy.", arguments_of(sections["strategy"]), _merged("strategy")["strategy"], leave=["name"]
        )
    )
    for group in ("optimizer", "scheduler", "logger", "callbacks"):
        yield f"## {group}"
        yield from _options(group, [each for each in tree.options(group) if each != "none"], None)


def _commands() -> Iterator[str]:
    yield "# Commands"
    yield (
        "`taskzoo-train` and `python scripts/train.py` are the same, and so on. "
        "Each takes [the common keys](common.md) that apply to it, and those below."
    )
    for command, schema in settings.SCHEMAS.items():
        module = importlib.import_module(f"taskzoo.cli.{command}")
        summary, _, examples = str(module.__doc__).partition("\n\n")
        yield from (f"## {command}", summary, f"```text\n{examples.strip()}\n```" if examples else "")
        config = _merged(command, command)
        yield _table(_keys("", arguments_of(schema), config, leave=settings.Settings.model_fields))


def _task(task: str) -> Iterator[str]:
    config = tree.compose("train", {"task": task}).config
    yield f"# Keys of {task}"
    yield (
        f"The defaults are those of the full recipe of [`task={task}`](../tasks/{task}.md). "
        "It also takes [the keys of every task](common.md)."
    )
    for section, base in (("task", "taskzoo.core.task.Task"), ("data", "taskzoo.core.data.DataModule")):
        shared = [*arguments_of(import_target(section, base)), *BatchSettings.model_fields]
        groups = {key: each for key, each in GROUPS.get(task, {}).items() if key.startswith(section)}
        keys = _node_keys(section, config[section], leave=shared)
        for key, members in groups.items():
            given = {name: each for name, each in keys[key].default.items() if each is not None}
            keys |= {key: replace(keys[key], default=...)} | _keys(f"{key}.", members(), given)
        yield from (f"## {section.capitalize()}", _table(keys))
    yield "## Models"
    yield f"The default is `model={config['model']['name']}`."
    yield from _options("model", tree.options_for("model", task), task)
    yield "## Recipes"
    yield _options_table("experiment", tree.options_for("experiment", task))
    for recipe in tree.options_for("experiment", task):
        node = _merged("experiment", experiment=recipe).get("task", {})
        if is_node(node):
            own = _node_keys(
                "task", node, leave=arguments_of(import_target("task", config["task"]["_target_"]))
            )
            yield from (f"`{recipe}` has a task of its own, with further keys:", _table(own))
    yield f"`taskzoo-train task={task} preset=full --cfg job` prints every value of a recipe."


def _options(group: str, options: Iterable[str], task: str | None) -> Iterator[str]:
    """Options that build one class share its table, whose defaults are the first one's."""
    nodes = {each: _merged(group, "train", **{"task": task, group: each})[group] for each in options}
    nodes = {each: node if is_node(node) else node[each] for each, node in nodes.items()}
    shared: list[str] = []
    by_class: dict[str, list[str]] = {}
    for option in sorted(nodes, key=lambda each: (nodes[each].get("name") != each, each)):
        by_class.setdefault(nodes[option]["_target_"], []).append(option)
    for target, (first, *others) in by_class.items():
        yield from (f"### {group}={first}", _description(group, first))
        prefix = f"callbacks.{first}" if group == "callbacks" else group
        keys = _node_keys(prefix, nodes[first], leave=shared)
        if (group, first) == ("scheduler", "constant"):
            shared = [key.removeprefix("scheduler.") for key in keys]
            yield "Every other schedule takes these keys too."
        if target.startswith("taskzoo."):
            yield _table(keys)
        else:
            defaults = ", ".join(f"`{name}={as_typed(each.default)}`" for name, each in keys.items())
            yield f"It is `{target}`, and takes that class's arguments. We set {defaults or 'none'}."
        rows = [
            (f"`{each}`", _description(group, each), _changes(nodes[each], nodes[first])) for each in others
        ]
        yield _markdown((f"`{group}=`", "What it is", "Its other defaults"), rows)


def _changes(node: Config, first: Config) -> str:
    changed = {name: each for name, each in node.items() if name != "name" and each != first.get(name)}
    return ", ".join(f"`{name}={as_typed(each)}`" for name, each in changed.items())


def _node_keys(prefix: str, node: Config, leave: Iterable[str] = ()) -> Keys:
    """Of another library's class, or a subclass of one, only what we set or describe is listed."""
    factory = import_target(prefix, node["_target_"])
    listed = {
        name: each
        for name, each in arguments_of(factory).items()
        if name in node or each.meaning or prefix in ("task", "data", "model")
    }
    return _keys(f"{prefix}.", listed, node, leave)


def _keys(prefix: str, arguments: Keys, given: Mapping[str, Any], leave: Iterable[str] = ()) -> Keys:
    """A key that only follows another one is left out, since the other is the one to type."""
    return {
        f"{prefix}{name}": replace(each, default=given.get(name, each.default))
        for name, each in arguments.items()
        if name not in leave and f"{prefix}{name}" not in NOT_KEYS and not _follows(given.get(name))
    }


def _follows(value: Any) -> bool:
    return str(link_target(value)).startswith(("task.", "data."))


def _merged(group: str, command: str = "train", **choices: str | None) -> Config:
    """Return what the files of one group set, without what a recipe would change about it."""
    outline = tree.outline(Request(command), {name: each for name, each in choices.items() if each})
    return functools.reduce(merged, (each.values for each in outline.files if each.group == group), {})


def _is_section(annotation: Any) -> bool:
    return isinstance(annotation, type) and issubclass(annotation, BaseModel)


def _description(group: str, option: str) -> str:
    """Return the comment with which an option's file begins."""
    lines = (tree.ROOT / group / f"{option}.yaml").read_text(encoding="utf-8").splitlines()
    comments = (each[1:].strip() for each in itertools.takewhile(lambda each: each.startswith("#"), lines))
    text = " ".join(each for each in comments if not each.startswith("@"))
    return text or (UNDESCRIBED if group in ("model", "experiment", "strategy") else "")


def _options_table(group: str, options: Iterable[str]) -> str:
    return _markdown(
        (f"`{group}=`", "What it is"), [(f"`{each}`", _description(group, each)) for each in options]
    )


def _table(keys: Keys) -> str:
    rows = [
        (
            f"`{key}`",
            "below" if each.default is ... else f"`{as_typed(each.default)}`",
            allowed(each.annotation),
            each.meaning or UNDESCRIBED,
        )
        for key, each in keys.items()
    ]
    return _markdown(("Key", "Default", "Values", "Meaning"), rows)


def _markdown(header: tuple[str, ...], rows: list[tuple[Any, ...]]) -> str:
    lines = (
        " | ".join(cell.replace("|", r"\|") for cell in row) for row in (header, ["---"] * len(header), *rows)
    )
    return "\n".join(f"| {line} |" for line in lines) if rows else ""


def undescribed(written: Mapping[str, str]) -> list[str]:
    found = []
    for name, text in written.items():
        heading = ""
        for line in text.splitlines():
            heading = line if line.startswith("#") else heading
            if UNDESCRIBED in line:
                found.append(f"{name}, {heading.lstrip('# ')}: {''.join(re.findall('`(.*?)`', line)[:1])}")
    return found


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--missing", action="store_true", help="only list what has no description")
    only_missing = parser.parse_args().missing
    written = pages()
    if not only_missing:
        FOLDER.mkdir(exist_ok=True)
        for name, text in written.items():
            (FOLDER / name).write_text(text, encoding="utf-8")
    for each in undescribed(written):
        print(f"No description: {each}")


if __name__ == "__main__":
    main()
