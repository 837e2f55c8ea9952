"""Other models and kinds of training that go through the contract suite. Each task lists its own in a module here."""

import importlib
import pkgutil
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field


@dataclass(frozen=True)
class Variant:
    #: The keys after `preset=tiny`, or a function that makes what they name in a given folder and returns them.
    keys: Sequence[str] | Callable = ()
    #: Part of the message with which each of these is refused: `onnx`, or a name in `STRATEGIES`.
    refused: dict[str, str] = field(default_factory=dict)
    #: Code for the run on one process, with which the strategies are compared.
    reference_patch: str = ""
    #: The file in inputs/ that makes the arguments of `predict`, if it is not the task's own.
    inputs: str = ""
    #: Whether `predict` writes other files than for the task's default.
    writes_other_files: bool = False


def all_variants():
    """Return each variant by a name such as `flow-pwcnet`."""
    return {
        f"{module.name}-{name}": variant
        for module in pkgutil.iter_modules(__path__)
        for name, variant in importlib.import_module(f"{__name__}.{module.name}").VARIANTS.items()
    }
