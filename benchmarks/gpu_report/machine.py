"""What the report runs on. The report's own process never starts CUDA, so that it can fork the others."""

import contextlib
import gc
import importlib
import shutil
import subprocess
import sys
from dataclasses import dataclass
from importlib import metadata

import psutil
import torch

from taskzoo.core.data.workers import cores
from taskzoo.engine import hardware
from taskzoo.engine.run.folder import environment

#: Forking saves each of some eighty processes its imports.
START_METHOD = "fork" if sys.platform == "linux" else "spawn"
MOST_JOBS = 5
GPU_BYTES_PER_JOB = 3.5e9


@dataclass(frozen=True)
class Machine:
    accelerator: str
    name: str
    precision: str  # what `precision=auto` trains in
    devices: int  # on the CPU, processes
    jobs: int  # how many processes may use the device at once
    facts: dict[str, str]


class Probe:
    """Asks the device, in a worker."""

    def __init__(self, asked: str) -> None:
        self.asked = asked

    def machine(self) -> Machine:
        accelerator = hardware.choose_accelerator(self.asked)
        jobs = min(MOST_JOBS, cores())
        facts = software()
        if accelerator == "cpu":
            return Machine("cpu", "the CPU", "32", 2, jobs, facts)
        hardware.select_gpu(torch.device("cuda", 0))
        card = torch.cuda.get_device_properties(0)
        count = torch.cuda.device_count()
        driver = _ask_driver()
        gpu = {
            "GPU": f"{card.name}, sm_{card.major}{card.minor}, {card.total_memory / 2**30:.0f} GiB",
            "GPUs visible": str(count),
            "Driver, compute mode": driver,
        }
        room = 1 if "Exclusive" in driver else max(1, int(card.total_memory / GPU_BYTES_PER_JOB))
        precision = hardware.choose_precision("auto", "cuda", training=True)
        return Machine("cuda", card.name, precision, count, min(jobs, room), gpu | facts)


def software() -> dict[str, str]:
    """The facts that need no device."""
    found = environment({})
    versions = found["versions"] | {"torch": torch.__version__}
    with contextlib.suppress(metadata.PackageNotFoundError):
        versions["triton"] = metadata.version("triton")
    return {
        "Host": f"{cores()} cores, {psutil.virtual_memory().total / 2**30:.0f} GiB, {found['platform']}",
        "Versions": ", ".join(f"{name} {version}" for name, version in versions.items()),
        "Commit": found["commit"] or "unknown",
    }


def prepare_forking() -> None:
    """Import once what every command would."""
    commands = [f"taskzoo.commands.{name}" for name in ("train", "evaluate", "predict")]
    for module in (*commands, "torch._dynamo", "matplotlib.backends.backend_agg", "matplotlib.figure"):
        importlib.import_module(module)
    gc.freeze()


def _ask_driver() -> str:
    if not shutil.which("nvidia-smi"):
        return "unknown, as there is no nvidia-smi"
    query = ["nvidia-smi", "--query-gpu=driver_version,compute_mode", "--format=csv,noheader"]
    return subprocess.run(query, capture_output=True, text=True).stdout.partition("\n")[0]
