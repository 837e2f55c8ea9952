"""Builds DataModules, models and tasks from a resolved config."""

import logging
from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import nn

from taskzoo.core.data import DataModule
from taskzoo.core.schedules import Schedule
from taskzoo.core.task import Task
from taskzoo.core.trainable import OptimizerFactory
from taskzoo.core.weights import load_exactly
from taskzoo.engine.config.classes import class_of, construct, parameters_of
from taskzoo.engine.config.nested import Config
from taskzoo.engine.weights import Weights
from taskzoo.errors import UserError, check_choice

log = logging.getLogger(__name__)

AnyTask = Task[Any, Any, Any]
AnyData = DataModule[Any, Any]


def task_class(config: Config) -> type[AnyTask]:
    cls: type[AnyTask] = class_of("task", config["task"])
    return cls


def build_data(config: Config, **changes: Any) -> AnyData:
    node = {key: value for key, value in config["data"].items() if key != "global_batch_size"}
    data: AnyData = construct("data", node | changes, seed=config["seed"])
    wanted = task_class(config).batch_type
    if data.batch_type is not wanted:
        raise UserError(
            f"data={node.get('name')} gives {data.batch_type.__name__}, but task={config['task']['name']} "
            f"takes {wanted.__name__}. Leave data= out."
        )
    return data


def pass_on(config: Config, values: Mapping[str, Any], to: Iterable[str] = ("task", "model")) -> None:
    """Give each of `values` to the task and the model, where they have an argument of its name."""
    for key in to:
        accepted = parameters_of(class_of(key, config[key]))
        config[key] |= {name: value for name, value in values.items() if name in accepted}


def build_model(config: Config) -> nn.Module:
    model: nn.Module = construct("model", config["model"])
    return model


def build_task(config: Config, model: nn.Module | None = None, **changes: Any) -> AnyTask:
    torch.manual_seed(config["seed"])
    task: AnyTask = construct("task", config["task"] | changes, model or build_model(config))
    return task


def load_network(config: Config, weights: Weights) -> nn.Module:
    with torch.random.fork_rng(devices=[]):  # initial weights must not use up the caller's random numbers
        model = build_model(config)
    load_exactly(model, weights.state, weights.path)
    return model.eval()


def check_runnable(weights: Weights | None) -> Weights:
    if weights is None:
        raise UserError("No weights were given. Add weights=FILE, such as a run's checkpoints/best.ckpt.")
    if weights.not_a_task:
        raise UserError(f"weights: {weights.path}: {weights.not_a_task}")
    return weights


def load_for_inference(config: Config, weights: Weights | None) -> AnyTask:
    weights = check_runnable(weights)
    task: AnyTask = construct("task", config["task"] | {"ema_decay": None}, load_network(config, weights))
    task.on_load_checkpoint({"baseline": weights.baseline})
    return task.eval()


def load_for_fine_tuning(task: AnyTask, config: Config, weights: Weights) -> None:
    """Take every tensor that fits, and say which layers start afresh."""
    check_runnable(weights)
    own = task.model.state_dict()
    same_network = config["model"].get("name") == weights.model and all(
        config["model"].get(key) == value for key, value in weights.model_args.items()
    )
    if same_network and own.keys() != weights.state.keys():  # damage, not a wish: this names the tensors
        load_exactly(task.model, weights.state, weights.path)
    offered = task.adapt_weights(dict(weights.state), weights.task_args)
    fitting = {key: value for key, value in offered.items() if key in own and own[key].shape == value.shape}
    if not fitting:
        raise UserError(f"weights: no tensor of {weights.path} fits this model. Leave the model's keys out.")
    task.model.load_state_dict(fitting, strict=False)
    log.info("Fine-tuning from %s.", weights.path)
    if reset := [key for key in own if key not in fitting]:
        log.warning("Reset, because the file has nothing that fits: %s.", _layers(reset))
    if unused := [key for key in weights.state if key not in own]:
        log.warning("Not used from the file: %s.", _layers(unused))


def _layers(keys: Iterable[str], most: int = 12) -> str:
    layers = list(dict.fromkeys(key.rpartition(".")[0] or key for key in keys))
    return ", ".join(layers[:most]) + (f" and {len(layers) - most} more" if len(layers) > most else "")


def optimizer_factory(config: Config) -> OptimizerFactory:
    node = {
        key: tuple(value) if isinstance(value, list) else value for key, value in config["optimizer"].items()
    }
    cls = class_of("optimizer", node)
    if "fused" in parameters_of(cls) and "fused" not in node and not node.get("foreach"):
        node["fused"] = True
    try:
        construct("optimizer", node, [nn.Parameter(torch.zeros(1))])
    except ValueError as error:
        raise UserError(str(error) if isinstance(error, UserError) else f"optimizer: {error}.") from None
    return lambda parameters: construct("optimizer", node, parameters)


def direction(key: str, mode: str, task: type[AnyTask] | AnyTask, metric: str) -> str:
    """Return min or max for a metric, given the value of the `mode` key beside it."""
    check_choice(key, mode, ("auto", "min", "max"))
    if mode != "auto":
        return mode
    return "max" if task.maximises(metric.removeprefix("val/")) else "min"


def monitored(config: Config) -> tuple[str, str]:
    """Return the metric that picks `best.ckpt` and ranks sweeps, and its direction."""
    task = task_class(config)
    metric = (config["checkpoint"]["monitor"] or task.lead_metric).removeprefix("val/")
    return metric, direction("checkpoint.mode", config["checkpoint"]["mode"], task, metric)


def build_schedule(config: Config, task: AnyTask) -> Schedule:
    node = dict(config["scheduler"])
    if "mode" in node:
        node["mode"] = direction("scheduler.mode", node["mode"], task, node["monitor"])
    schedule: Schedule = construct("scheduler", node)
    return schedule
