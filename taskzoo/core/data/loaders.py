"""The half of a DataModule that turns listed items into Lightning's loaders."""

import math
from collections.abc import Callable, Container, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, Generic, NamedTuple

import torch
from pytorch_lightning import LightningDataModule
from torch.utils.data import DataLoader

from taskzoo.core.data.listing import Fact, Listing
from taskzoo.core.data.samplers import PaddedSampler, StepSampler
from taskzoo.core.data.samples import BatchT, Samples, collate, collate_by_shape
from taskzoo.core.data.workers import WorkerLoader, cores_per_rank, read_ahead, start_worker
from taskzoo.core.items import ItemT
from taskzoo.core.seeds import derive_seed
from taskzoo.errors import UserError


class Clip(NamedTuple):
    """The part of a video that an input of `predict` covers."""

    frames: range
    seconds: Sequence[float]  # of each of these, from the video's first frame
    #: Whether `load_frame` reads each frame as a sample. Otherwise `load_input` reads the input as one.
    is_streamed: bool = True


class _ReadAheadLoader(DataLoader[Any]):
    """Reads the next step's samples in a thread. They are stacked outside it, as reading is often the slower part."""

    def __iter__(self) -> Iterator[Any]:  # type: ignore[override]
        return map(collate_by_shape, read_ahead(super().__iter__()))


class Loaders(LightningDataModule, Generic[ItemT, BatchT]):
    """`DataModule` sets these attributes, and documents them and the first three methods."""

    listing: Listing[ItemT]
    batch_size: int
    val_batch_size: int
    num_workers: int | str
    on_error: str
    seed: int
    skip_log: Path | None
    predicted: frozenset[str]
    #: The `clip_of` each input of `predict` that has one, by name.
    clips = Fact[dict[str, Clip]]()

    def load(self, item: ItemT, seed: int, train: bool) -> BatchT:
        raise NotImplementedError

    def load_input(self, item: ItemT, seed: int) -> Any:
        raise NotImplementedError

    def load_frame(self, item: ItemT, seed: int, number: int) -> Any:
        raise NotImplementedError

    @property
    def items(self) -> Mapping[str, list[ItemT]]:
        return self.listing.items

    @items.setter
    def items(self, items: Mapping[str, list[ItemT]]) -> None:
        self.listing = replace(self.listing, items=items)

    @property
    def is_built_in(self) -> bool:
        """Whether the class is taskzoo's own, which needs only its listing, and can read in a thread or from memory."""
        return type(self).__module__.startswith("taskzoo.")

    @property
    def streamed(self) -> dict[str, range]:
        """The frames of each input of `predict` that is read frame by frame."""
        return {name: clip.frames for name, clip in self.clips.items() if clip.is_streamed}

    def dataset(self, split: str) -> Samples[ItemT, BatchT]:
        """Return the samples of `train`, `val`, `test` or `predict`."""
        if split not in self.items:
            raise UserError(f"The data has no {split} split.")
        read = self.load_input if split == "predict" else partial(self.load, train=split == "train")
        return Samples(
            self.items[split],
            read,
            read_frame=self.load_frame,
            skip_errors=self.on_error == "skip",
            substitute=split == "train",
            skip_log=self.skip_log,
        )

    def plain_training_batches(self, limit: int) -> Iterator[BatchT]:
        """Yield up to `limit` evenly spread training samples, unaugmented, for fitting a baseline.

        Data that is only scored has none, and yields the scored samples.
        """
        pool = self.items.get("train") or self.items["val"]
        items = pool[:: math.ceil(len(pool) / limit)]
        samples = Samples(items, partial(self.load, train=False), skip_errors=self.on_error == "skip")
        for start in range(0, len(items), self.val_batch_size):
            indices = range(start, min(start + self.val_batch_size, len(items)))
            yield from collate_by_shape([samples[index] for index in indices])

    def train_dataloader(self) -> DataLoader[Any]:
        def steps() -> range:
            # With max_steps the whole run is one pass of the loader; without, one epoch is.
            start = self.trainer.global_step if self.trainer else 0
            if self.trainer and self.trainer.max_steps > 0:
                return range(start, self.trainer.max_steps)
            return range(start, start + math.ceil(len(self.items["train"]) / self._global_batch()))

        return self.loader_for_steps(steps)

    def loader_for_steps(self, steps: Callable[[], range]) -> DataLoader[Any]:
        """Return a loader of the training batches of these steps. `steps` is asked anew at each pass."""
        samples = self.dataset("train")
        sampler = StepSampler(len(samples), self._global_batch(), steps, self.seed, *self._rank_and_world())
        return self._loader(samples, sampler, self.batch_size, collate)

    def _global_batch(self) -> int:
        if self.trainer is None:
            return self.batch_size
        return self.batch_size * self.trainer.world_size * self.trainer.accumulate_grad_batches

    def val_dataloader(self) -> DataLoader[Any]:
        return self.inference_loader("val")

    def test_dataloader(self) -> DataLoader[Any]:
        return self.inference_loader("test")

    def predict_dataloader(self) -> DataLoader[Any]:
        return self.inference_loader("predict", self.predicted)

    def inference_loader(self, split: str, left_out: Container[str] = ()) -> DataLoader[Any]:
        """Go once through a split, without the names in `left_out`. Each step is a list with a batch per shape."""
        samples = self.dataset(split)

        def seed_of(index: int) -> int:
            # Scores must compare across runs, so only predictions follow `seed`.
            if split == "predict":
                return derive_seed(self.seed, "predict", index)
            return derive_seed("score", samples.items[index].name)

        streamed = self.streamed if split == "predict" else {}
        names = [item.name for item in samples.items]
        videos = {index: streamed[name] for index, name in enumerate(names) if name in streamed}
        skipped = {index for index, name in enumerate(names) if name in left_out}
        size = self.val_batch_size
        sampler = PaddedSampler(len(samples), seed_of, *self._rank_and_world(), size, videos, skipped)
        is_training = self.trainer is not None and self.trainer.state.fn == "fit"
        return self._loader(samples, sampler, size, collate_by_shape, self.is_built_in and not is_training)

    def _rank_and_world(self) -> tuple[int, int]:
        return (self.trainer.global_rank, self.trainer.world_size) if self.trainer else (0, 1)

    def _loader(
        self,
        samples: Samples[ItemT, BatchT],
        sampler: Any,
        size: int,
        join: Any,
        may_read_ahead: bool = False,
    ) -> DataLoader[Any]:
        on_gpu = self.trainer is not None and self.trainer.strategy.root_device.type == "cuda"
        if isinstance(self.num_workers, int):
            workers = self.num_workers
        else:
            # Without a GPU the network needs every core, and a worker would only take them from it.
            devices = self.trainer.num_devices if self.trainer else 1
            workers = min(8, cores_per_rank(devices) - 1) if on_gpu else 0
        in_thread = may_read_ahead and self.num_workers == "auto" and not workers
        return (_ReadAheadLoader if in_thread else WorkerLoader)(
            samples,
            batch_size=size,
            sampler=sampler,
            collate_fn=list if in_thread else join,
            num_workers=max(0, min(workers, math.ceil(len(sampler) / size))),
            worker_init_fn=start_worker,
            pin_memory=on_gpu,
            generator=torch.Generator(),  # or starting the loader would advance the global stream
        )

    def __getstate__(self) -> dict[str, Any]:
        # Spawned workers get a pickle of this object through `load`.
        return self.__dict__ | {"trainer": None}
