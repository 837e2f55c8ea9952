"""Measures what tar shards, parquet and LMDB cost: reading a sample, and starting a run on very many.

    python -m benchmarks.storage --counts 1000 1000000

Reading is of 256 px JPEGs in random order, from the page cache. A start is a whole `train` command with the tiny
diffusion model and a loader worker, of one step and one validation batch, in a fresh process. Its shards hold 8 px
images with a class each, and need 2 GB under --scratch for a million.
"""

import argparse
import os
import pickle
import tarfile
import tempfile
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import cv2
import numpy as np
import psutil
from pytorch_lightning import Callback

from benchmarks.startup import Cost, run_command
from taskzoo.io.files import list_files
from taskzoo.io.images import IMAGE_SUFFIXES, read_pixels
from tests.packs import WRITERS

PER_SHARD = 10_000
READ_SAMPLES = 1000
ROUNDS = 7


def write_shards(root: Path, count: int) -> None:
    """Fill in one header again and again, which is several times quicker than a library's writer."""
    root.mkdir(parents=True)
    random = np.random.default_rng(0)
    blank = tarfile.TarInfo().tobuf(tarfile.USTAR_FORMAT)
    between, rest = blank[100:124], blank[156:]
    fixed = sum(between + b" " * 8 + rest)  # the checksum counts its own field as spaces

    def member(name: bytes, data: bytes) -> bytes:
        size = b"%011o\0" % len(data) + blank[136:148]
        checksum = b"%06o\0 " % (fixed + sum(name + size))
        return name.ljust(100, b"\0") + between + size + checksum + rest + data + bytes(-len(data) % 512)

    for first in range(0, count, PER_SHARD):
        with (root / f"shard-{first // PER_SHARD:04d}.tar").open("wb") as shard:
            images = random.integers(0, 256, (min(PER_SHARD, count - first), 8, 8, 3), np.uint8)
            for number, image in enumerate(images, first):
                shard.write(member(b"%07d.png" % number, cv2.imencode(".png", image)[1].tobytes()))
                shard.write(member(b"%07d.cls" % number, b"%d" % (number % 10)))
            shard.write(bytes(1024))


class FirstStep(Callback):
    """Notes the CPU seconds that the command and its workers have used by the end of a step."""

    def __init__(self, file: str) -> None:
        self.file = Path(file)

    def on_train_batch_end(self, *_: Any) -> None:
        own = psutil.Process()
        self.file.write_text(
            str(sum(sum(each.cpu_times()[:4]) for each in (own, *own.children(recursive=True))))
        )


def start(folder: Path, run: str, steps: int = 1) -> Cost:
    os.environ["TASKZOO_CACHE_DIR"] = str(folder / "cache")
    return run_command(
        "train",
        *("task=diffusion", "preset=tiny", "task.conditional=true", "logger=none", "resume=auto"),
        *(f"data.root={folder}/data", "data.val_fraction=0.1", "data.num_workers=1"),
        *("+callbacks.step._target_=benchmarks.storage.FirstStep", f"+callbacks.step.file={folder}/step.txt"),
        *(f"run_dir={folder}/{run}", f"trainer.max_steps={steps}", "trainer.limit_val_batches=1"),
    )


def time_starts(counts: Sequence[int], scratch: Path) -> None:
    print("| Samples | Start | CPU seconds to step 1 | In all | Peak MB |\n|---|---|---|---|---|")
    for count in counts:
        folder = scratch / str(count)
        write_shards(folder / "data", count)
        for name, run, steps in (("first", "a", 1), ("second", "b", 1), ("resumed", "a", 2)):
            _, in_all, peak = start(folder, run, steps)
            to_step = float((folder / "step.txt").read_text())
            print(f"| {count:,} | {name} | {to_step:.1f} | {in_all:.1f} | {peak / 1e6:.0f} |", flush=True)


def time_reading(scratch: Path) -> None:
    os.environ["TASKZOO_CACHE_DIR"] = str(scratch / "cache")
    random = np.random.default_rng(0)
    photos = (
        cv2.resize(random.integers(0, 256, (32, 32, 3), np.uint8), (256, 256)) for _ in range(READ_SAMPLES)
    )
    files = {
        f"cat/{number}.jpg": cv2.imencode(".jpg", each)[1].tobytes() for number, each in enumerate(photos)
    }
    sets = {
        kind: list_files(
            write(scratch / kind, files, **{"per_shard": 100} if kind == "shards" else {}), IMAGE_SUFFIXES
        )
        for kind, write in WRITERS.items()
    }

    def microseconds(read: Callable[[Path], object], listed: list[Path]) -> float:
        # Fresh paths, as a large listing hands them out.
        drawn = pickle.loads(pickle.dumps([listed[row] for row in random.permutation(len(listed))]))
        began = time.process_time()
        for file in drawn:
            read(file)
        return (time.process_time() - began) * 1e6 / len(listed)

    readers = (lambda file: file.read_bytes(), read_pixels)
    rounds = [
        [[microseconds(read, each) for read in readers] for each in sets.values()] for _ in range(ROUNDS)
    ]
    print("| Storage | Bytes, CPU µs | With decoding, CPU µs |\n|---|---|---|")
    for kind, (raw, decoded) in zip(sets, np.median(rounds, 0), strict=True):
        print(f"| {kind} | {raw:.1f} | {decoded:.0f} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--counts", nargs="*", type=int, default=[1000, 1_000_000])
    parser.add_argument("--scratch", type=Path)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory(dir=options.scratch) as folder:
        time_reading(Path(folder))
        time_starts(options.counts, Path(folder))


if __name__ == "__main__":
    main()
