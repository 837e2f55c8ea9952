"""Writes flow data in the real layouts, with OpenCV and netCDF4 rather than our own writers."""

import cv2
import netCDF4
import numpy as np

#: Makes PWC-Net or MaskFlowNet tiny. The tiny preset does so for SEA-RAFT, whose keys are RAFT's.
TINY_PYRAMID = [
    "model.pyramid_widths=[4,4,4,4,4,4]",
    "model.estimator_widths=[4,4]",
    "model.dilated_widths=[4,4,4,4,4,4]",
]
TINY_PIVNET = ["model.width=4", "model.dilations=[1]", "model.reach=2"]


def texture(height, width, seed=0, channels=3):
    noise = np.random.RandomState(seed).rand(height, width, channels).astype(np.float32)
    smooth = cv2.GaussianBlur(noise, (0, 0), 2.5).reshape(noise.shape)
    return (smooth - smooth.min()) / max(np.ptp(smooth), 1e-6)


def write_flow(path, flow):
    """NaN marks unknown flow."""
    known = np.isfinite(flow).all(2, keepdims=True)
    if path.suffix == ".png":
        stored = np.dstack([np.where(known, flow, 0) * 64 + 32768, known]).round().astype(np.uint16)
        assert cv2.imwrite(str(path), stored[..., ::-1])
    elif path.suffix == ".pfm":
        assert cv2.imwrite(str(path), np.dstack([flow, np.zeros_like(flow[..., 0])])[..., ::-1])
    else:
        assert cv2.writeOpticalFlow(str(path), np.where(known, flow, 1.67e9).astype(np.float32))


def write_pair(root, first, second, flow, size=(24, 32), shift=(3, -2), seed=0):
    """Write two frames, the second being the first moved by `shift` (x, y), and their flow."""
    image = (texture(*size, seed) * 255).round().astype(np.uint8)
    for name in (first, second, flow):
        (root / name).parent.mkdir(parents=True, exist_ok=True)
    assert cv2.imwrite(str(root / first), image)
    assert cv2.imwrite(str(root / second), np.roll(image, shift[::-1], (0, 1)))
    write_flow(root / flow, np.full((*size, 2), shift, np.float32))


def write_scene(folder, **options):
    write_pair(folder, "frame10.png", "frame11.png", "flow10.flo", **options)


def fields(size=(20, 24), seed=0):
    """Humidity and winds on steps that survive packing, with one hole."""
    humidity, east, north = np.round(texture(*size, seed) * 1000).transpose(2, 0, 1)
    values = {"QV": humidity / 2**16, "U": east / 32 - 10, "V": north / 64 - 5}
    for value in values.values():
        value[2:4, 5:8] = np.nan
    return values


def write_netcdf(
    path,
    values,
    minutes=0,
    *,
    south=40.0,
    west=-30.0,
    version="NETCDF4",
    names=("lat", "lon"),
    descending=(),
    transposed=False,
    packed=False,
    fill=1e15,
    levels=None,
    units="minutes since 2006-07-01",
    compression=None,
):
    """`values` are H x W, or T x H x W with a list of `minutes`."""
    path.parent.mkdir(parents=True, exist_ok=True)
    height, width = next(iter(values.values())).shape[-2:]
    rows, columns = (slice(None, None, -1 if axis in descending else 1) for axis in ("lat", "lon"))
    longitudes = (west + np.arange(width) / 16 + 180) % 360 - 180
    axes = {"time": np.atleast_1d(minutes), names[0]: (south + np.arange(height) / 16)[rows]}
    axes |= {names[1]: longitudes[columns]} | ({"lev": np.arange(levels)} if levels else {})
    with netCDF4.Dataset(path, "w", format=version) as dataset:
        dataset.title = "made up"
        for name, axis in axes.items():
            dataset.createDimension(name, len(axis))
            dataset.createVariable(name, "f8", (name,))[:] = axis
        dataset["time"].units = units
        for name, value in values.items():
            value = value.reshape(-1, height, width)[:, rows, columns]
            value = value.swapaxes(1, 2) if transposed else value
            dimensions = ("time", *["lev"] * bool(levels), *(names[::-1] if transposed else names))
            kind, blank = ("i2", -32768) if packed else ("f4", fill)
            variable = dataset.createVariable(name, kind, dimensions, compression, fill_value=blank)
            if packed:
                variable.scale_factor, variable.add_offset = (
                    (2.0**-16, 0.0) if name == "QV" else (1 / 64, 3.0)
                )
            value = value[:, None].repeat(levels, 1) if levels else value
            variable[:] = np.ma.array(np.nan_to_num(value), mask=np.isnan(value))
    return path


def write_series(folder, minutes=(0, 30), size=(20, 24), **options):
    return [
        write_netcdf(folder / f"{index}.nc4", fields(size, index), time, **options)
        for index, time in enumerate(minutes)
    ]


def warp_error(first, second, flow, valid):
    """How far C x H x W `second`, pulled back along `flow`, lies from `first`."""
    first, second, flow, valid = (np.asarray(each) for each in (first, second, flow, valid))
    height, width = valid.shape
    x, y = (np.mgrid[:height, :width][::-1] + flow).astype(np.float32)
    inside = valid & (x >= 0) & (x <= width - 1) & (y >= 0) & (y <= height - 1)
    warped = np.stack([cv2.remap(np.ascontiguousarray(plane), x, y, cv2.INTER_LINEAR) for plane in second])
    return np.abs(warped - first)[:, inside].mean()
