"""Makes a DataModule's loaders: which samples each step has, and where they are read, stacked and unpacked."""

import math
from collections.abc import Callable, Container, Iterator, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch.utils.data import DataLoader

from taskzoo.core.data.packed import CPU, moved, unpack_on, unpack_together
from taskzoo.core.data.samplers import PaddedSampler, StepSampler
from taskzoo.core.data.samples import Samples, collate_by_shape, collate_in_order
from taskzoo.core.data.workers import WorkerLoader, cores_per_rank, read_ahead, start_worker
from taskzoo.core.items import spread
from taskzoo.core.seeds import derive_seed
from taskzoo.errors import UserError

if TYPE_CHECKING:
    from taskzoo.core.data import AnyData

MAX_AUTO_WORKERS = 8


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


def samples_of(data: "AnyData", split: str) -> Samples[Any, Any]:
    if split not in data.items:
        raise UserError(f"The data has no {split} split.")
    read: Callable[[Any, int], Any]
    if split == "predict":
        read = data.load_input if data.overrides("load_input") else data.load_packed_input
    else:
        read = partial(data.load if data.overrides("load") else data.load_packed, train=split == "train")
    return Samples(
        data.items[split],
        read,
        read_frame=data.load_frame,
        skip_errors=data.on_error == "skip",
        substitute=split == "train",
        skip_log=data.skip_log,
    )


def plain_batches(data: "AnyData", limit: int) -> Iterator[Any]:
    pool = data.items.get("train") or data.items["val"]
    items = spread(pool, limit)
    samples = Samples(items, partial(data.load, train=False), skip_errors=data.on_error == "skip")
    for start in range(0, len(items), data.val_batch_size):
        indices = range(start, min(start + data.val_batch_size, len(items)))
        yield from collate_by_shape([samples[index] for index in indices])


def global_batch(data: "AnyData") -> int:
    trainer = data.trainer
    return data.batch_size * (trainer.world_size * trainer.accumulate_grad_batches if trainer else 1)


def steps_per_epoch(data: "AnyData") -> int:
    return math.ceil(len(data.items["train"]) / global_batch(data))


def remaining_steps(data: "AnyData") -> range:
    """With `max_steps`, the whole run is one pass of the loader. Without it, one epoch is."""
    start = data.trainer.global_step if data.trainer else 0
    if data.trainer and data.trainer.max_steps > 0:
        return range(start, data.trainer.max_steps)
    return range(start, start + steps_per_epoch(data))


def for_training(data: "AnyData", steps: Callable[[], range], device: torch.device | None) -> DataLoader[Any]:
    samples = data.dataset("train")
    sampler = StepSampler(
        len(samples), global_batch(data), steps, data.seed, *_rank_and_world(data), data.kept_together
    )
    return make_loader(
        data, samples, sampler, data.batch_size, stack=collate_in_order, unpack=unpack_together, device=device
    )


def first_batch(data: "AnyData", size: int, device: torch.device) -> Any:
    samples = data.dataset("train").left_packed()
    draws = StepSampler(len(samples), size, lambda: range(1), data.seed, 0, 1)
    return moved(unpack_together(collate_in_order([samples[draw] for draw in draws]), device), device)


def for_inference(data: "AnyData", split: str, left_out: Container[str]) -> DataLoader[Any]:
    samples = data.dataset(split)

    def seed_of(index: int) -> int:
        # Scores must compare across runs, so only predictions follow `seed`.
        if split == "predict":
            return derive_seed(data.seed, "predict", index)
        return derive_seed("score", samples.items[index].name)

    streamed = data.streamed if split == "predict" else {}
    names = [item.name for item in samples.items] if streamed or left_out else []
    videos = {index: streamed[name] for index, name in enumerate(names) if name in streamed}
    skipped = {index for index, name in enumerate(names) if name in left_out}
    size = data.val_batch_size
    sampler = PaddedSampler(len(samples), seed_of, *_rank_and_world(data), size, videos, skipped)
    is_training = data.trainer is not None and data.trainer.state.fn == "fit"
    return make_loader(data, samples, sampler, size, may_read_ahead=data.is_built_in and not is_training)


def _rank_and_world(data: "AnyData") -> tuple[int, int]:
    return (data.trainer.global_rank, data.trainer.world_size) if data.trainer else (0, 1)


def make_loader(
    data: "AnyData",
    samples: Samples[Any, Any],
    sampler: Any,
    size: int,
    *,
    stack: Callable[[Any], list[Any]] = collate_by_shape,
    unpack: Callable[..., Any] = _unpack_each,
    device: torch.device | None = None,
    may_read_ahead: bool = False,
) -> DataLoader[Any]:
    target = device or (data.trainer.strategy.root_device if data.trainer else CPU)
    on_gpu = target.type == "cuda"
    if isinstance(data.num_workers, int):
        workers = data.num_workers
    else:
        # Without a GPU the network needs every core, and a worker would only take them from it.
        devices = data.trainer.num_devices if data.trainer else 1
        workers = min(MAX_AUTO_WORKERS, cores_per_rank(devices) - 1) if on_gpu else 0
    in_thread = may_read_ahead and data.num_workers == "auto" and not workers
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
