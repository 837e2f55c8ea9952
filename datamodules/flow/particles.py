"""Draws PIV recordings: particles are moved by a random flow and photographed twice, so the flow is exact."""

import math
from typing import Any, NamedTuple

import numpy as np
from scipy.ndimage import map_coordinates

from taskzoo.datamodules.flow.augment import Random, Size
from taskzoo.datamodules.flow.batch import FlowItem, Pair

#: A training pair depends on its seed alone, so the first count only says what an epoch is.
PAIRS = {"train": 4096, "val": 48}
#: Particles are seeded this far beyond each border, so that they enter the frame as well as leave it.
MARGIN = 32
#: The longest uniform part of a flow, in pixels.
MOST_DRIFT = 14.0


class Recording(NamedTuple):
    """The seeding, light and camera of one pair. Brightness is a share of the sensor's range."""

    diameter: float  # in pixels, at 1 / e² of the peak
    spread: float  # of the logarithm of the particles' diameters
    density: float  # particles per pixel
    peak: float  # of a particle in the middle of the light sheet
    crossing: float  # the motion through the sheet, as a share of its thickness
    noise: float

    @classmethod
    def draw(cls, random: Random) -> "Recording":
        diameter = _log_uniform(random, 1.3, 6.0)
        peak = _log_uniform(random, 0.15, 1.5)
        return cls(
            diameter,
            spread=random.uniform(0, 0.3),
            density=_log_uniform(random, 0.008, min(0.2, 1.2 / diameter**2)),
            peak=peak,
            crossing=0.3 * random.rand() ** 2,
            noise=0.12 * peak * random.rand() ** 2,
        )


def particle_items() -> dict[str, list[FlowItem]]:
    names = {split: [f"{split}_{index:04}" for index in range(count)] for split, count in PAIRS.items()}
    return {split: [FlowItem(name, name, (), "particles") for name in each] for split, each in names.items()}


def make_pair(size: Size, random: Random) -> Pair:
    """Return two 8-bit grey frames and their flow."""
    flow = _flow((size[0] + 2 * MARGIN, size[1] + 2 * MARGIN), random)
    return photograph(flow, Recording.draw(random), random)


def photograph(flow: Any, recording: Recording, random: Random) -> Pair:
    """Seed a 2 x H x W flow with particles. The frames leave out its `MARGIN` on each side."""
    size = (flow.shape[1] - 2 * MARGIN, flow.shape[2] - 2 * MARGIN)
    places = _seed(flow.shape[1:], recording.density, random)
    moved = places + [map_coordinates(part, places[::-1], order=1, mode="nearest") for part in flow]

    count = places.shape[1]
    sizes = np.exp(recording.spread * random.standard_normal(count).clip(-2, 2))
    # A pixel gathers light over some share of its area, which widens the particle's image.
    sigmas = np.sqrt((recording.diameter * sizes / 4) ** 2 + random.rand() / 12)
    depths = random.uniform(-0.6, 0.6, count)
    sharpness = random.choice([2, 4, 10])  # from a Gaussian sheet to a flat one
    background = _background(size, random)
    frames = []
    for where, depth in ((places, depths), (moved, (depths + recording.crossing + 0.6) % 1.2 - 0.6)):
        light = _spots(size, where - MARGIN, sigmas, sizes * np.exp(-2 * (2 * depth) ** sharpness))
        light = (light + background) * random.uniform(0.8, 1.2)  # no two laser pulses are alike
        grain = np.sqrt(0.5 + light) * random.standard_normal(size)  # read noise and shot noise
        frame = recording.peak * light + recording.noise * grain
        frames.append((255 * frame).round().clip(0, 255).astype(np.uint8)[..., None])
    truth = flow[:, MARGIN:-MARGIN, MARGIN:-MARGIN].transpose(1, 2, 0)
    return Pair(frames[0], frames[1], truth.astype(np.float32))


