"""Jobs for `in_child` that import nothing heavy."""

import os
import subprocess
import sys
import time


def end_with(ending):
    if ending == "crash":
        os.abort()
    raise ValueError("the first line\nthe second")


def hang_with_a_helper(file):
    helper = subprocess.Popen([sys.executable, "-c", "import time; time.sleep(600)"])
    file.write_text(f"{os.getpid()} {helper.pid}")
    time.sleep(600)
