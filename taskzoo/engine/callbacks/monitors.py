"""Finds a misspelt `monitor`. Only a validation shows which metrics there are."""

from collections.abc import Sequence

from pytorch_lightning import Callback
from pytorch_lightning import callbacks as stock

from taskzoo.core.schedules import Plateau
from taskzoo.core.task import AnyTask, Task
from taskzoo.core.task.mistakes import has_unchecked_metrics
from taskzoo.core.task.optional import lead_metric_of
from taskzoo.engine.callbacks.early_stopping import EarlyStopping
from taskzoo.engine.config.settings import Settings
from taskzoo.engine.plan import Monitor, Plan
from taskzoo.errors import UserError, check_choice, suggestion


def watches_other_metrics(settings: Settings, plan: Plan) -> bool:
    """Whether anything monitors a metric that the task is not sure to have, or the task names one."""
    task = settings.task.subclass_of(Task)
    watchers = (settings.scheduler, *plan.callbacks)
    named = {plan.monitor.metric, *(str(each.get("monitor") or "loss") for each in watchers)}
    certain = {"loss", lead_metric_of(task, settings.task.arguments)}
    return has_unchecked_metrics(task) or not {name.removeprefix("val/") for name in named} <= certain


def check_monitors(
    task: AnyTask, monitor: Monitor, callbacks: Sequence[Callback], logged: Sequence[str]
) -> None:
    """Check every monitor against a validation that ran without `callbacks`, and logged these names."""
    assert task.scores is not None
    watched = {"checkpoint.monitor": monitor.metric}
    schedule = task.optimization.schedule
    if scheduler := schedule if isinstance(schedule, Plateau) else task.optimization.torch_scheduler:
        watched["scheduler.monitor"] = scheduler.monitor.removeprefix("val/")
    for callback in callbacks:
        if isinstance(callback, EarlyStopping):
            watched["callbacks.early_stopping.monitor"] = callback.monitor
    for key, metric in watched.items():
        check_choice(key, metric, task.scores.metrics)
    # A user's own callback may log what another one monitors.
    if all(type(each).__module__.startswith(("pytorch_lightning.", "taskzoo.")) for each in callbacks):
        check_stock_monitors(callbacks, logged)


def check_stock_monitors(callbacks: Sequence[Callback], logged: Sequence[str]) -> None:
    """Lightning's own callbacks would report a misspelt metric only after the first validation in training."""
    for callback in callbacks:
        if not isinstance(callback, stock.ModelCheckpoint | stock.EarlyStopping):
            continue
        if (name := callback.monitor) is None or name in logged:
            continue
        # Another name may be one that a user's code logs during training.
        if name.startswith("val/") or f"val/{name.removeprefix('val_')}" in logged:
            raise UserError(
                f"{type(callback).__name__} monitors {name}, which no validation gives. {suggestion(name, logged)}"
            )