def _flow(size: Size, random: Random) -> Any:
    """Return a 2 x H x W sum of a drift, smooth noise of three scales and, at times, a shear layer."""
    flow = np.zeros((2, *size)) + (MOST_DRIFT * random.rand() ** 2 * _direction(random))[:, None, None]
    scale = _log_uniform(random, 12, 96)
    amplitude = min(5.0, scale * 0.12 * random.rand())
    falloff = 0.5 * random.rand()
    for octave in range(3):
        if (width := scale / 2**octave) >= 4:
            flow += amplitude * falloff**octave * np.stack([smooth_noise(size, width, random) for _ in "xy"])
    if random.rand() < 0.25:
        along = _direction(random)
        thickness = _log_uniform(random, 3, 24)
        jump = min(4.0, 0.3 * thickness) * random.rand()
        flow += jump * along[:, None, None] * np.tanh(_distances(size, along, random) / thickness)
    return flow


def _seed(size: Size, density: float, random: Random) -> Any:
    """Return the particles' x and y. At times the seeding is patchy, with voids."""
    places = random.rand(2, round(density * size[0] * size[1])) * [[size[1]], [size[0]]]
    if random.rand() < 0.25:
        shares = 0.8 + 0.6 * smooth_noise(size, _log_uniform(random, 6, 24), random)
        places = places[:, random.rand(places.shape[1]) < shares[tuple(places[::-1].astype(int))]]
    return places


def _background(size: Size, random: Random) -> Any:
    """Return the light that does not move: glare and, at times, a surface's texture or its reflection."""
    light = 0.3 * random.rand() ** 2 * np.exp(0.4 * smooth_noise(size, _log_uniform(random, 8, 64), random))
    if random.rand() < 0.2:
        light += 0.05 * random.rand() * np.exp(0.5 * smooth_noise(size, _log_uniform(random, 1, 4), random))
    if random.rand() < 0.1:
        distances = _distances(size, _direction(random), random)
        light += 2 * random.rand() / (1 + (distances / random.uniform(1, 4)) ** 2)
    return light


def _spots(size: Size, places: Any, sigmas: Any, peaks: Any) -> Any:
    """Add up a Gaussian for each particle."""
    reach = math.ceil(3 * sigmas.max(initial=0))
    is_seen = ((places > -reach) & (places < np.array(size[::-1])[:, None] + reach)).all(0)
    places = places[:, is_seen, None]
    pixels = places.round().astype(int) + np.arange(-reach, reach + 1)
    across, down = np.exp(-0.5 * ((pixels - places) / sigmas[is_seen, None]) ** 2)
    height, width = (side + 4 * reach + 1 for side in size)
    columns, rows = pixels + 2 * reach
    indices = rows[:, :, None] * width + columns[:, None]
    light = (peaks[is_seen, None] * down)[:, :, None] * across[:, None]
    canvas = np.bincount(indices.ravel(), light.ravel(), height * width).reshape(height, width)
    return canvas[2 * reach :, 2 * reach :][: size[0], : size[1]]


def smooth_noise(size: Size, width: float, random: Random) -> Any:
    """Return noise of variance 1, as a sum of Gaussian bumps whose sigma and spacing are `width`."""
    bumps = []
    for side in size:
        centres = np.arange(-2 - random.rand(), side / width + 2)
        bumps.append(np.exp(-0.5 * ((np.arange(side)[:, None] / width - centres) ** 2).clip(max=100)))
    rows, columns = bumps
    return rows @ random.standard_normal((rows.shape[1], columns.shape[1])) @ columns.T / math.sqrt(math.pi)


def _distances(size: Size, along: Any, random: Random) -> Any:
    """Return each pixel's signed distance from a line through a random point."""
    y, x = (np.arange(side) - side * random.uniform(0.2, 0.8) for side in size)
    return x * along[1] - y[:, None] * along[0]


def _direction(random: Random) -> Any:
    angle = random.uniform(0, 2 * math.pi)
    return np.array([math.cos(angle), math.sin(angle)])


def _log_uniform(random: Random, least: float, most: float) -> float:
    return math.exp(random.uniform(math.log(least), math.log(most)))
