"""The stages of a prediction that follow the loader: the network, and the writer's threads.

A loader's step is a list of batches, one for each shape. It holds whole inputs, or some frames of one video.
"""

import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Any, Self

import torch
from lightning_utilities.core.apply_func import apply_to_collection
from torch import Tensor

from taskzoo.core.data.workers import thread_pool
from taskzoo.core.outputs import Writer
from taskzoo.core.step.loop import datamodule_of
from taskzoo.core.task import AnyTask

#: The network waits while the results that are not yet written take more memory than this.
MAX_QUEUED_BYTES = 256 * 2**20
POLL_SECONDS = 0.0005


def batch_size_of(task: AnyTask) -> int:
    """Return how many images or tiles one call of the network may take outside training."""
    data = datamodule_of(task) or task.data_for_inputs
    return data.val_batch_size if data else 1


def predictions(
    task: AnyTask, function: Callable[[Any], Any], loader: Iterable[Sequence[Any]]
) -> Iterator[tuple[Any, Any]]:
    """Yield each batch with what `function` gives for it. This is `Task.predict_step` without a Trainer."""
    for batch in (batch for step in loader for batch in step):
        with torch.no_grad():
            batch = task.transfer_batch_to_device(batch, task.device, 0)
            prediction = task.run_inference(function, batch)
        yield batch, prediction


class HostCopy:
    """Starts to copy the tensors in `value` to pinned memory, without waiting for the device."""

    def __init__(self, value: Any) -> None:
        self.nbytes = 0
        self._device: torch.device | None = None
        self._value = apply_to_collection(value, Tensor, self._start, allow_frozen=True)
        self._arrival = None if self._device is None else torch.Event(self._device)
        if self._arrival is not None:
            self._arrival.record()

    def _start(self, tensor: Tensor) -> Tensor:
        self.nbytes += tensor.nbytes
        # Pinned memory is never given back, and the network would wait for so large a result anyway.
        if not tensor.is_cuda or tensor.nbytes > MAX_QUEUED_BYTES:
            return tensor.detach().cpu()
        self._device = tensor.device
        return tensor.detach().to("cpu", non_blocking=True)

    def result(self) -> Any:
        """Wait for the copy, in any thread."""
        while self._arrival is not None and not self._arrival.query():
            time.sleep(POLL_SECONDS)  # `synchronize` would spin on a core that the loader needs
        return self._value


@dataclass
class Written:
    """Inputs that are written together, with their files and the writer's records."""

    names: dict[str, None] = field(default_factory=dict)
    files: list[str] = field(default_factory=list)
    records: dict[str, Any] = field(default_factory=dict)


class WriteQueue:
    """Takes each step's predictions to the writer, while the network goes on with the next.

    Args:
        writer: it is called in the caller's thread unless it is thread-safe.
        videos: the frames of each input that comes frame by frame, by its name.
        on_written: is called in the writing thread, once the files of a step's inputs are whole.
        threads: how many steps are written at once.
    """

    def __init__(
        self,
        writer: Writer,
        videos: Mapping[str, range],
        on_written: Callable[[Written], None],
        threads: int = 1,
    ) -> None:
        self.writer = writer
        self.on_written = on_written
        self.threads = threads
        self._pool = thread_pool(threads)
        self._frames_left = {name: len(frames) for name, frames in videos.items()}
        self._queued: deque[tuple[Future[Written], int]] = deque()  # each with its bytes
        self._video_so_far: Future[Written] | None = None

    def put(self, batches: Sequence[Any], outputs: Sequence[Any]) -> None:
        """Queue a step, whose copy to the host the writer waits for. An error of an earlier step is raised here."""
        if not batches:
            return
        step = HostCopy([self.writer.needed(*pair) for pair in zip(batches, outputs, strict=True)])
        if (name := batches[0].name[0]) in self._frames_left:
            self._frames_left[name] -= sum(len(batch.name) for batch in batches)
        is_whole = not self._frames_left.get(name)
        if self.writer.is_thread_safe:
            job = self._pool.submit(self._write, step, self._video_so_far, is_whole)
        else:
            job = Future()
            job.set_result(self._write(step, self._video_so_far, is_whole))
        self._video_so_far = None if is_whole else job
        self._queued.append((job, step.nbytes))
        while self._queued and (self._queued[0][0].done() or self._is_full()):
            self._queued.popleft()[0].result()

    def wait(self) -> None:
        """Return once everything is written."""
        while self._queued:
            self._queued.popleft()[0].result()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._pool.shutdown()  # a stopped command still writes the few steps that it has computed
        self.writer.discard_videos()

    def _is_full(self) -> bool:
        queued_bytes = sum(size for _, size in self._queued)
        return len(self._queued) > self.threads + 1 or queued_bytes > MAX_QUEUED_BYTES

    def _write(self, step: HostCopy, earlier_frames: Future[Written] | None, is_whole: bool) -> Written:
        written = earlier_frames.result() if earlier_frames else Written()  # which keeps the frames in order
        pairs = step.result()
        name = pairs[0][0].name[0]
        is_video = name in self._frames_left
        with self.writer.folder.recording(written.files):
            for batch, prediction in pairs:
                written.names |= dict.fromkeys(batch.name)
                records = self.writer.add(batch, prediction)
                if records is not None and is_video:
                    written.records.setdefault(name, []).extend(records)
                elif records is not None:
                    written.records.update(zip(batch.name, records, strict=True))
            if is_video and is_whole:
                record = self.writer.finish_video(name, written.records.get(name, []))
                written.records = {} if record is None else {name: record}
        if is_whole:
            self.on_written(written)
        return written
