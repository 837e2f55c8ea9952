"""Packed samples reach every reader of a DataModule as finished floats."""

import pickle
from typing import Any, NamedTuple

import pytest
import pytorch_lightning as pl
import torch

from taskzoo.core.data import DataModule
from taskzoo.core.data.packed import CPU, to_unit
from taskzoo.core.data.samplers import StepSampler
from taskzoo.core.data.samples import collate
from taskzoo.core.items import Item


class Batch(NamedTuple):
    name: Any
    seed: Any
    image: Any
    absent: Any = None


class Bytes(NamedTuple):
    name: Any
    seed: Any
    pixels: Any

    def unpack(self):
        image = to_unit(self.pixels)
        return Batch(self.name, self.seed, image @ torch.eye(2))


class Mixed(DataModule):
    """Its items are 8-bit, 16-bit and unpacked in turn. Each is as bright as its seed says."""

    def demo_items(self):
        items = [Item(str(number), str(number), ()) for number in range(12)]
        return {"train": items[:8], "val": items[8:]}

    def predict_items(self, inputs, count):
        return self.demo_items()["val"]

    def load_packed(self, item, seed, train):
        level, kind = seed % 256, int(item.name) % 4
        if kind == 3:
            return Batch(item.name, seed, torch.full((2, 2), level / 255))
        dtype, factor = (torch.uint16, 257) if kind == 2 else (torch.uint8, 1)
        return Bytes(item.name, seed, torch.full((2, 2), level * factor).to(dtype))

    def load_packed_input(self, item, seed):
        return self.load_packed(item, seed, False)


class Negative(Mixed):
    def load(self, item, seed, train):
        sample = super().load(item, seed, train)
        return sample._replace(image=-sample.image)

    def load_input(self, item, seed):
        sample = super().load_input(item, seed)
        return sample._replace(image=-sample.image)


def prepared(kind=Mixed, **options):
    data = kind(demo=True, batch_size=8, val_batch_size=4, **options)
    data.prepare_training()
    data.prepare_predicting([], 1)
    return data


def assert_finished(batch, sign=1):
    assert type(batch) is Batch and batch.absent is None
    wanted = (torch.as_tensor(batch.seed) % 256 / 255)[..., None, None].expand_as(batch.image)
    torch.testing.assert_close(batch.image, sign * wanted)


@pytest.mark.parametrize(("kind", "sign"), [(Mixed, 1), (Negative, -1)])
@pytest.mark.parametrize("workers", [0, "auto", 1])
def test_every_way_to_read_gives_finished_samples(kind, sign, workers):
    data = prepared(kind, num_workers=workers)
    item = data.items["train"][1]
    samples = [data.load(item, 5, True), data.load_input(item, 5), data.dataset("train")[1]]
    assert all(type(sample.seed) is int and sample.image.shape == (2, 2) for sample in samples)
    steps = [*data.val_dataloader(), *data.predict_dataloader(), list(data.train_dataloader())]
    for batch in [*samples, data.training_batch(CPU, 3), *(batch for step in steps for batch in step)]:
        assert_finished(batch, sign)


def test_a_batch_of_mixed_forms_keeps_the_order_of_its_samples():
    data = prepared()
    wanted = collate([data.dataset("train")[draw] for draw in StepSampler(8, 8, lambda: range(1), 0, 0, 1)])
    with torch.autocast("cpu"):
        batches = [data.training_batch(CPU), *data.train_dataloader()]
    for batch in batches:
        assert batch.name == wanted.name and torch.equal(batch.image, wanted.image)


def test_workers_send_bytes():
    loader = prepared().train_dataloader()
    assert pickle.loads(pickle.dumps(loader.dataset))[0].pixels.dtype == torch.uint8


@pytest.mark.filterwarnings("ignore")
def test_a_plain_trainer_predicts_on_finished_batches():
    class Echo(pl.LightningModule):
        def predict_step(self, batches, index):
            return batches

    trainer = pl.Trainer(accelerator="cpu", logger=False, enable_progress_bar=False)
    data = prepared()
    for given in ({"datamodule": data}, {"dataloaders": prepared().predict_dataloader()}):
        (step,) = trainer.predict(Echo(), **given)
        assert sum(len(batch.name) for batch in step) == 4
        for batch in step:
            assert_finished(batch)
