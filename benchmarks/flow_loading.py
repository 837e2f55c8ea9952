"""CPU time to load a 512 px crop of a 560 px G5NR sample: python -m benchmarks.flow_loading"""

import os
import statistics
import tempfile
import time
from pathlib import Path

import netCDF4
import numpy as np
import torch
from scipy.ndimage import gaussian_filter

from taskzoo.datamodules.flow import FlowData

SIDE, FRAMES = 560, 12


def write_patches(folder: Path, compressed: bool) -> None:
    folder.mkdir()
    random = np.random.RandomState(0)
    for frame in range(FRAMES):
        with netCDF4.Dataset(folder / f"{frame}.nc4", "w") as file:
            degrees = np.arange(SIDE) / 16
            for name, values in {"time": np.array([30.0 * frame]), "lat": degrees, "lon": degrees}.items():
                file.createDimension(name, len(values))
                file.createVariable(name, "f8", (name,))[:] = values
            file["time"].units = "minutes since 2006-07-01"
            for name in ("QV", "U", "V"):
                variable = file.createVariable(name, "f4", ("time", "lat", "lon"), zlib=compressed)
                variable[0] = gaussian_filter(random.rand(SIDE, SIDE), 3)


def median_milliseconds(data: FlowData) -> float:
    times = []
    for seed, item in enumerate(data.items["val"]):
        start = time.process_time()
        data.load(item, seed, train=True)
        times.append(1000 * (time.process_time() - start))
    return statistics.median(times)


def main() -> None:
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["TASKZOO_CACHE_DIR"] = str(Path(scratch, "cache"))
        for kind in ("compressed", "plain"):
            write_patches(Path(scratch, kind), kind == "compressed")
            data = FlowData(root=Path(scratch, kind))
            data.prepare_scoring()
            first, later = median_milliseconds(data), median_milliseconds(data)
            print(f"{kind} files: {first:.1f} ms at a sample's first use, {later:.1f} ms after that")


if __name__ == "__main__":
    main()
