"""What the trials of training and of `predict` share: a path's verdict, its cache, and the clock."""

import contextlib
import hashlib
import importlib.metadata
import inspect
import json
import math
import platform
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, TypedDict

import torch
from torch import nn

import taskzoo
from taskzoo.engine.fast.child import ChildFailed, in_child
from taskzoo.io.cache import private_folder
from taskzoo.io.files import atomic_write

#: A crash or a time-out may be a busy node's fault, so it is remembered only for about a sweep's length.
FAILURE_SECONDS = 24 * 3600
ROUND_SECONDS = 0.5


class Verdict(TypedDict, total=False):
    """What a trial found of one path. It has one of these keys."""

    #: How many times as fast the work is with the path as without. Only a path that agrees is timed.
    gain: float
    disagreement: str
    #: What became of the child, if it gave no answer.
    failure: str


def from_child(measure: Callable[..., Verdict], *args: Any, seconds: float) -> Verdict:
    try:
        return in_child(measure, *args, seconds=seconds)
    except ChildFailed as failure:
        return Verdict(failure=str(failure))


def seconds_per_call(work: Callable[[], object], device: torch.device, rounds: int) -> float:
    """Return the time of `work` in the quickest of `rounds` rounds, after as many calls to warm up."""

    def timed(calls: int) -> float:
        start = time.perf_counter()
        for _ in range(calls):
            work()
        if device.type == "cuda":
            torch.cuda.synchronize(device)
        return (time.perf_counter() - start) / calls

    once = min(timed(1) for _ in range(rounds))
    # Several calls at a time, so that the host can run ahead of the GPU as it does in a real job.
    return min(timed(math.ceil(ROUND_SECONDS / once)) for _ in range(rounds))


def machine(device: torch.device) -> dict[str, str]:
    """Name the card and the versions that a verdict holds for."""
    if device.type == "cuda":
        name = torch.cuda.get_device_name(device)
    else:
        name = f"{platform.machine()} {torch.backends.cpu.get_cpu_capability()}"
    versions = {"taskzoo": taskzoo.__version__, "torch": str(torch.__version__)}
    with contextlib.suppress(importlib.metadata.PackageNotFoundError):
        versions["triton"] = importlib.metadata.version("triton")
    return {"device": name} | versions


def code_digest(network: nn.Module) -> str:
    """Digest the files that define a task or a network and its layers, since an edit there voids a verdict."""
    digest = hashlib.sha256()
    for kind in sorted({type(each) for each in network.modules()}, key=repr):
        with contextlib.suppress(TypeError, OSError):  # a class without a file
            digest.update(Path(inspect.getfile(kind)).read_bytes())
    return digest.hexdigest()


def remembered(facts: Mapping[str, Any], decide: Callable[[], Verdict], device: torch.device) -> Verdict:
    """Return what `decide` gave for these facts on such a machine, or call it now."""
    key = json.dumps([machine(device), facts], sort_keys=True, default=str)
    name = hashlib.sha256(key.encode()).hexdigest()[:32] + ".json"
    with contextlib.suppress(OSError, ValueError):
        file = private_folder("trials") / name
        stored: Verdict = json.loads(file.read_bytes())
        if "failure" not in stored or time.time() - file.stat().st_mtime < FAILURE_SECONDS:
            return stored
    verdict = decide()
    with contextlib.suppress(OSError), atomic_write(private_folder("trials") / name) as temporary:
        temporary.write_text(json.dumps(verdict), encoding="utf-8")
    return verdict
