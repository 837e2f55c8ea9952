"""Lists the members of packs under the names, and in the order, that they would have as loose files."""

import os
import re
from collections.abc import Sequence
from pathlib import Path

from tqdm import tqdm

from taskzoo.errors import DataError, UserError
from taskzoo.io.files import PassedOver, is_junk, natural_key, relative_name
from taskzoo.io.kinds import DATA_SUFFIXES, STILL_SUFFIXES, some
from taskzoo.io.packs.index import make_room, sizes_in
from taskzoo.io.packs.member import listed_member

#: The readers of other kinds, such as video and NetCDF, need a real file.
READABLE = (*STILL_SUFFIXES, ".flo", ".json", ".txt")
# As in `train-00003-of-00010-5c9e`, `shard_07` and `part7`. WordNet's `n01440764` is a name.
_SHARD_NUMBER = re.compile(r"(?:(?:^|[-_. ])\d+(?:-of-\d+)?(?:-[0-9a-f]{8,})?|(?<=[a-z]{2})\d+)+$")
_SEPARATOR = re.compile("[-_. ]")


def list_members(
    root: Path, packs: Sequence[Path], endings: tuple[str, ...], passed_over: PassedOver
) -> list[Path]:
    """List the members with these endings of the `packs` under `root`, which may be the one pack itself."""
    wanted = tuple(ending for ending in endings if ending in READABLE)
    make_room(packs)
    names, faults = {}, []
    for pack in tqdm(packs, desc="Indexing", unit="shard", leave=False, delay=2, disable=None):
        try:
            names[pack] = _names_in(pack, wanted, passed_over)
        except DataError as fault:
            faults.append(fault)
    if faults:  # not for data.on_error=skip, as a shard may be a large part of the data
        raise UserError(some(faults, 10, "\n"))
    found = [
        (pack, name, above + _inside(series, name))
        for pack, (above, series) in _folders_of(root, [pack for pack in packs if names[pack]]).items()
        for name in names[pack]
    ]
    if len({place for _, _, place in found}) < len(found):
        found = [(pack, name, _with_pack(place, pack)) for pack, name, place in found]
    found.sort(key=lambda entry: [natural_key(part) for part in entry[2].split("/")])
    return [
        listed_member(f"{pack}/{name}", f"{root}{os.sep}{place.replace('/', os.sep)}")
        for pack, name, place in found
    ]


def _names_in(pack: Path, wanted: tuple[str, ...], passed_over: PassedOver) -> list[str]:
    names = []
    for name, size in sizes_in(pack).items():
        kind = None
        if not name.lower().endswith(wanted):
            kind = (
                "member(s) that cannot be read from a pack" if name.lower().endswith(DATA_SUFFIXES) else None
            )
        elif any(map(is_junk, name.split("/"))):
            kind = None if "/._" in f"/{name}" else "hidden member(s)"
        elif size < 0:
            kind = "link(s) in a pack"
        else:
            names.append(name)
        if kind:
            passed_over[kind].append(f"{pack}/{name}")
    return names


def _named(pack: Path) -> Path:
    """An LMDB goes by its folder."""
    return pack.parent if pack.name == "data.mdb" else pack


def _folders_of(root: Path, packs: Sequence[Path]) -> dict[Path, tuple[str, str]]:
    """Return the folders above each pack, and the one that it stands for.

    Shards that differ only in their number are one series. Where there are several, as with `set-train-0.tar` and
    `set-val-0.tar`, each is a folder, which is named by the words that tell them apart: `train` and `val`.
    """
    series = {pack: _SHARD_NUMBER.sub("", _named(pack).stem) for pack in packs}
    shared = len(re.sub("[^-_. ]*$", "", os.path.commonprefix(list(series.values()))))
    are_several = len(set(series.values())) > 1
    folders = {}
    for pack, name in series.items():
        above = relative_name(_named(pack), root).split("/")[:-1]
        is_named_above = not set(above).isdisjoint([name, *_SEPARATOR.split(name)])
        own = name[shared:].lstrip(".") if are_several and not is_named_above else ""
        folders[pack] = "".join(f"{folder}/" for folder in above), own
    return folders


def _inside(folder: str, name: str) -> str:
    return name if not folder or name.startswith(f"{folder}/") else f"{folder}/{name}"


def _with_pack(place: str, pack: Path) -> str:
    """Keys that repeat across shards take their shard as the innermost folder, which leaves splits and classes."""
    folder, slash, name = place.rpartition("/")
    return f"{folder}{slash}{_named(pack).name}/{name}"
