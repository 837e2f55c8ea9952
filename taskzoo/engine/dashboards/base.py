"""The interface of a dashboard, and the guard that keeps its failures away from training."""

import logging
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, cast

log = logging.getLogger(__name__)

STEP_KEY = "trainer/global_step"


class Dashboard:
    """`logger=none`. Constructors check what they can and start nothing."""

    def start(self, folder: Path, config: Mapping[str, Any] | None) -> None:
        """Begin or continue the run in `folder`. Without `config`, only the summary will be added to."""

    def scalars(self, values: Mapping[str, float], step: int) -> None: ...

    def pictures(self, files: Mapping[str, Path], step: int) -> None: ...

    def table(self, key: str, rows: Sequence[Mapping[str, Any]], step: int) -> None: ...

    def summary(self, values: Mapping[str, float]) -> None: ...

    def finish(self, exit_code: int, best_checkpoint: Path | None = None) -> None: ...


class _Guard:
    def __init__(self, dashboard: Dashboard) -> None:
        self._dashboard, self._failed = dashboard, set[str]()

    def __getattr__(self, method: str) -> Any:
        def call(*arguments: Any) -> None:
            if "start" in self._failed:
                return
            try:
                getattr(self._dashboard, method)(*arguments)
            except Exception as error:
                if method not in self._failed:
                    log.warning(
                        "The logger failed (%s: %s). The run goes on; metrics.csv has every number.",
                        method,
                        error,
                    )
                self._failed.add(method)

        return call


def guarded(dashboard: Dashboard) -> Dashboard:
    return cast(Dashboard, _Guard(dashboard))
