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
from taskzoo.core.data.packed import CPU, Packed, moved, unpack_on, unpack_together
from taskzoo.core.data.samplers import PaddedSampler, StepSampler
from taskzoo.core.data.samples import BatchT, Samples, collate_by_shape, collate_in_order, unpacked
from taskzoo.core.data.workers import WorkerLoader, cores_per_rank, read_ahead, start_worker
from taskzoo.core.items import ItemT, spread
from taskzoo.core.seeds import derive_seed
from taskzoo.errors import UserError


class Clip(NamedTuple):
    """The part of a video that an input of `predict` covers."""

    frames: range
    seconds: Sequence[float]  # of each of these, from the video's first frame
    #: Whether `load_frame` reads each frame as a sample. Otherwise `load_input` reads the input as one.
    is_streamed: bool = True


class _Loader(WorkerLoader):
    """Gives `finish` of each step that it has read. With `in_thread`, a thread reads the next step meanwhile."""

    def __init__(self, *args: Any, finish: Callable[[Any], Any], in_thread: bool, **keywords: Any) -> None:
        super().__init__(*args, **keywords)
        self.finish = finish
        self.in_thread = in_thread

    def __iter__(self) -> Any:
        steps = super().__iter__()
        return map(self.finish, read_ahead(steps) if self.in_thread else steps)


def _unpack_each(stacks: Sequence[Any], device: torch.device) -> list[Any]:
    return [unpack_on(stack, device) for stack in stacks]


def _in_turn(stages: Sequence[Callable[[Any], Any]], step: Any) -> Any:
    for stage in stages:
        step = stage(step)
    return step


