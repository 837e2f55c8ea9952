"""A user's own classes, which the tests name in YAML files of their own."""

import json
from pathlib import Path

import torch
from pytorch_lightning import Callback
from torch import nn

from taskzoo.metrics.images import SampleMean
from taskzoo.tasks.sr import SuperResolution


class Net(nn.Module):
    def __init__(self, width=4, activation=None, norm=nn.Identity):
        super().__init__()
        self.first = nn.Conv2d(3, width, 3, padding=1, bias=False)
        self.norm = norm(width)
        self.activation = activation or nn.ReLU()
        self.middle = nn.Conv2d(width, width, 1)
        self.last = nn.Conv2d(width, 12, 3, padding=1)

    def forward(self, image):
        features = self.middle(self.activation(self.norm(self.first(image))))
        return nn.functional.pixel_shuffle(self.last(features), 2)

    @classmethod
    def wide(cls, times):
        return cls(4 * times)


def make_net(**options):
    return Net(options["size"])


class Open(Net):
    def __init__(self, **options):
        super().__init__(**options)


class Journal(Callback):
    """Writes down the hooks that it sees. Its state is its count of epochs."""

    def __init__(self, file=None):
        self.file = file
        self.epochs = 0

    def note(self, trainer, hook, **values):
        if self.file and trainer.is_global_zero:
            with Path(self.file).open("a") as lines:
                print(json.dumps([hook, trainer.current_epoch, trainer.global_step, values]), file=lines)

    def on_train_start(self, trainer, task):
        log_dir = trainer.log_dir
        self.note(
            trainer,
            "start",
            logger=type(trainer.logger).__name__,
            log_dir=str(log_dir),
            epochs=trainer.max_epochs,
        )

    def on_train_epoch_start(self, trainer, task):
        self.note(trainer, "epoch_start")

    def on_train_batch_start(self, trainer, task, batch, index):
        self.note(trainer, "batch", index=index, names=sorted(batch.name))

    def on_validation_end(self, trainer, task):
        self.note(trainer, "validation")

    def on_train_epoch_end(self, trainer, task):
        self.epochs += 1
        self.note(trainer, "epoch_end", counted=self.epochs)

    def state_dict(self):
        return {"epochs": self.epochs}

    def load_state_dict(self, state):
        self.epochs = state["epochs"]


class Brake(Journal):
    """Lowers the rate after each epoch, by more the more epochs it has counted."""

    def on_train_epoch_end(self, trainer, task):
        super().on_train_epoch_end(trainer, task)
        for group in trainer.optimizers[0].param_groups:
            group["lr"] /= 1 + self.epochs


class Unsaveable(Callback):
    def state_dict(self):
        return {"lock": Path}


class Chatty(SuperResolution):
    def loss(self, batch):
        self.log("own/brightness", batch.high.mean())
        self.log("own/step", float(self.global_step), on_step=False, on_epoch=True, batch_size=1)
        return super().loss(batch)

    def predict(self, batch):
        self.log("own/seen", 1.0, reduce_fx="sum", batch_size=1)
        return super().predict(batch)


class OwnOptimizer(SuperResolution):
    def configure_optimizers(self):
        optimizer = torch.optim.SGD(self.model.parameters(), lr=0.1, momentum=0.9)
        return [optimizer], [
            {"scheduler": torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5), "interval": "step"}
        ]


class OnlyL1(SuperResolution):
    def loss(self, batch):
        return {"l1": (self.network(batch.low) - batch.high).abs().mean()}


class Forgetful(SuperResolution):
    def build_metrics(self):
        return {"psnr": SampleMean(), "ssim": SampleMean(), "dice": SampleMean()}


def speckled(image, scale, random, strength=0.05):
    low = image[::scale, ::scale]
    return low + random.normal(0, strength, low.shape)


class Speckle:
    def __init__(self, strength=0.05):
        self.strength = strength

    def __call__(self, image, scale, random):
        return speckled(image, scale, random, self.strength)
