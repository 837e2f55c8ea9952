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

from benchmarks.sides import matmul_peak
from taskzoo.core.data.workers import cores
from taskzoo.engine import hardware
from taskzoo.engine.run.folder import environment

#: Forking saves each of some eighty processes its imports.
START_METHOD = "fork" if sys.platform == "linux" else "spawn"
MOST_JOBS = 10
GPU_BYTES_PER_JOB = 3.5e9


@dataclass(frozen=True)
class Machine:
    accelerator: str
    name: str
    precision: str  # what `precision=auto` trains in
    is_tiny: bool  # whether tiny networks are timed
    jobs: int  # how many checks may use the device at once
    peak: float  # FLOP/s of a large matrix product in `precision`
    facts: dict[str, str]
    lacks: dict[str, str]  # why a row that needs a "gpu", a "compiler" or "two devices" is skipped

    @property
    def stretch_seconds(self) -> float:
        """For how long steps warm up, and then for how long they are timed."""
        return 0.1 if self.is_tiny else 4.0


class Probe:
    """Asks the device, in a worker."""

    def __init__(self, on_cpu: bool, is_tiny: bool) -> None:
        self.accelerator = hardware.choose_accelerator("cpu" if on_cpu else "cuda")
        self.is_tiny = is_tiny or on_cpu

    def machine(self) -> Machine:
        accelerator = self.accelerator
        name, jobs, facts = "the CPU", min(MOST_JOBS, cores()), software()
        lacks = {"gpu": "it needs a GPU"}
        if accelerator == "cuda":
            hardware.select_gpu(torch.device("cuda", 0))
            card = torch.cuda.get_device_properties(0)
            count = torch.cuda.device_count()
            driver = _ask_driver()
            name = card.name
            jobs = min(
                jobs, 1 if "Exclusive" in driver else max(1, int(card.total_memory / GPU_BYTES_PER_JOB))
            )
            facts |= {
                "GPU": f"{card.name}, sm_{card.major}{card.minor}, {card.total_memory / 2**30:.0f} GiB",
                "GPUs visible": str(count),
                "Driver, compute mode": driver,
            }
            lacks = {"two devices": "it needs two GPUs"} if count < 2 else {}
        if missing := hardware.missing_compiler(accelerator):
            lacks["compiler"] = f"compiling needs {missing}"
        precision = hardware.choose_precision("auto", accelerator, training=True)
        peak = matmul_peak(accelerator, precision, 512 if self.is_tiny else 8192)
        facts["Matmul peak"] = f"{peak / 1e12:.3g} TFLOP/s, measured with precision={precision}"
        return Machine(accelerator, name, precision, self.is_tiny, jobs, peak, facts, lacks)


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
