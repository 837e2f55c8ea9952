"""What a task may do before it is built: read published weights, or make and inspect files."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, ClassVar

from torch import Tensor

from taskzoo.core.data import DataModule
from taskzoo.core.published import Imported
from taskzoo.io.tensor_files import WeightsFile


class Preparable:
    """All of it is optional. `args` are the task's arguments so far."""

    #: Arguments that describe the weights rather than the recipe, so fine-tuning takes them from `weights=`.
    inherited: ClassVar[tuple[str, ...]] = ()
    #: Arguments that fine-tuning takes from `weights=` too, unless the experiment or the user sets them.
    carried: ClassVar[tuple[str, ...]] = ()
    #: Further arguments that say what the weights mean. A resumed run cannot change these, nor `inherited`.
    fixed_on_resume: ClassVar[tuple[str, ...]] = ()
    #: Arguments that `eval` and `predict` do not read.
    training_only: ClassVar[tuple[str, ...]] = ()
    #: Arguments that name the user's own material. Giving one makes `preset=auto` choose `full`.
    sources: ClassVar[tuple[str, ...]] = ()
    #: The argument that names a file for `settings` to read. It counts as a source.
    settings_argument: ClassVar[str] = "config_file"

    @classmethod
    def recognise(cls, file: WeightsFile, args: Mapping[str, Any]) -> Imported | None:
        """Translate a published layout, or return None. `args` holds only what the user typed."""
        return None

    @classmethod
    def recognise_by_library(cls, file: WeightsFile) -> Imported | None:
        """Have a library that knows many layouts translate a file that no task has recognised.

        It is not asked where the user names a model of their own, which takes the file's tensors as they are.
        """
        return None

    @classmethod
    def settings(cls, args: Mapping[str, Any]) -> dict[str, Any]:
        """Config values by dotted key that a file named in `args` asks for. The command line beats them."""
        return {}

    @classmethod
    def review(cls, args: Mapping[str, Any], data: DataModule[Any, Any]) -> None:
        """Before a new run, and in `check`: warn about data that does not suit `args`. It writes nothing."""

    @classmethod
    def prepare(cls, args: Mapping[str, Any], data: DataModule[Any, Any], run_dir: Path) -> dict[str, Any]:
        """Before a new run: make or inspect files, and return values to be used like `describe`'s.

        Only rank zero calls it.
        """
        return {}

    @classmethod
    def stand_ins(cls, args: Mapping[str, Any], folder: Path) -> dict[str, Any]:
        """For `benchmark` without data: values like `describe`'s that give the recipe its usual size."""
        return {}

    @classmethod
    def adapt_arguments(cls, args: Mapping[str, Any], earlier: Mapping[str, Any]) -> dict[str, Any]:
        """Before fine-tuning, once the data is known: the weights' arguments, `earlier`, that still hold."""
        return {}

    def adapt_weights(self, state: dict[str, Tensor], args: Mapping[str, Any]) -> dict[str, Tensor]:
        """Before fine-tuning from a task built with `args`: drop tensors that fit but mean something else."""
        return state
