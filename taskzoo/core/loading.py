"""The path from a sampler's draw to a batch, as it runs in loader workers."""

import logging
import multiprocessing
import os
import re
import signal
import threading
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, Generic, TypeVar

import numpy as np
import torch
from torch.utils.data import Dataset, default_collate

from taskzoo.core.items import ItemT
from taskzoo.core.samplers import Draw
from taskzoo.core.signals import stop_signals
from taskzoo.errors import DataError, UserError

log = logging.getLogger(__name__)

BatchT = TypeVar("BatchT")


class Samples(Dataset[BatchT | None], Generic[ItemT, BatchT]):
    """Reads items on request. A skipped or padding draw gives None; in training the next item stands in."""

    def __init__(
        self,
        items: Sequence[ItemT],
        read: Callable[[ItemT, int], BatchT],
        *,
        skip_errors: bool = False,
        substitute: bool = False,
        skip_log: Path | None = None,
    ) -> None:
        self.items = items
        self.read = read
        self.skip_errors = skip_errors
        self.substitute = substitute
        self.skip_log = skip_log
        self._unreadable: set[int] = set()

    def __len__(self) -> int:
        return len(self.items)

    def __getitem__(self, draw: Draw | int) -> BatchT | None:
        first, seed, valid = draw if isinstance(draw, Draw) else Draw(draw, draw)
        if not valid:
            return None
        if not self.substitute:
            return self._try_read(first, seed)
        for offset in range(len(self.items)):
            sample = self._try_read((first + offset) % len(self.items), seed)
            if sample is not None:
                return sample
        raise UserError("No training sample can be read. Run the check command to see why.")

    def _try_read(self, index: int, seed: int) -> BatchT | None:
        if index in self._unreadable:
            return None
        try:
            return self.read(self.items[index], seed)
        except DataError as error:
            if not self.skip_errors:
                raise DataError(f"{error}\nTo leave such files out, set data.on_error=skip.") from None
            self._unreadable.add(index)
            log.warning("Skipped: %s", error)
            if self.skip_log is not None:
                # A file, because the workers of all ranks have no other way back to the run.
                with self.skip_log.open("a", encoding="utf-8", errors="backslashreplace") as file:
                    file.write(" ".join(str(error).splitlines()) + "\n")
            return None


def collate(samples: Sequence[Any]) -> Any:
    """Stack NamedTuples field by field: tensors, arrays and numbers into tensors, the rest into lists."""
    fields = [
        default_collate(list(values)) if _is_numeric(values[0]) else list(values)
        for values in zip(*samples, strict=True)
    ]
    return type(samples[0])(*fields)


def collate_by_shape(samples: Sequence[Any]) -> list[Any]:
    """Return one batch per run of equally shaped samples, without padding and skipped ones."""
    runs: list[list[Any]] = []
    for sample in samples:
        if sample is None:
            continue
        if runs and _shapes(runs[-1][0]) == _shapes(sample):
            runs[-1].append(sample)
        else:
            runs.append([sample])
    return [collate(run) for run in runs]


def _is_numeric(value: object) -> bool:
    return isinstance(value, torch.Tensor | np.ndarray | np.number | int | float)


def _shapes(sample: Any) -> list[object]:
    return [(getattr(value, "shape", None), getattr(value, "dtype", None)) for value in sample]


def cores() -> int:
    """How many this process may run on."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def cores_per_rank(ranks: int) -> int:
    """Return the share of each of this node's `ranks`, for its threads or its loader workers."""
    tasks = int(re.split(r"\D", os.environ.get("SLURM_STEP_TASKS_PER_NODE", "1"))[0])
    if int(os.environ.get("SLURM_STEP_NUM_TASKS", 1)) > 1 and "SLURM_CPUS_PER_TASK" in os.environ:
        of_task = int(os.environ["SLURM_CPUS_PER_TASK"])
    else:
        # srun may have bound the task to its share already, or have left it the whole machine.
        of_task = min(cores(), int(os.environ.get("SLURM_CPUS_ON_NODE", cores())) // tasks)
    return max(1, of_task // max(1, ranks // tasks))


def start_worker(_worker_id: int) -> None:
    """Keep a worker alive through a signal to the process group, so that the run can still save."""
    numbers = stop_signals()
    if not hasattr(signal, "sigwaitinfo"):
        for number in numbers:
            if number != signal.SIGTERM:
                signal.signal(number, signal.SIG_IGN)
        return
    signal.pthread_sigmask(signal.SIG_BLOCK, numbers)
    parent = multiprocessing.parent_process()  # which is not `getppid` under a fork server
    owner = parent.pid if parent else None

    def obey_only_the_parent() -> None:
        while signal.sigwaitinfo(numbers).si_pid != owner:
            pass
        os._exit(0)

    threading.Thread(target=obey_only_the_parent, daemon=True).start()
