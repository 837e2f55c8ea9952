"""Chooses how long OpenMP's threads spin between operations. It imports no torch, which reads that choice once.

A thread that spins answers the next operation at once. But beside another program it takes the core from the
very thread that it waits for, and a step then takes many times as long. The choice changes no result.
"""

import os
import sys

import psutil

#: Long enough to bridge the gap between two operations, and a hundredth of GNU OpenMP's default.
SPINS_ON_FREE_CORES = 3000
WATCHED_SECONDS = 0.1


def limit_spinning() -> None:
    """Leave a user's own choice alone, and torch's other OpenMP libraries, which are not GNU's."""
    if sys.platform != "linux" or {"GOMP_SPINCOUNT", "OMP_WAIT_POLICY"} & os.environ.keys():
        return
    has_own_share = "OMP_NUM_THREADS" in os.environ
    os.environ["GOMP_SPINCOUNT"] = str(SPINS_ON_FREE_CORES if has_own_share or _has_free_cores() else 0)


def _has_free_cores() -> bool:
    """Say whether each of torch's threads, one for each physical core, would have a processor to itself."""
    ours = os.sched_getaffinity(0)
    threads = min(len(ours), psutil.cpu_count(logical=False) or len(ours))
    loads = psutil.cpu_percent(WATCHED_SECONDS, percpu=True)
    busy = sum(load for number, load in enumerate(loads) if number in ours) / 100
    return bool(len(ours) - busy > threads - 0.5)
