"""The threads and processes that read samples, and how many cores they have."""

import multiprocessing
import os
import re
import signal
import threading
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

import torch
from torch.utils.data import DataLoader

from taskzoo.core.signals import in_background, stop_signals

T = TypeVar("T")


def thread_pool(count: int) -> ThreadPoolExecutor:
    """Return threads whose torch operations each use one core, and so leave the others to the network."""
    usual = torch.get_num_threads()

    def use_one_core() -> None:
        # The first call in a thread makes torch set that thread up, which would otherwise undo the setting later.
        if max(usual, torch.get_num_threads()) > 1:
            torch.set_num_threads(1)
            # That call is for this thread, but also sets what every new thread starts with.
            in_background(lambda: torch.set_num_threads(usual)).result()

    return ThreadPoolExecutor(count, initializer=use_one_core)


def read_ahead(values: Iterable[T]) -> Iterator[T]:
    """Yield `values`, which hold no None, while a thread makes the next one."""
    iterator = iter(values)
    with thread_pool(1) as pool:
        coming = pool.submit(lambda: next(iterator, None))
        while (value := coming.result()) is not None:
            coming = pool.submit(lambda: next(iterator, None))
            yield value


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


class WorkerLoader(DataLoader[Any]):
    """Starts its workers with the stop signals blocked, since one that came before `start_worker` would kill them."""

    def __iter__(self) -> Any:
        if not (self.num_workers and hasattr(signal, "sigwaitinfo")):
            return super().__iter__()
        before = signal.pthread_sigmask(signal.SIG_BLOCK, stop_signals())
        try:
            return super().__iter__()
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, before)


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
