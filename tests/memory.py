"""Measures how far resident memory rises inside a block, even for a moment."""

import contextlib
import re
from pathlib import Path
from types import SimpleNamespace

import pytest


def _status(field):
    return 1024 * int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1])


@contextlib.contextmanager
def peak_growth():
    try:
        Path("/proc/self/clear_refs").write_text("5")  # resets this process's high-water mark
    except OSError:
        pytest.skip("this system cannot reset the peak of resident memory")
    growth, before = SimpleNamespace(bytes=None), _status("VmRSS")
    yield growth
    growth.bytes = _status("VmHWM") - before
