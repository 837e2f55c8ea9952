"""Annotations that state an argument's range. docs/configuration.md lists the limits."""

import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Annotated, ParamSpec

from pydantic import Field

from taskzoo.core.annotations import INFINITY_ALLOWED, OWN_TEXT, check_finite, check_kind

Arguments = ParamSpec("Arguments")

MAX_WIDTH = 16_384
MAX_DEPTH = 128
MAX_STAGES = 32
MAX_BATCH = 65_536
MAX_GLOBAL_BATCH = 2**20
MAX_STEPS = 10**12
MAX_RATE_FACTOR = 1000

#: The channels of a layer.
Width = Annotated[int, Field(ge=1, le=MAX_WIDTH)]
#: How often a block is repeated.
Depth = Annotated[int, Field(ge=1, le=MAX_DEPTH)]
DepthOrZero = Annotated[int, Field(ge=0, le=MAX_DEPTH)]
Fraction = Annotated[float, Field(ge=0, le=1)]
#: A dropout rate or a momentum.
BelowOne = Annotated[float, Field(ge=0, lt=1)]
Betas = Annotated[Sequence[BelowOne], Field(min_length=2, max_length=2)]
LearningRate = Annotated[float, Field(ge=0, le=1000)]
#: With 0, a gradient of 0 would make the weights NaN.
Epsilon = Annotated[float, Field(gt=0, le=1000)]
#: A multiple of the learning rate.
RateFactor = Annotated[float, Field(ge=0, le=MAX_RATE_FACTOR)]
WeightDecay = Annotated[float, Field(ge=0, le=1000)]
#: A cap or a divisor. No other argument of ours may be infinite.
FloatOrInfinity = Annotated[float, INFINITY_ALLOWED]
#: One text or several, in which 007, no and ${x} mean nothing.
Texts = Annotated[Sequence[str] | str, OWN_TEXT]


def as_list(texts: Texts) -> list[str]:
    return [texts] if isinstance(texts, str) else list(texts)


def bounded(section: str) -> Callable[[Callable[Arguments, None]], Callable[Arguments, None]]:
    """Make a constructor refuse what its annotations rule out, naming the key under `section`.

    A range is `Annotated[int, Field(ge=1)]` and a choice is `Literal["a", "b"]`, also inside lists and unions.
    The engine checks a config in the same way, so a call from Python gets the same message.
    """

    def decorate(constructor: Callable[Arguments, None]) -> Callable[Arguments, None]:
        parameters = inspect.signature(constructor).parameters

        @functools.wraps(constructor)
        def checked(*args: Arguments.args, **kwargs: Arguments.kwargs) -> None:
            given = dict(zip(parameters, args, strict=False)) | kwargs
            for name in (name for name in parameters if name in given and name != "self"):
                check_finite(f"{section}.{name}", given[name], parameters[name].annotation)
                check_kind(f"{section}.{name}", given[name], parameters[name].annotation)
            constructor(*args, **kwargs)

        return checked

    return decorate
