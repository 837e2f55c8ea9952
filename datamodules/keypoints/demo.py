"""Chooses the demo's drawn data, and saves some that was held out, to predict on."""

from collections.abc import Sequence
from pathlib import Path

from taskzoo.datamodules.keypoints import beating
from taskzoo.datamodules.keypoints.animals.arena import ARENA_SCHEMA, ArenaItem, arena_items, write_arena
from taskzoo.datamodules.keypoints.labels import KeypointItem, Schema
from taskzoo.datamodules.keypoints.phantoms import PHANTOM_SCHEMA, PhantomItem, phantom_items, write_phantoms

LARGEST_PHANTOM = 192
FRAMES_SAVED = 6
HEARTS_SAVED = 2


def demo_data(kind: str, count: int, side: int) -> tuple[Schema, list[KeypointItem]]:
    """Return `count` frames of `animals`, or of a kind of `data.demo_images` that fit a crop of `side`."""
    if kind == "animals":
        return ARENA_SCHEMA, list(arena_items(count))
    side = min(side, LARGEST_PHANTOM)
    if kind == "beating":
        return beating.SCHEMA, list(beating.items(count, side))
    return PHANTOM_SCHEMA, list(phantom_items(count, side))


def save_examples(run_dir: Path, held_out: Sequence[object]) -> None:
    if not (drawn := [item for item in held_out if isinstance(item, PhantomItem)]):
        return
    if isinstance(drawn[0], ArenaItem):
        write_arena(run_dir / "arena.mp4", drawn[0].number)
    elif isinstance(drawn[0], beating.BeatingItem):
        hearts = list(dict.fromkeys(item.number for item in drawn))
        beating.write_cines(run_dir / "cines", hearts[:HEARTS_SAVED], drawn[0].side)
    else:
        write_phantoms(run_dir / "phantoms", drawn[:FRAMES_SAVED])
