import os
import re
import subprocess
import sys

import psutil
import pytest

from taskzoo.engine.spinning import limit_spinning
from tests.runs import ROOT

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="torch uses GNU OpenMP only on Linux")


@pytest.mark.parametrize(
    ("given", "ours", "physical", "loads", "spins"),
    [
        ({}, {0, 1}, 2, [10, 0], "3000"),
        ({}, {0, 1}, 2, [60, 40], "0"),
        ({}, {0, 1}, 4, [0, 0, 100, 100], "3000"),  # another job's cores
        ({}, {0, 1, 2, 3}, 2, [100, 0, 0, 0], "3000"),  # a spare hyperthread
        ({"OMP_NUM_THREADS": "1"}, {0, 1}, 2, [100, 0], "3000"),
        ({"GOMP_SPINCOUNT": "7"}, {0, 1}, 2, [100, 0], "7"),
        ({"OMP_WAIT_POLICY": "active"}, {0, 1}, 2, [100, 0], None),
    ],
)
def test_threads_spin_only_where_each_has_a_core(given, ours, physical, loads, spins, monkeypatch):
    monkeypatch.setattr(os, "environ", dict(given))
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: ours)
    monkeypatch.setattr(psutil, "cpu_count", lambda logical: physical)
    monkeypatch.setattr(psutil, "cpu_percent", lambda *_, **__: loads)
    limit_spinning()
    assert os.environ.get("GOMP_SPINCOUNT") == spins


@pytest.mark.slow
def test_openmp_reads_the_choice_of_a_command(tmp_path):
    """A command that imported torch first would choose too late."""
    env = {key: value for key, value in os.environ.items() if key != "GOMP_SPINCOUNT"}
    done = subprocess.run(
        [sys.executable, ROOT / "scripts" / "check.py", "task=sr", f"data.root={tmp_path}"],
        env=env | {"OMP_DISPLAY_ENV": "verbose", "OMP_NUM_THREADS": "2"},
        capture_output=True,
        text=True,
    )
    assert set(re.findall(r"GOMP_SPINCOUNT = '(\w+)'", done.stderr)) == {"3000"}
