"""Keeps what a trial found, so that a machine proves each thing once."""

import contextlib
import hashlib
import importlib.metadata
import inspect
import json
import platform
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, TypeVar

import torch
from torch import nn

import taskzoo
from taskzoo.io.cache import private_folder
from taskzoo.io.files import atomic_write

T = TypeVar("T")

#: A crash or a time-out may be a busy node's fault, so it is remembered only for about a sweep's length.
DOUBTFUL_SECONDS = 24 * 3600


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


def remembered(
    facts: Mapping[str, Any],
    decide: Callable[[], T],
    device: torch.device,
    is_doubtful: Callable[[T], bool] = lambda _: False,
) -> T:
    """Return what `decide` gave for these facts on such a machine, or call it now. It must give plain JSON."""
    key = json.dumps([machine(device), facts], sort_keys=True, default=str)
    name = hashlib.sha256(key.encode()).hexdigest()[:32] + ".json"
    verdict: T
    with contextlib.suppress(OSError, ValueError):
        file = private_folder("trials") / name
        verdict = json.loads(file.read_bytes())
        if not is_doubtful(verdict) or time.time() - file.stat().st_mtime < DOUBTFUL_SECONDS:
            return verdict
    verdict = decide()
    with contextlib.suppress(OSError), atomic_write(private_folder("trials") / name) as temporary:
        temporary.write_text(json.dumps(verdict), encoding="utf-8")
    return verdict
