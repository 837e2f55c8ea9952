"""Finds every numeric key of every task, option and command, and the edge values to give it."""

import functools
import inspect
import random
import types
import typing
from dataclasses import dataclass

from pydantic import BaseModel

from taskzoo.engine.config import tree
from taskzoo.engine.config.components import Component, parameters_of
from taskzoo.engine.config.draft import components
from taskzoo.engine.config.nested import link_target, select
from taskzoo.engine.config.request import Request
from taskzoo.engine.config.settings import SCHEMAS, Settings
from taskzoo.engine.configure import configure
from tests.contract.variants.keypoints import TINY_TIMM, TINY_VITPOSE
from tests.flow_files import TINY_PIVNET, TINY_PYRAMID

SEED = 0
HUGE = str(10**9)
EDGES = ("0", "-1", "nan", "inf", HUGE)
#: Each key also gets one of these, drawn by the seed. The last is wrong only for whole numbers.
WRONG_TYPES = ("many", "[[1]]", "2.5")
#: The engine's keys are the same for all tasks, so the quickest stands for them.
ENGINE_TASK = "sr"

KEYPOINT = "lv-ivs-top"
#: A value to spoil, for each list or dict of numbers that is empty by default. None where the numbers are names.
EXAMPLES = {
    "task.beta_range": [0.0001, 0.02],
    "task.classes": None,
    "frames": [0, 1],
    "model.widths": [8, 8, 8],
    "task.discriminator_widths": [8, 8, 8],
    "task.noise_draw": [-1.2, 1.2],
    "data.mix": {"photos": 2},
    "task.losses": {"denoising": 1.0},
    "task.colours": {KEYPOINT: [1.0, 0.5, 0.5]},
    "task.oks_sigmas": {KEYPOINT: 0.05},
    "trainer.max_time": {"hours": 1.0},
    "parameters.groups": {"all": {"match": "'*'", "lr_factor": 1.0, "weight_decay": 0.1}},
}
#: What makes a key take effect, where the tiny preset leaves it idle.
COMPANIONS = {
    "model.tail_width": ["model.tail=pixelshuffle"],
    "scheduler.warmup_start": ["scheduler.warmup=1"],
    "task.eta": ["task.sampler=ddim"],
    "task.noise_draw": ["task.process=edm"],
    "task.sigma_data": ["task.process=edm"],
    "task.samples_per_input": ["task.condition=image"],
    "task.condition_channels": ["task.condition=image"],
    "task.shift": ["task.process=flow"],
    "task.refine_lr": ["task.refine_steps=1"],
    "task.targets": ["task.losses.sum=1"],
    "task.smoothness": ["task.loss=unsupervised"],
    "task.visibility_from": ["task.loss=unsupervised"],
    "task.discriminator_": ["task.losses.gan=0.1"],
    "task.frames_to_correct": ["task.output_formats=[coco]"],
    "data.noise_sigma": ["data.degradation=noise"],
    "data.jpeg_quality": ["data.degradation=jpeg"],
    "task.tune_l": ["task.tune_steps=1"],
    "task.r1_weight": ["task.losses.gan=0.1"],
    "max_seconds": ["steps=1"],
}
#: What makes a model small that is not the one of its task's tiny preset.
SMALL = {"model=flownets": ["model.width=2"], "model=pwcnet": TINY_PYRAMID, "model=maskflownet": TINY_PYRAMID}
SMALL |= {"model=pivnet": TINY_PIVNET}
SMALL |= {"model=timm": TINY_TIMM, "model=timm_animals": TINY_TIMM, "model=vitpose": TINY_VITPOSE}


@dataclass(frozen=True)
class Case:
    command: str
    task: str
    options: tuple[str, ...]
    key: str  # such as model.depths.0
    edge: str
    override: str
    #: A refusal must have one of these: the key as it was typed, or the one that it follows.
    names: tuple[str, ...]

    def __str__(self):
        return " ".join([self.command, f"task={self.task}", *self.options, self.override])


def all_cases(only=None, option_count=None):
    """Return the whole grid, or `only` one task's part. Options that share a class share their cases.

    With `option_count`, the seed draws that many options of the config groups, as each must be composed.
    """
    setups = [setup for setup in _setups() if only in (None, setup[1])]
    if option_count:
        drawn = random.Random(SEED).sample([setup for setup in setups if setup[2]], option_count)
        setups = [setup for setup in setups if not setup[2]] + drawn
    cases = {}
    for command, task, options, sections in setups:
        invocation = configure(Request.of(command, [f"task={task}", "preset=tiny", *options]))
        for owner, name, value, annotation in _keys(invocation, sections):
            for case in _cases(command, task, options, name, value, annotation, invocation):
                cases.setdefault((owner, case.key, case.edge), case)
    return list(cases.values())


