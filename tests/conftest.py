import gc
import os
import sys
from pathlib import Path

import pytest

from tests.deprecations import watch_deprecations

for name in [each for each in os.environ if each.startswith(("SLURM_", "WANDB_"))]:
    del os.environ[name]
os.environ.update(
    WANDB_MODE="offline",
    WANDB_ERROR_REPORTING="false",
    ORT_DISABLE_TELEMETRY="1",
    WANDB__DISABLE_STATS="true",
    WANDB__DISABLE_META="true",
    MASTER_ADDR="127.0.0.1",
    OMP_NUM_THREADS="1",
)
if loopback := {"linux": "lo", "darwin": "lo0"}.get(sys.platform):
    os.environ["GLOO_SOCKET_IFNAME"] = loopback
gc.set_threshold(100_000)  # at the default of 700, collecting takes a tenth of the imports' time


def pytest_collection_finish():
    gc.freeze()  # or each full collection would walk through every library


@pytest.fixture(scope="session")
def shared():
    """The folder with `reference/` and `samples/`."""
    default = Path(__file__).resolve().parents[2] / "shared"
    folder = Path(os.environ.get("TASKZOO_REFERENCE_DIR", default)).resolve()
    if not (folder / "reference").is_dir():
        pytest.skip(f"no reference material in {folder}; set TASKZOO_REFERENCE_DIR")
    return folder


@pytest.fixture(scope="session")
def reference(shared):
    """`reference(name)` gives that reference case."""
    from tests.reference import Case

    return lambda name: Case(shared / "reference", name)


@pytest.fixture(scope="session")
def cli():
    """Runs commands in processes forked from a warm interpreter; see tests/commands.py."""
    from tests.commands import Commands

    with Commands() as commands:
        yield commands


@pytest.fixture(scope="session")
def gpu(cli, shared):
    """Runs commands on a simulated GPU; see tests/simulated.py."""
    from tests.simulated import SimulatedGpu

    return SimulatedGpu(cli, shared)


@pytest.fixture(autouse=True)
def own_cache(tmp_path_factory, monkeypatch):
    monkeypatch.setenv("TASKZOO_CACHE_DIR", str(tmp_path_factory.getbasetemp() / "cache"))


@pytest.fixture(autouse=True)
def deprecations():
    watch_deprecations()  # pytest restores the filters after each test
