"""PIV on flows of kinds that training never draws: `python -m benchmarks.piv WEIGHTS [PICTURE]`.

The images come from a camera of its own, after Cai et al. (2019). Where OpenPIV can be imported, it is scored too,
and compared with on the real pairs in its package. Errors are taken at the centres of its 16 px windows.
"""

import importlib
import importlib.util
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch

import taskzoo
from taskzoo.core.pictures import panels
from taskzoo.datamodules.flow.pictures import flow_colours
from taskzoo.engine.run import console
from taskzoo.io.images import read_image, write_image
from taskzoo.models.piv import CrossCorrelation

#: From positions to the displacements that start there. Both are complex, as x + iy.
Flow = Callable[[Any], Any]
#: From two 8-bit frames to their flow, H x W and complex.
Method = Callable[[Any, Any], Any]

SIDE = 256
PAIRS = 4
#: Each recording's noise in grey levels, and the share of its particles that the second frame has others for.
RECORDINGS = {"clean": (0, 0.0), "noisy": (15, 0.2)}
#: In OpenPIV's package. Its version 0.27.1 stops on test3, most of which is black.
REAL_PAIRS = (
    ("data/test1/exp1_001_a.bmp", "exp1_001_b.bmp"),
    ("data/test2/2image_00.tif", "2image_01.tif"),
    ("data/test4/Camera1-0101.tif", "Camera1-0102.tif"),
    ("data/test5/Pattern_1_A.tif", "Pattern_1_B.tif"),
)


def vortices(z: Any, amplitude: float, wavelength: float) -> Any:
    x, y = 2 * np.pi * z.real / wavelength, 2 * np.pi * z.imag / wavelength
    return amplitude * (np.sin(x) * np.cos(y) - 1j * np.cos(x) * np.sin(y))


def lamb_oseen(z: Any) -> Any:
    """A single vortex with a core of 24 px, whose fastest particles move 5 px."""
    z = (z - SIDE / 2 * (1 + 1j)) / 24
    return 7.8j * (1 - np.exp(-(abs(z) ** 2))) / z.conj()


FLOWS: dict[str, Flow] = {
    "vortices, 3 px and 128 px": partial(vortices, amplitude=3, wavelength=128),
    "vortices, 1.5 px and 48 px": partial(vortices, amplitude=1.5, wavelength=48),
    "Lamb-Oseen vortex, 5 px": lamb_oseen,
    "channel, 12 px": lambda z: 12 * (1 - (2 * z.imag / SIDE - 1) ** 2) + 0j,
}


def record(flow: Flow, noise: float, loss: float, seed: int) -> list[Any]:
    random = np.random.default_rng(seed)
    count = round(random.uniform(0.05, 0.1) * (SIDE + 40) ** 2)
    start, others = random.uniform(-20, SIDE + 20, (2, count, 2)) @ np.array([1, 1j])
    diameters, peaks = random.uniform(1, 4, (count, 1)), random.uniform(200, 255, (count, 1))
    frames = []
    for z in (start, np.where(random.random(count) < loss, others, start + flow(start))):
        across, down = (
            np.exp(-(8 * ((np.arange(SIDE) - each[:, None]) / diameters) ** 2).clip(max=50))
            for each in (z.real, z.imag)
        )
        frame = (peaks * down).T @ across + noise * (2 + random.standard_normal((SIDE, SIDE)))
        frames.append(frame.round().clip(0, 255).astype(np.uint8))
    return frames


def run_network(network: torch.nn.Module, first: Any, second: Any) -> Any:
    with torch.no_grad():
        x, y = network(*(torch.tensor(each)[None, None] / 255 for each in (first, second)))[0].numpy()
    return x + 1j * y


def run_openpiv(first: Any, second: Any, deformation: str = "second image") -> Any:
    """Return its three default passes at its window centres."""
    windef = importlib.import_module("openpiv.windef")
    settings = windef.PIVSettings()
    settings.deformation_method = deformation
    _, _, u, v, _ = windef.simple_multipass(first.astype(float), second.astype(float), settings)
    return np.asarray(u) - 1j * np.asarray(v)


def at_centres(field: Any) -> Any:
    return sum(field[row:-7:8, column:-7:8] for row in (7, 8) for column in (7, 8)) / 4


def score_drawn(methods: dict[str, Method], has_openpiv: bool) -> None:
    centres = at_centres(np.arange(SIDE) + 1j * np.arange(SIDE)[:, None])
    rows = []
    for name, flow in FLOWS.items():
        truth = halfway = flow(centres)
        # Symmetric deformation, OpenPIV's default, measures the particles that are at a centre halfway.
        for _ in range(20):
            halfway = flow(centres - halfway / 2)
        for quality, recording in RECORDINGS.items():
            errors = []
            for seed in range(PAIRS):
                first, second = record(flow, *recording, seed)
                misses = [at_centres(method(first, second)) - truth for method in methods.values()]
                if has_openpiv:
                    misses.append(run_openpiv(first, second, "symmetric") - halfway)
                    misses.append(run_openpiv(first, second) - truth)
                errors.append(np.abs(misses).mean((1, 2)))
            rows.append([name, quality, *np.mean(errors, 0)])
    peers = ["OpenPIV", "OpenPIV, second image"] if has_openpiv else []
    print(console.table(["mean error in px", "images", *methods, *peers], rows))


def compare_real(methods: dict[str, Method], package: Path, picture: Path | None) -> None:
    rows = []
    for path, partner in REAL_PAIRS:
        files = (package / path, (package / path).with_name(partner))
        frames = [read_image(file).pixels[..., 0] for file in files]
        first, second = [each[: len(each) // 32 * 32, : each.shape[1] // 32 * 32] for each in frames]
        theirs = run_openpiv(first, second)
        ours = {name: method(first, second) for name, method in methods.items()}
        distances = (np.median(abs(at_centres(each) - theirs)) for each in ours.values())
        rows.append([files[0].name, np.median(abs(theirs)), *distances])
        if picture and path == REAL_PAIRS[1][0]:
            fields = ours | {"OpenPIV": np.kron(np.pad(theirs, (0, 1), "edge"), np.ones((8, 8)))}
            draw(first, fields, picture)
    print(console.table(["median distance from OpenPIV in px", "its median motion", *methods], rows))


def draw(frame: Any, fields: dict[str, Any], picture: Path) -> None:
    stack = np.array(list(fields.values()))
    stack /= np.maximum(1, abs(stack) / np.quantile(abs(stack), 0.98))  # or outliers would set the scale
    colours = flow_colours(torch.tensor(np.stack([stack.real, stack.imag], 1)))
    grey = torch.tensor(frame / np.quantile(frame, 0.995)).clamp(max=1).float().expand(3, -1, -1)
    write_image(picture, panels({"first frame": grey} | dict(zip(fields, colours, strict=True))))


def main() -> None:
    weights, *picture = sys.argv[1:]
    networks = {"network": taskzoo.load_task(weights), "cross-correlation": CrossCorrelation()}
    methods: dict[str, Method] = {name: partial(run_network, each) for name, each in networks.items()}
    openpiv = importlib.util.find_spec("openpiv")
    score_drawn(methods, openpiv is not None)
    if openpiv and openpiv.origin:
        compare_real(methods, Path(openpiv.origin).parent, Path(picture[0]) if picture else None)
    else:
        print("OpenPIV is not installed, so there is no peer and no real pair.")


if __name__ == "__main__":
    main()
