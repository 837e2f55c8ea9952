"""Finds the arguments of `FlowData` that have no effect on the samples that it has listed."""

from collections.abc import Mapping, Sequence

from taskzoo.core.data.listing_cache import LEAST_ITEMS
from taskzoo.core.items import spread
from taskzoo.datamodules.flow.batch import DRAWN, FlowItem
from taskzoo.datamodules.flow.mix import MixedSet

FOR_NETCDF = ("variable", "wind_variables", "level", "input_frames", "scale_input", "task.wind_conversion")
FOR_PIV = ("pixel_spacing", "frame_interval", "mask")
AUGMENTATIONS = ("zoom", "eraser", "flip")


def idle_for(
    items: Mapping[str, Sequence[FlowItem]], augments: bool, mix: Mapping[str, MixedSet]
) -> dict[str, str]:
    """Return each such argument with the cause and the fix. `items` are by split."""
    formats = {item.format for split in items.values() for item in spread(split, LEAST_ITEMS)}
    causes: dict[tuple[str, ...], str] = {}
    if "g5nr" not in formats:
        causes[FOR_NETCDF] = "It is for NetCDF fields, and this data has none"
    elif "predict" in items:
        causes["wind_variables", "input_frames"] = "predict reads two frames at a time, and no winds"
    if "predict" not in items:
        causes[FOR_PIV] = "Only predict reads it"
    elif formats == {"g5nr"}:
        causes[FOR_PIV] = "A NetCDF file states its own grid, times and missing values"
    if not formats & {"g5nr", "frames"}:
        causes["pairing",] = "The data's layout already says which frames are a pair"
    # In `eval`, the part of a mix that has these layouts may be one that is only trained on.
    if not (mix or formats & {"sintel", "things"}):
        causes["sintel_pass",] = "It is for Sintel and FlyingThings3D"
    elif mix and all(part.sintel_pass for part in mix.values()):
        causes["sintel_pass",] = "Each entry of data.mix has its own"
    if formats == {"g5nr"}:
        causes["zoom",] = "NetCDF fields are not zoomed, though data.scale_input resamples them"
    if not augments:
        causes[AUGMENTATIONS] = "data.augment is false"
    if formats.isdisjoint(DRAWN):
        causes["demo_images",] = "The data is not the demo's"
    elif formats.issubset(DRAWN):
        causes["augment", "format", *AUGMENTATIONS] = "The bundled data makes each of its pairs anew"
    return {name: f"{cause}. Leave it out." for names, cause in causes.items() for name in names}
