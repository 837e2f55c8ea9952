"""The samples of the bundled data."""

from taskzoo.datamodules.demo import photos, stacks
from taskzoo.datamodules.pairs.pairing import Pair, make_pair

SQUARE = 144


def photo_items() -> dict[str, list[Pair]]:
    corners = [(top, left) for top in (0, SQUARE) for left in (48, 48 + SQUARE)]
    return {
        "train": [make_pair(file.parent, file) for file in photos.photo_files(photos.TRAIN)],
        "val": [
            Pair(f"{file.stem}_{top}_{left}", file.name, (file,), (top, left, SQUARE))
            for file in photos.photo_files(photos.HELD_OUT)
            for top, left in corners
        ],
    }


def stack_pairs() -> dict[str, list[Pair]]:
    return {
        split: [make_pair(clean.parent, clean, noisy) for clean, noisy in stacks.stack_files(names)]
        for split, names in (("train", photos.TRAIN), ("val", photos.HELD_OUT))
    }
