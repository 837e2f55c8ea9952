"""A small upscaler whose fast path has a planted fault. A trial's child imports it by name."""

import os
import time

import torch
from torch import nn

#: Lets `kernels=auto` try them in a short run on a CPU.
TRIES_KERNELS = """
from taskzoo.engine.fast import paths, trial
trial.is_long = lambda _: True
paths.obstacle = lambda path, *_: None
"""


def arguments(fault):
    model = ["model._target_=tests.engine.planted.Planted", f"+model.fault={fault}"]
    return ["task=sr", "preset=tiny", "trainer.accelerator=cpu", "trainer.limit_val_batches=1", *model]


class Planted(nn.Module):
    """Its plain path dawdles, so that a sound fast path is faster on any machine."""

    wait = staticmethod(time.sleep)

    def __init__(self, fault: str = "none"):
        super().__init__()
        self.fault = fault
        self.is_fast = False
        self.first = nn.Conv2d(3, 8, 3, padding=1)
        self.norm = nn.BatchNorm2d(8)
        self.dropout = nn.Dropout(0.1)
        self.last = nn.Conv2d(8, 12, 3, padding=1)
        nn.init.zeros_(self.last.weight)  # which would hide every fault before it
        self.first_image = None

    def use_kernels(self, on):
        self.is_fast = on
        return True

    def forward(self, image):
        fault = self.fault if self.is_fast else None
        if fault == "crash":
            os.abort()
        if fault == "error":
            raise RuntimeError("an illegal memory access")
        self.wait({None: 0.1, "slow": 0.4, "hang": 3600}.get(fault, 0))
        if fault == "stale":
            self.first_image = image = image if self.first_image is None else self.first_image
        hidden = self.first(image)
        if fault == "gradient":
            hidden = 1.25 * hidden - 0.25 * hidden.detach()
        if fault == "none":  # the same sum, rounded otherwise
            hidden = self.first(3 * image) / 3 + self.first.bias.view(-1, 1, 1) * 2 / 3
        output = torch.pixel_shuffle(self.last(self.dropout(self.norm(hidden).relu())), 2)
        return output + {"loss": 0.1, "undefined": torch.nan}.get(fault, 0)
