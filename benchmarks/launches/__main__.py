"""Counts what each full-size step launches on one simulated GPU, for release 1 and now, eager and compiled.

A launch is an operation that is not a view, or one of Inductor's Triton kernels. Nothing is timed.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import torch
from torchvision.models import alexnet

from benchmarks.demos import reference_folder
from taskzoo.engine.config import tree
from taskzoo.engine.run import console

RELEASE_1 = "2d2ae02"
CHECKOUT = Path(__file__).resolve().parents[2]
COUNTER = Path(__file__).with_name("counter.py")


def unpack_release(folder: Path) -> Path:
    archive = subprocess.run(
        ["git", "-C", CHECKOUT, "archive", RELEASE_1], check=True, stdout=subprocess.PIPE
    )
    folder.mkdir()
    subprocess.run(["tar", "-x", "-C", folder], input=archive.stdout, check=True)
    return folder


def count(source: Path, simulator: Path, scratch: Path, task: str, compiled: bool) -> int:
    """Return the launches of one optimizer step of the task's default recipe, with the code in `source`."""
    result = scratch / "launches.json"
    result.unlink(missing_ok=True)
    settings = [f"task={task}", "preset=full", "data.num_workers=0", f"compile={str(compiled).lower()}"]
    if task == "inversion":
        torch.save(alexnet().state_dict(), scratch / "alexnet.pth")
        settings.append(f"task.alexnet_file={scratch / 'alexnet.pth'}")
    subprocess.run(
        [sys.executable, str(COUNTER), str(result), str(source / "scripts" / "benchmark.py"), *settings],
        env=os.environ | {"PYTHONPATH": f"{source}{os.pathsep}{simulator}", "PYTHONWARNINGS": "ignore"},
        cwd=scratch,
        stdout=subprocess.DEVNULL,
        check=True,
    )
    return int(sum(json.loads(result.read_text()).values()))


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.launches", description=__doc__)
    parser.add_argument("tasks", nargs="*", default=tree.options("task"))
    tasks = parser.parse_args().tasks
    if (simulator := reference_folder("tools/simulated_gpu")) is None:
        sys.exit(1)
    print(__doc__)
    with tempfile.TemporaryDirectory() as folder:
        scratch = Path(folder)
        sources = {"release 1": unpack_release(scratch / "release"), "now": CHECKOUT}
        for task in tasks:
            rows = [
                [name, *(count(source, simulator.resolve(), scratch, task, each) for each in (False, True))]
                for name, source in sources.items()
            ]
            print(console.table([task, "eager", "compiled"], rows), flush=True)


if __name__ == "__main__":
    main()
