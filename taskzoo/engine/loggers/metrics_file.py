"""`metrics.csv` as one more logger, so that it gets whatever the others get."""

import numbers
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from pytorch_lightning.loggers import Logger
from torch import Tensor

from taskzoo.engine.run.history import History


class MetricsFile(Logger):
    """`history` is None on every rank but the first, which alone writes."""

    def __init__(self, run_dir: Path, history: History | None) -> None:
        super().__init__()
        self.run_dir = run_dir
        self.history = history

    @property
    def name(self) -> str:
        return ""

    @property
    def version(self) -> str:
        return ""

    @property
    def save_dir(self) -> str:
        return str(self.run_dir)

    log_dir = save_dir

    def log_hyperparams(self, params: Any, *args: Any, **kwargs: Any) -> None:
        """`config.yaml` has them."""

    def log_metrics(self, metrics: Mapping[str, Any], step: int | None = None) -> None:
        if self.history is not None:
            values = {
                key: float(each) for key, each in metrics.items() if isinstance(each, numbers.Real | Tensor)
            }
            self.history.add(self.history.last_step if step is None else step, values)
