"""Builds DataModules, models and tasks from their components, and gives them their weights."""

import logging
from collections.abc import Iterable
from typing import Any

import torch
from torch import nn

from taskzoo.core.checkpoint import Checkpoint, Description
from taskzoo.core.data import AnyData, DataModule
from taskzoo.core.task import AnyTask, Task
from taskzoo.core.trainable import ExtraLoss
from taskzoo.core.weights import load_exactly
from taskzoo.engine.checkpoint.weights import Weights, check_model
from taskzoo.engine.config.components import Component, is_node, parameters_of
from taskzoo.engine.config.settings import Settings
from taskzoo.engine.lora import merged_state
from taskzoo.engine.run.local_data import with_local_data
from taskzoo.errors import UserError
from taskzoo.io.kinds import some

log = logging.getLogger(__name__)


def build_data(settings: Settings, **changes: Any) -> AnyData:
    # The data follows some of the task's keys, and a mistake is named best where it was made.
    for each in (settings.task, settings.data):
        _check_given(_split_losses(each)[0])
    component, _ = _split_losses(settings.data)
    data: AnyData = with_local_data(component.with_values(**changes)).build(DataModule, seed=settings.seed)
    wanted = settings.task.subclass_of(Task).batch_type
    if data.batch_type is not wanted:
        raise UserError(
            f"data={component.name} gives {data.batch_type.__name__}, but task={settings.task.name} "
            f"takes {wanted.__name__}. Leave data= out."
        )
    _check_given(settings.model)  # before what the data says replaces some of its keys
    return data


def _check_given(component: Component) -> None:
    """Check our own classes early. Null waits for the data to fill it in, as any value may in a user's class."""
    if component.target.startswith("taskzoo."):
        component.without(*(name for name, value in component.arguments.items() if value is None)).check()


def build_task(task: Component, model: Component, seed: int, resumed: Checkpoint | None = None) -> AnyTask:
    """Build a task around a new model. One far larger than the `resumed` checkpoint's is refused first."""
    if resumed is not None:
        check_model(model.as_part(), merged_state(resumed.network), resumed.path)
    torch.manual_seed(seed)
    return _task_around(model.build(nn.Module), task, model)


def _task_around(network: nn.Module, task: Component, model: Component) -> AnyTask:
    plain, nodes = _split_losses(task)
    extra_losses = {name: _extra_loss(f"task.losses.{name}", node) for name, node in nodes.items()}
    built: AnyTask = plain.build(Task, network, **({"extra_losses": extra_losses} if extra_losses else {}))
    built.description = Description(task.as_part(), model.as_part())
    return built


def _split_losses(component: Component) -> tuple[Component, dict[str, Any]]:
    """Take the user's own losses out of `losses`, which leaves the weights of the task's own terms."""
    losses = component.get("losses")
    if not isinstance(losses, dict):
        return component, {}
    nodes = {name: each for name, each in losses.items() if is_node(each)}
    weights = {name: each for name, each in losses.items() if name not in nodes}
    if any(each is not None for each in weights.values()) or component.takes("losses"):
        return component.with_values(losses=weights), nodes
    return component.without("losses"), nodes


def _extra_loss(key: str, node: dict[str, Any]) -> ExtraLoss:
    component = Component.of(key, node, label="")
    weight = node.get("weight", 1.0)
    if isinstance(weight, bool) or not isinstance(weight, int | float) or not 0 <= weight < torch.inf:
        raise UserError(f"{key}.weight={weight} must be a number from 0 up.")
    component = component.without("weight")
    # A function that wants more arguments than it was given is the loss itself, and not a maker of one.
    is_the_loss = component.get("_partial_") or component.lacks_arguments()
    function = component.deferred() if is_the_loss else component.call()
    if not callable(function):
        raise UserError(
            f"{key}: {component.target} gives nothing that can be called with a prediction and a target."
        )
    if isinstance(function, nn.Module) and any(each.requires_grad for each in function.parameters()):
        log.info("%s has parameters of its own. They stay frozen.", key)
    return ExtraLoss(function, float(weight))


def load_network(settings: Settings, weights: Weights) -> nn.Module:
    with torch.random.fork_rng(devices=[]):  # initial weights must not use up the caller's random numbers
        model = settings.model.build(nn.Module)
    load_exactly(model, weights.state, weights.path)
    return model.eval()


def check_runnable(weights: Weights | None) -> Weights:
    if weights is None:
        raise UserError("No weights were given. Add weights=FILE, such as a run's checkpoints/best.ckpt.")
    return weights


def load_for_inference(settings: Settings, weights: Weights | None) -> AnyTask:
    weights = check_runnable(weights)
    task = _task_around(
        load_network(settings, weights), settings.task.with_values(ema_decay=None), settings.model
    )
    task.network_set.is_started = True
    task.baseline_state = weights.baseline
    task.description = Description(settings.task.as_part(), settings.model.as_part(), settings.data.as_part())
    return task.eval()


def load_for_fine_tuning(task: AnyTask, weights: Weights) -> frozenset[str]:
    """Take every tensor that fits. Say which layers start afresh.

    Return the tensors that LoRA must train in full: theirs, and embedding tables that hold new classes.
    """
    own = task.model.state_dict()
    saved = weights.description
    built = task.description
    assert built.task is not None and built.model is not None
    # Where the file is older than a number among the arguments, it had that one's default.
    defaults = {name: each.default for name, each in parameters_of(type(task.model)).items()}
    numbers = {
        name: defaults[name] for name in built.model.args if isinstance(defaults.get(name), int | float)
    }
    is_same_network = (
        saved.model is not None
        and saved.model.name == built.model.name
        and saved.model.target in (None, built.model.target)
        and all(built.model.args.get(key) == value for key, value in (numbers | saved.model.args).items())
    )
    if is_same_network and own.keys() != weights.state.keys():
        # The user changed nothing, so the file is damaged. This raises, and names the tensors.
        load_exactly(task.model, weights.state, weights.path)
    offered = task.adapt_weights(dict(weights.state), (saved.task or built.task).args)
    fitting = {key: value for key, value in offered.items() if key in own and own[key].shape == value.shape}
    if not fitting:
        raise UserError(f"weights: no tensor of {weights.path} fits this model. Leave the model's keys out.")
    task.model.load_state_dict(fitting, strict=False)
    log.info("Fine-tuning from %s.", weights.path)
    if task.adversary is not None:
        task.adversary.fine_tune_from(weights.discriminator, weights.path)
    if reset := [key for key in own if key not in fitting]:
        log.warning("Reset, because the file has nothing that fits: %s.", _layers(reset))
    if unused := [key for key in weights.state if key not in own]:
        log.warning("Not used from the file: %s.", _layers(unused))
    tables = (
        f"{name}.weight" for name, layer in task.model.named_modules() if isinstance(layer, nn.Embedding)
    )
    changed = (
        key for key in tables if key not in weights.state or not torch.equal(own[key], weights.state[key])
    )
    return frozenset((*reset, *changed))


def _layers(keys: Iterable[str]) -> str:
    return some(dict.fromkeys(key.rpartition(".")[0] or key for key in keys), 12)
