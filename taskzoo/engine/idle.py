"""Stops a command that was given a key which has no effect."""

from collections.abc import Iterator, Mapping
from typing import Any

from taskzoo.core.data import AnyData
from taskzoo.core.schedules import OneCycle
from taskzoo.core.task import AnyTask
from taskzoo.engine.config.nested import is_same_value, is_under, select
from taskzoo.engine.config.settings import EvalSettings, PredictSettings, Settings
from taskzoo.errors import UserError


def refuse(settings: Settings, causes: Mapping[str, str]) -> None:
    """`causes` says of each key why it has no effect. Only those that the user gave are a mistake."""
    # One recipe serves all commands, so those that use weights answer only for what was typed.
    reads_files = not isinstance(settings, EvalSettings | PredictSettings)
    lines = [
        f"{given.in_words(key)} has no effect. {cause}"
        for key, given in settings.given.items()
        if (reads_files or given.file is None)
        and (cause := next((causes[each] for each in causes if is_under(key, each)), None))
    ]
    if lines:
        raise UserError("\n".join(lines))


def _declared(group: str, built: object) -> dict[str, str]:
    arguments: dict[str, str] = getattr(built, "idle_arguments", dict)()
    # Only the data can tell that some of the task's keys are idle.
    return {name if name.startswith("task.") else f"{group}.{name}": each for name, each in arguments.items()}


def check_task(settings: Settings, task: AnyTask) -> None:
    """Ask a task that has been built, and its model."""
    refuse(settings, _declared("task", task) | _declared("model", task.model))


def check_data(settings: Settings, *sets: AnyData) -> None:
    """Ask DataModules that have listed their data. A key need act on only one of them."""
    first, *others = (dict(_of_any_data(settings, data)) | _declared("data", data) for data in sets)
    refuse(settings, {key: first[key] for key in first if all(key in other for other in others)})


def _of_any_data(settings: Settings, data: AnyData) -> Iterator[tuple[str, str]]:
    if settings.data.get("seed") != settings.seed:
        yield "data.seed", "Set seed for the order of the samples, or data.split_seed for the split."
    # Generated samples follow these keys without holding out any source.
    if data.val_root is not None or (data.root is not None and not data.held_out):
        for key in ("data.val_fraction", "data.split_seed"):
            yield key, "The data has its own samples to score, so nothing is held out. Leave it out."
    elif data.listing.fold:
        yield "data.val_fraction", "data.folds decides how much is held out. Leave one of the two out."
    if data.listing.ignores_seed:
        cause = "Validation takes a stretch of a video, or what the weights have not trained on, and draws no source."
        yield "data.split_seed", f"{cause} Vary seed, or data.fold with data.folds."


def check_inference(settings: Settings, task: AnyTask, *sets: AnyData) -> None:
    """For `eval` and `predict`: ask the task and the data, and refuse the keys that only training reads."""
    causes = {
        f"data.{name}": "Set data.val_batch_size instead." for name in ("batch_size", "global_batch_size")
    }
    for group, built in (("task", task), ("data", sets[0])):
        causes |= {f"{group}.{name}": "Only training reads it. Leave it out." for name in built.training_only}
    refuse(settings, causes)
    check_task(settings, task)
    check_data(settings, *sets)


def check_learnt(settings: Settings, learnt: Mapping[str, Any]) -> None:
    """Refuse a key of the task or the model that the values `learnt` from the data would replace."""
    causes = {}
    for component in (settings.task, settings.model):
        for key in settings.given:
            group, _, path = key.partition(".")
            name = path.partition(".")[0]
            if group != component.key or name not in learnt or not component.takes(name):
                continue
            # The data has worked from this value, and only completed or sorted it.
            is_followed = group == "task" and settings.data.get(name) == component.get(name)
            value = select(learnt, path)
            if not (is_followed or is_same_value(select(component.arguments, path), value)):
                causes[key] = f"It follows from the data, and is {value}. Leave it out."
    refuse(settings, causes)


def check_training(settings: Settings, schedule: object) -> None:
    """Go through the keys of the recipe that depend on another."""
    refuse(settings, dict(_of_training(settings, schedule)) | _declared("scheduler", schedule))


def _of_training(settings: Settings, schedule: object) -> Iterator[tuple[str, str]]:
    trainer = settings.trainer
    if settings.weights and settings.from_scratch:
        yield "from_scratch", "The run starts from weights=. Leave one of the two out."
    if not settings.task.get("ema_decay"):
        yield "task.ema_warmup", "There is no moving average. Add task.ema_decay=0.999, or leave it out."
    if not trainer.gradient_clip_val:
        yield "trainer.gradient_clip_algorithm", "Add trainer.gradient_clip_val, or leave it out."
    if trainer.check_val_every_n_epoch and repr(trainer.val_check_interval) not in ("1.0", "'1ep'"):
        yield (
            "trainer.val_check_interval",
            "trainer.check_val_every_n_epoch replaces it. Leave one of the two out.",
        )
    groups = [each for each in settings.parameters.groups.values() if each is not None]
    if settings.optimizer.get("weight_decay") == 0 and not any(each.weight_decay for each in groups):
        yield "parameters.no_decay", "Nothing decays. Set optimizer.weight_decay, or leave it out."
    cycles = isinstance(schedule, OneCycle) and schedule.cycle_momentum
    if cycles and settings.optimizer.target == "torch.optim.SGD":
        yield "optimizer.momentum", "The schedule sets the momentum. Add scheduler.cycle_momentum=false."
    elif settings.optimizer.get("momentum") == 0:
        yield "optimizer.dampening", "It dampens the momentum. Set optimizer.momentum, or leave it out."
