"""Annotations give one message, whether the engine or a program builds the class."""

from collections.abc import Sequence
from pathlib import Path
from typing import Literal

import numpy as np
import pytest
from torch import nn

from taskzoo.core.bounds import Width, bounded
from taskzoo.engine.config.components import Component
from taskzoo.errors import UserError


class Net:
    @bounded("model")
    def __init__(
        self,
        width: Width | Literal["auto"] = 8,
        depths: Sequence[Width] = (1,),
        rate: float = 0.1,
        tail: Literal["plain", "residual"] | None = None,
        scores: Sequence[Literal["psnr", "ssim"]] = (),
        file: str | Path | None = None,
        activation: nn.Module | None = None,
    ):
        self.width = width


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"width": 0}, "model.width=0 must be at least 1."),
        ({"width": "wide"}, "model.width=wide must be auto or a whole number."),
        ({"depths": [1, 10**6]}, "model.depths.1=1000000 must be at most 16384."),
        ({"rate": float("nan")}, "model.rate=nan must be a finite number."),
        ({"tail": "residul"}, "model.tail=residul is not an option. Did you mean residual?"),
        ({"scores": ["psnr", "sim"]}, "model.scores.1=sim is not an option. Did you mean ssim?"),
    ],
)
def test_the_engine_and_python_refuse_alike(arguments, message, monkeypatch):
    monkeypatch.setattr(Component, "factory", Net)
    node = Component("model", "mine", "taskzoo.Net", arguments)
    for build in (node.check, lambda: Net(**arguments)):
        with pytest.raises(UserError) as refusal:
            build()
        assert str(refusal.value) == message


def test_numbers_and_objects_from_python_pass_unchanged():
    width = np.int64(4)
    assert Net(width, range(1, 3), np.float32(0.5), file=Path("a"), activation=nn.ReLU()).width is width
    with pytest.raises(UserError, match="model.width=0 must be at least 1"):
        Net(np.int64(0))