def _setups():
    yield "train", ENGINE_TASK, [], list(Settings.model_fields)
    for group in ("optimizer", "scheduler", "strategy", "logger", "callbacks"):
        yield from (("train", ENGINE_TASK, [f"{group}={option}"], [group]) for option in tree.options(group))
    for task in tree.options("task"):
        yield "train", task, [], ["task", "model", "data"]
        for option in (f"model={each}" for each in tree.options_for("model", task)):
            yield "train", task, [option, *SMALL.get(option, [])], ["model"]
    for command, schema in SCHEMAS.items():
        if own := [name for name in schema.model_fields if name not in Settings.model_fields]:
            yield command, "diffusion", [], own  # the task that predicts from a count


def _keys(invocation, sections):
    """Yield each key with its owner, its value and its annotation, also those that no YAML file lists."""
    config = invocation.settings.as_config()
    for component in components(config):
        if component.key.partition(".")[0] in sections:
            parameters = parameters_of(component.factory)
            is_ours = component.target.startswith("taskzoo.")
            for name in parameters if is_ours else component.arguments:
                each = parameters[name]
                value = component.arguments.get(name, None if each.default is each.empty else each.default)
                yield _declarer(component, name), f"{component.key}.{name}", value, each.annotation
    for name, field in type(invocation.settings).model_fields.items():
        if name in sections and not isinstance(getattr(invocation.settings, name), Component | tuple):
            yield field.annotation, name, config.get(name), field.annotation
    if "data" in sections:
        yield None, "data.global_batch_size", None, int


def _declarer(component, name):
    """A scheduler's warm-up is the same code in all of them. A task's keys always count as its own."""
    if component.key != "scheduler":
        return component.target
    return next(
        each for each in component.factory.__mro__ if name in inspect.signature(each.__init__).parameters
    )


def _cases(command, task, options, name, value, annotation, invocation):
    followed = link_target(select(invocation.draft.config, name))
    if followed and not {int, float} & set(
        _alternatives(annotation)
    ):  # its entries are keys only where it points
        return
    for key, typed, spoil, takes_floats in _numbers(name, value, annotation):
        companions = [each for start, words in COMPANIONS.items() if key.startswith(start) for each in words]
        wrong_type = random.Random(f"{SEED} {key}").choice(WRONG_TYPES[:-1] if takes_floats else WRONG_TYPES)
        for edge in (*EDGES, wrong_type):
            override = f"++{typed}={_written(spoil(edge))}"
            names = (typed, followed) if followed else (typed,)
            yield Case(command, task, (*options, *companions), key, edge, override, names)


def _numbers(key, value, annotation):
    """Yield each place for a number: its key, the key to type, how an edge value goes in, and its kind."""
    kinds = _alternatives(annotation)
    is_number = type(value) in (int, float)
    if (is_number or {int, float} & set(kinds)) and not isinstance(value, list | tuple | dict):
        yield key, key, lambda edge: edge, float in kinds or type(value) is float
        return
    is_unset = not value or (value == "auto" and key in EXAMPLES)
    is_example = is_unset and _holds_numbers(annotation) and not any(map(_is_section, kinds))
    if is_example:
        assert key in EXAMPLES, f"{key} takes numbers, but is empty by default. Add it to EXAMPLES."
        value = EXAMPLES[key]
    for name, entry, inner in _entries(value, kinds):
        for place, typed, spoil, takes_floats in _numbers(f"{key}.{name}", entry, inner):
            if is_example or not isinstance(value, dict):  # typed as a whole
                spoil = functools.partial(_with_entry, value, place.removeprefix(f"{key}.").split("."))
                typed = key
            yield place, typed, spoil, takes_floats


def _entries(value, kinds):
    if section := next(filter(_is_section, kinds), None):
        return [(name, value.get(name), field.annotation) for name, field in section.model_fields.items()]
    inner = next((typing.get_args(each)[-1] for each in kinds if typing.get_args(each)), None)
    if isinstance(value, list | tuple):
        value = dict(enumerate(value))
    return [(name, each, inner) for name, each in value.items()] if isinstance(value, dict) else []


def _alternatives(annotation):
    origin = typing.get_origin(annotation)
    if origin is typing.Annotated:
        return _alternatives(annotation.__origin__)
    if origin is typing.Literal:
        return [type(each) for each in typing.get_args(annotation)]
    if origin in (typing.Union, types.UnionType):
        return [kind for each in typing.get_args(annotation) for kind in _alternatives(each)]
    return [annotation]


def _is_section(kind):
    return isinstance(kind, type) and issubclass(kind, BaseModel)


def _holds_numbers(annotation):
    return any(
        kind in (int, float) or _is_section(kind) or any(map(_holds_numbers, typing.get_args(kind)))
        for kind in _alternatives(annotation)
    )


def _with_entry(whole, path, edge):
    if not path:
        return edge
    if isinstance(whole, dict):
        return whole | {path[0]: _with_entry(whole.get(path[0]), path[1:], edge)}
    return [
        _with_entry(each, path[1:], edge) if str(at) == path[0] else each for at, each in enumerate(whole)
    ]


def _written(value):
    if isinstance(value, dict):
        return "{" + ",".join(f"{name}:{_written(each)}" for name, each in value.items()) + "}"
    return f"[{','.join(map(_written, value))}]" if isinstance(value, list | tuple) else str(value)
