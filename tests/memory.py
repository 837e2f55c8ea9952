"""Measures how far resident memory rises inside a block, even for a moment."""

import contextlib
import ctypes
import re
from pathlib import Path
from types import SimpleNamespace

import pytest


def _status(field):
    return 1024 * int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1])


@contextlib.contextmanager
def peak_growth():
    try:
        ctypes.CDLL(None).malloc_trim(0)  # or an allocation could hide in freed pages that are still resident
        Path("/proc/self/clear_refs").write_text("5")  # resets this process's high-water mark
    except (OSError, AttributeError):
        pytest.skip("this system cannot reset the peak of resident memory")
    growth, before = SimpleNamespace(bytes=None), _status("VmRSS")
    yield growth
    growth.bytes = _status("VmHWM") - before
