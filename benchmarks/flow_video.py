"""Resident memory of `predict` along a video: python -m benchmarks.flow_video WEIGHTS VIDEO [KEY=VALUE ...]"""

import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil

from taskzoo.io.video import probe_video

SETTLED_AT = 100
ROOT = Path(__file__).resolve().parents[1]


def main() -> None:
    weights, video, *keys = sys.argv[1:]
    last = probe_video(video).frames - 2
    readings = {}
    with tempfile.TemporaryDirectory() as output:
        arguments = [f"weights={weights}", f"input={video}", f"output={output}", *keys]
        with subprocess.Popen([sys.executable, ROOT / "scripts" / "predict.py", *arguments]) as process:
            watched = psutil.Process(process.pid)
            while process.poll() is None:
                # Each result is removed once it is whole, since a long video's would fill the disk.
                for file in sorted(Path(output).rglob("[0-9]*.flo"))[:-1]:
                    readings[int(file.stem)] = watched.memory_info().rss / 1e6
                    file.unlink()
                time.sleep(0.2)
    if process.returncode or last < 3 * SETTLED_AT:
        raise SystemExit(f"This needs a predict that succeeds, on {3 * SETTLED_AT} frames or more.")
    for start in (SETTLED_AT, last - SETTLED_AT):
        window = [megabytes for frame, megabytes in readings.items() if start <= frame < start + SETTLED_AT]
        print(f"frames {start} to {start + SETTLED_AT}: {min(window):.0f} to {max(window):.0f} MB")


if __name__ == "__main__":
    main()
