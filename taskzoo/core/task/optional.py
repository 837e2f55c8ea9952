"""Members that few tasks need. `Task` does not define them; a task has one by defining it under this name.

So it is with `idle_arguments`, which docs/extending.md describes, and with the step's `HasPhases`.
"""

from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol, runtime_checkable

from torch import Tensor

if TYPE_CHECKING:
    from taskzoo.core.task import AnyTask

# Scores.


@runtime_checkable
class ChoosesLeadMetric(Protocol):
    def lead_metric_for(self, args: Mapping[str, Any]) -> str:
        """A classmethod, for a task whose `lead_metric` has no value under some arguments."""


def lead_metric_of(task: "AnyTask | type[AnyTask]", args: Mapping[str, Any]) -> str:
    return task.lead_metric_for(args) if isinstance(task, ChoosesLeadMetric) else task.lead_metric


@runtime_checkable
class NamesScoredInputs(Protocol):
    def scored_inputs(self, batch: Any) -> list[Tensor]:
        """The tensors, with a row per sample, that two models must have been given for their scores to compare.

        Without it, they are all of the batch's.
        """


@runtime_checkable
class DefinesMetrics(Protocol):
    def metric_definitions(self) -> dict[str, str]:
        """For shell patterns of metrics, a text that changes with their meaning. Only equal ones compare."""


# Before the task is built. These are classmethods, and `args` are the task's arguments so far.


class ReadsSettings(Protocol):
    """Required of a task that sets `settings_argument`."""

    def settings(self, args: Mapping[str, Any]) -> dict[str, Any]:
        """Config values by dotted key that a file named in `args` asks for. The command line beats them."""


@runtime_checkable
class AdaptsArguments(Protocol):
    def adapt_arguments(self, args: Mapping[str, Any], earlier: Mapping[str, Any]) -> dict[str, Any]:
        """Before fine-tuning, once the data is known: the weights' arguments, `earlier`, that still hold."""


@runtime_checkable
class HasStandIns(Protocol):
    def stand_ins(self, args: Mapping[str, Any], folder: Path) -> dict[str, Any]:
        """For `benchmark` without data: values like `describe`'s that give the recipe its usual size."""


# Benchmarks and exports.


@runtime_checkable
class CachesInputs(Protocol):
    def as_in_a_run(self, batch: Any) -> Any:
        """For `benchmark`, which counts a step's work before the run has cached anything: add what it will cache."""


def as_in_a_run(task: "AnyTask", batch: Any) -> Any:
    return task.as_in_a_run(batch) if isinstance(task, CachesInputs) else batch


@runtime_checkable
class Embeds(Protocol):
    def embeddable(self) -> dict[str, dict[str, Tensor]]:
        """Frozen weights that an export may carry, by the name of the argument that holds their path.

        They are stored as `<argument>.<key>`, and on loading that argument points at the export itself.
        """


class ExportsFolders(Protocol):
    """Required of a task that sets `folder_formats`."""

    def export_folder(self, folder_format: str, folder: Path) -> dict[str, Any]:
        """Fill the empty `folder` and check the result. The plain values returned go into its `FOLDER_NOTES`."""
