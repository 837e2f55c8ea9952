"""Every cheap answer is scored, and the strongest is the baseline."""

import math
from typing import NamedTuple

import pytest
import torch
from pytorch_lightning import Trainer

from taskzoo.core.data import DataModule
from taskzoo.core.items import Item
from taskzoo.core.scoring import strongest_first
from taskzoo.core.task import Task


class Number(NamedTuple):
    name: list
    seed: torch.Tensor
    value: torch.Tensor


class Numbers(DataModule):
    batch_type = Number

    def __init__(self, **splits):
        super().__init__()
        self.items = {
            split: [Item(str(value), str(value), ()) for value in values] for split, values in splits.items()
        }

    def load(self, item, seed, train):
        return Number(item.name, seed, torch.tensor([float(item.name)]))


class Guess(Task):
    batch_type = Number
    lead_metric = "error"
    baseline_samples = 10

    def loss(self, batch):
        return {"error": (self.predict(batch) - batch.value).abs().mean()}

    def predict(self, batch):
        return self.network(batch.value)

    def sample_scores(self, batch, prediction):
        return {"error": (prediction - batch.value).abs()[:, 0]}

    def fit_baseline(self, batches):
        return {"mean": torch.cat([batch.value for batch in batches]).mean()}

    def has_fitted_baseline(self):
        return "mean" in self.baseline_state

    def baselines(self, batch):
        answers = {"zero": 0 * batch.value, "mean": 0 * batch.value + self.baseline_state["mean"]}
        return answers | ({"knows one": batch.value} if batch.name == ["10"] else {})


def scores_of(task, data):
    trainer = Trainer(accelerator="cpu", logger=False, enable_progress_bar=False)
    trainer.validate(task, datamodule=data, verbose=False)
    return task.scores


@pytest.mark.parametrize(
    ("state", "train", "error"),
    [
        ({"mean": torch.tensor(7.0)}, [4, 6], 4),
        ({}, [4, 6], 6),
        ({"of another baseline": torch.zeros(())}, [4, 6], 6),
        ({}, [], 1),
    ],
    ids=["stored", "training part", "incomplete", "scored samples"],
)
def test_the_strongest_of_the_baselines_that_answer_every_sample_comes_first(state, train, error):
    task = Guess(torch.nn.Linear(1, 1))
    task.baseline_state = state
    scores = scores_of(task, Numbers(train=train, val=[10, 12]))
    assert list(scores.baselines.items()) == [("mean", {"error": error}), ("zero", {"error": 11})]
    assert scores.baseline == {"error": error}


def test_baselines_rank_by_the_direction_of_the_lead_metric_or_else_of_their_first():
    baselines = {"broken": {"psnr": math.nan}, "nearest": {"psnr": 20.0}, "bicubic": {"psnr": 25.0}}
    for lead in ("psnr", "loss"):
        assert list(strongest_first(baselines, lead, "psnr".__eq__)) == ["bicubic", "nearest", "broken"]
