"""Builds the callbacks that `callbacks=` chose, and refuses the few that would break a run's guarantees."""

import logging
from collections.abc import Sequence
from pathlib import Path

from pytorch_lightning import Callback
from pytorch_lightning import callbacks as stock

from taskzoo.engine.checkpoint import files
from taskzoo.engine.config.components import Component
from taskzoo.engine.plan import Monitor
from taskzoo.errors import UserError

log = logging.getLogger(__name__)

#: Why each cannot work, and what to do instead. docs/extending.md lists them too.
REFUSED: dict[type[Callback], str] = {
    stock.WeightAveraging: "replaces the weights in checkpoints, so the run could not resume. Use task.ema_decay",
    stock.GradientAccumulationScheduler: "changes the global batch, which fixes the order of the data. "
    "Fine-tune with weights= at the other batch size",
    stock.BatchSizeFinder: "changes the batch after the run is planned. Try sizes with the benchmark command",
    stock.LearningRateFinder: "trains and rewinds behind the run's back. Sweep optimizer.lr with -m",
    stock.BaseFinetuning: "adds optimizer groups in mid-run. Use parameters.freeze, then fine-tune with weights=",
    stock.ModelPruning: "renames the model's tensors, so checkpoints would not load. Prune the result of load_model",
}


def plan_callbacks(callbacks: Sequence[Component], monitor: Monitor) -> tuple[Component, ...]:
    """A callback whose `monitor` is null watches the run's own metric. To ModelCheckpoint, null means none."""

    def watching(callback: Component) -> Component:
        if callback.arguments.get("monitor", "") is not None or callback.is_a(stock.Checkpoint):
            return callback
        return callback.with_values(
            monitor=("val/" if callback.is_a(stock.EarlyStopping) else "") + monitor.metric
        )

    return tuple(map(watching, callbacks))


def build_callbacks(components: Sequence[Component], run_dir: Path | None = None) -> list[Callback]:
    callbacks = []
    for component in components:
        callback = component.build(Callback)
        for kind, reason in REFUSED.items():
            if isinstance(callback, kind):
                raise UserError(f"{component.key} cannot work here: {kind.__name__} {reason}.")
        if isinstance(callback, stock.ModelCheckpoint) and run_dir is not None:
            _keep_apart(callback, component.key, run_dir / "checkpoints")
        files.check_readable(callback.state_dict(), component.key)
        callbacks.append(callback)
    return callbacks


def _keep_apart(callback: stock.ModelCheckpoint, key: str, folder: Path) -> None:
    """Let it write beside the run's own checkpoints, but never over them."""
    callback.dirpath = callback.dirpath or str(folder.resolve())
    if Path(callback.dirpath).resolve() != folder.resolve():
        return
    if f"{callback.filename}.ckpt" in (files.LAST, files.PREVIOUS, files.BEST):
        raise UserError(
            f"{key}.filename={callback.filename} is one of the run's own checkpoints. Choose another."
        )
    if callback.save_last:
        callback.save_last = False
        log.info("%s.save_last: the run writes %s itself.", key, folder / files.LAST)
