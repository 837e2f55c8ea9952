"""A validation scores every cheap answer, records what it was given, and refuses a task's slips."""

import math
from typing import NamedTuple

import pytest
import torch
from pytorch_lightning import Trainer

from taskzoo.core.data import DataModule
from taskzoo.core.items import Item
from taskzoo.core.scoring import SampleMean, strongest_first
from taskzoo.core.task import Task
from taskzoo.core.task.mistakes import has_unchecked_metrics
from taskzoo.errors import UserError


class Number(NamedTuple):
    name: list
    seed: torch.Tensor
    value: torch.Tensor


class Numbers(DataModule):
    batch_type = Number

    def __init__(self, val_batch_size=1, gain=1, **splits):
        super().__init__(val_batch_size=val_batch_size)
        self.gain = gain
        self.items = {
            split: [Item(str(value), str(value), ()) for value in values] for split, values in splits.items()
        }

    def load(self, item, seed, train):
        return Number(item.name, seed, torch.tensor([self.gain * float(item.name)]))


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


def test_the_checksum_follows_the_inputs_and_not_their_order_or_batches():
    sets = [
        Numbers(val=[1, 2, 3]),
        Numbers(val=[3, 1, 2], val_batch_size=2),
        Numbers(val=[1, 2, 3], gain=1.001),
    ]
    plain, rebatched, scaled = (scores_of(Guess(torch.nn.Linear(1, 1)), data).inputs for data in sets)
    assert plain == rebatched != scaled


@pytest.mark.parametrize(
    ("attributes", "message"),
    [
        ({"higher_is_better": ("eror",)}, "names eror, which is no metric. Did you mean error?"),
        ({"higher_is_better": ("ERROR",)}, "names ERROR, which is no metric"),
        ({"build_metrics": lambda _: {"error": SampleMean(), "dice": SampleMean()}}, "dice but never feeds"),
    ],
)
def test_a_slip_is_an_error_unless_the_metric_is_optional(attributes, message):
    slipping = type("Slipping", (Guess,), attributes)
    assert has_unchecked_metrics(slipping) and not has_unchecked_metrics(Guess)
    with pytest.raises(UserError, match=message):
        scores_of(slipping(torch.nn.Linear(1, 1)), Numbers(val=[1]))
    excused = type("Excused", (slipping,), {"optional_metrics": ("eror", "ERROR", "dice")})
    assert "error" in scores_of(excused(torch.nn.Linear(1, 1)), Numbers(val=[1])).metrics


def test_a_misspelt_attribute_is_refused_with_its_class():
    with pytest.raises(UserError, match="Did you mean higher_is_better"):
        type("Slipping", (Guess,), {"higher_is_beter": ("error",)})