class Loaders(LightningDataModule, Generic[ItemT, BatchT]):
    """`DataModule` sets and documents these attributes."""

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
    #: So many consecutive training samples share a micro-batch. The plan reads an argument of this name.
    kept_together = 1

    # How a subclass reads. It defines `load` or `load_packed`, and likewise for inputs.

    def load(self, item: ItemT, seed: int, train: bool) -> BatchT:
        """Read one sample, augmented if `train`. All randomness comes from `seed`."""
        return unpacked(self.load_packed(item, seed, train))

    def load_packed(self, item: ItemT, seed: int, train: bool) -> BatchT | Packed[BatchT]:
        """As `load`, but the sample may be `Packed`. The loaders call this unless `load` is overridden."""
        raise NotImplementedError(f"{type(self).__name__} must define load.")

    def load_input(self, item: ItemT, seed: int) -> Any:
        """Read one of `predict_items` as a NamedTuple for `Task.infer`."""
        return unpacked(self.load_packed_input(item, seed))

    def load_packed_input(self, item: ItemT, seed: int) -> Any:
        """As `load_input`, but it may be `Packed`. The loaders call this unless `load_input` is overridden."""
        return self.load(item, seed, train=False)

    def load_frame(self, item: ItemT, seed: int, number: int) -> Any:
        """Read one frame of an item with a clip, as `load_packed_input` would a still. Its `name` is the item's."""
        raise NotImplementedError

    def overrides(self, method: str) -> bool:
        """Whether `load` or `load_input` is a subclass's own, which then decides what a sample is."""
        return getattr(getattr(self, method), "__func__", None) is not getattr(Loaders, method)

    @property
    def items(self) -> Mapping[str, Sequence[ItemT]]:
        return self.listing.items

    @items.setter
    def items(self, items: Mapping[str, Sequence[ItemT]]) -> None:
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
        read: Callable[[ItemT, int], Any]
        if split == "predict":
            read = self.load_input if self.overrides("load_input") else self.load_packed_input
        else:
            read = partial(self.load if self.overrides("load") else self.load_packed, train=split == "train")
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
        items = spread(pool, limit)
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

    def loader_for_steps(
        self, steps: Callable[[], range], device: torch.device | None = None
    ) -> DataLoader[Any]:
        """Return a loader of the training batches of these steps. `steps` is asked anew at each pass.

        Packed batches are unpacked on `device`, which by default is the Trainer's, or else the CPU.
        """
        samples = self.dataset("train")
        sampler = StepSampler(
            len(samples), self._global_batch(), steps, self.seed, *self._rank_and_world(), self.kept_together
        )
        return self._loader(
            samples, sampler, self.batch_size, stack=collate_in_order, unpack=unpack_together, device=device
        )

    def training_batch(self, device: torch.device, size: int | None = None) -> BatchT:
        """Return a run's first `size` samples, by default `batch_size`, as a batch on `device`. It needs no Trainer."""
        samples = self.dataset("train").left_packed()
        draws = StepSampler(len(samples), size or self.batch_size, lambda: range(1), self.seed, 0, 1)
        stacks = collate_in_order([samples[draw] for draw in draws])
        batch: BatchT = moved(unpack_together(stacks, device), device)
        return batch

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

    def inference_loader(
        self, split: str, left_out: Container[str] = (), device: torch.device | None = None
    ) -> DataLoader[Any]:
        """Go once through a split, without the names in `left_out`. Each step is a list with a batch per shape.

        `device` is as in `loader_for_steps`.
        """
        samples = self.dataset(split)

        def seed_of(index: int) -> int:
            # Scores must compare across runs, so only predictions follow `seed`.
            if split == "predict":
                return derive_seed(self.seed, "predict", index)
            return derive_seed("score", samples.items[index].name)

        streamed = self.streamed if split == "predict" else {}
        names = [item.name for item in samples.items] if streamed or left_out else []
        videos = {index: streamed[name] for index, name in enumerate(names) if name in streamed}
        skipped = {index for index, name in enumerate(names) if name in left_out}
        size = self.val_batch_size
        sampler = PaddedSampler(len(samples), seed_of, *self._rank_and_world(), size, videos, skipped)
        is_training = self.trainer is not None and self.trainer.state.fn == "fit"
        may_read_ahead = self.is_built_in and not is_training
        return self._loader(samples, sampler, size, device=device, may_read_ahead=may_read_ahead)

    def _rank_and_world(self) -> tuple[int, int]:
        return (self.trainer.global_rank, self.trainer.world_size) if self.trainer else (0, 1)

    def _loader(
        self,
        samples: Samples[ItemT, BatchT],
        sampler: Any,
        size: int,
        *,
        stack: Callable[[Any], list[Any]] = collate_by_shape,
        unpack: Callable[..., Any] = _unpack_each,
        device: torch.device | None = None,
        may_read_ahead: bool = False,
    ) -> DataLoader[Any]:
        target = device or (self.trainer.strategy.root_device if self.trainer else CPU)
        on_gpu = target.type == "cuda"
        if isinstance(self.num_workers, int):
            workers = self.num_workers
        else:
            # Without a GPU the network needs every core, and a worker would only take them from it.
            devices = self.trainer.num_devices if self.trainer else 1
            workers = min(8, cores_per_rank(devices) - 1) if on_gpu else 0
        in_thread = may_read_ahead and self.num_workers == "auto" and not workers
        unpack_there = partial(unpack, device=target)
        early: list[Callable[[Any], Any]]  # what the workers or the thread do, besides reading
        late: list[Callable[[Any], Any]]
        if target.type != "cpu":
            early, late = [stack], [unpack_there]
        elif in_thread:  # it only reads, as that is often the slower part
            early, late = [], [stack, unpack_there]
        else:
            early, late = [stack, unpack_there], []
        return _Loader(
            samples.left_packed() if isinstance(samples, Samples) else samples,
            finish=partial(_in_turn, late),
            in_thread=in_thread,
            batch_size=size,
            sampler=sampler,
            collate_fn=partial(_in_turn, early),
            num_workers=max(0, min(workers, math.ceil(len(sampler) / size))),
            worker_init_fn=start_worker,
            pin_memory=on_gpu,
            generator=torch.Generator(),  # or starting the loader would advance the global stream
        )

    def __getstate__(self) -> dict[str, Any]:
        # Spawned workers get a pickle of this object through `load`.
        return self.__dict__ | {"trainer": None}
