"""What the engine itself costs: `python -m benchmarks.engine [overhead] [start] [strategies] [busy]`."""

import argparse
import os
import subprocess
import sys
import tempfile
from pathlib import Path

from PIL import Image

from benchmarks.probes import BareLoop, HeldMemory, probe, train
from taskzoo.datamodules.demo import photos
from taskzoo.engine.run import console

DIV2K_SIZE = (2040, 1356)
FIRST_STEP = """
import os, sys, time
import taskzoo.cli.train, taskzoo.commands.train, taskzoo.tasks.sr, wandb
start = time.perf_counter()
def report(*_):
    print(f"\\nfirst step {time.perf_counter() - start:.1f} s after the imports", file=sys.stderr)
    raise SystemExit
taskzoo.engine.callbacks.supervisor.Supervisor.on_train_batch_end = report
taskzoo.cli.train.main()
"""


def write_photos(folder: Path, count: int) -> None:
    for index, file in enumerate((photos.photo_files(photos.TRAIN) * count)[:count]):
        Image.open(file).convert("RGB").resize(DIV2K_SIZE).save(folder / f"{index}.png", compress_level=1)


def overhead(folder: Path) -> None:
    settings = ["task=sr", f"data.root={folder}", "data.batch_size=4", "compile=false"]
    settings += ["trainer.max_steps=40", "trainer.log_every_n_steps=1"]
    for steps, photo_count in ((1, 4), (10, 44)):
        write_photos(folder, photo_count)  # a tenth is held out
        found = probe(BareLoop, *settings)
        for part, extra in found.items():
            print(f"epochs of {steps} step(s), {part}: train takes {extra:+.1%} beside a bare loop")


def start(folder: Path) -> None:
    command = [sys.executable, "-c", FIRST_STEP, "task=sr", f"run_dir={folder}"]
    subprocess.run(command, check=True, stdout=subprocess.DEVNULL, env=os.environ | {"WANDB_MODE": "offline"})


def strategies(_folder: Path) -> None:
    settings = [
        "task=sr",
        "preset=tiny",
        "trainer.devices=2",
        "trainer.max_steps=2",
        "logger=none",
        "task.ema_decay=null",
    ]
    settings += [
        "model.width=180",
        "model.heads=6",
        "model.depths=[6,6,6,6,6,6]",
        "model.tail=pixelshuffle",
        "model.window=8",
    ]
    rows = []
    for strategy in ("ddp", "ddp_sharded", *(f"deepspeed strategy.stage={stage}" for stage in (1, 2, 3))):
        found = probe(HeldMemory, *settings, *f"strategy={strategy}".split())
        rows.append([strategy, *(f"{size / 1e6:.0f}" for size in found.values())])
    print(console.table(["MB per rank", *found], rows))


def busy(folder: Path) -> None:
    alone = train("task=sr", f"run_dir={folder}/alone")
    with subprocess.Popen([sys.executable, "-c", "while True: pass"]) as other:
        try:
            beside = train("task=sr", f"run_dir={folder}/beside")
        finally:
            other.kill()
    print(
        f"The sr demo takes {alone:.0f} s alone and {beside:.0f} s beside a busy process: {beside / alone:.2f}x"
    )


def main() -> None:
    parts = {each.__name__: each for each in (overhead, start, strategies, busy)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=list(parts))
    for name in parser.parse_args().parts:
        with tempfile.TemporaryDirectory() as folder, tempfile.TemporaryDirectory() as cache:
            os.environ["TASKZOO_CACHE_DIR"] = cache
            parts[name](Path(folder))


if __name__ == "__main__":
    main()
