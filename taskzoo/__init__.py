"""Six vision workloads on one training engine."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from taskzoo.commands.api import load_model, load_task, predict

__version__ = "0.1.0"
__all__ = ["__version__", "load_model", "load_task", "predict"]


def __getattr__(name: str) -> Any:
    # Lazy, so that `--help` answers without importing torch.
    if name in __all__:
        return getattr(import_module("taskzoo.commands.api"), name)
    raise AttributeError(f"module 'taskzoo' has no attribute {name!r}")
