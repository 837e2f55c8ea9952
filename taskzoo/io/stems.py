"""Chooses the stems of `predict`'s outputs, so that no file lands on another and every name fits."""

import hashlib
import logging
import os
import unicodedata
from collections import Counter
from collections.abc import Iterable, Sequence
from pathlib import Path

from taskzoo.errors import UserError
from taskzoo.io.kinds import some

log = logging.getLogger(__name__)

#: The longest name of a file on Linux, macOS and Windows.
NAME_BYTES = 255
ONE_IMAGE = ("{}.png",)


def distinguish(found: Sequence[tuple[str, str, Path]]) -> list[str]:
    """Tell equal stems apart by their suffix, or else their folder. Each entry is a stem, a folder and a file."""
    counts = Counter(_folded(stem) for stem, _, _ in found)
    with_suffix = Counter((_folded(stem), file.suffix.lower()) for stem, _, file in found)
    with_folder = Counter((_folded(stem), _folded(folder)) for stem, folder, _ in found)
    stems = []
    for stem, folder, file in found:
        key = _folded(stem)
        if counts[key] == 1:
            stems.append(stem)
        elif with_suffix[key, file.suffix.lower()] == 1:
            stems.append(f"{stem}_{file.suffix[1:].lower()}")
        else:
            stems.append(f"{folder}/{stem}" if with_folder[key, _folded(folder)] == 1 else stem)
    return stems


def fit_stems(
    stems: Sequence[str],
    outputs: Sequence[str] = ONE_IMAGE,
    shared: Iterable[str] = (),
    natural: Sequence[str] | None = None,
) -> list[str]:
    """Return `stems`, numbered or shortened where their outputs would collide or be too long, and say so.

    Args:
        stems: the wanted stems, which may have folders.
        outputs: the files that each stem gives, as patterns such as `previews/{}.png`.
        shared: the files that are written once for all inputs.
        natural: the inputs' own stems, if some of `stems` are changed already. Unchanged ones choose first.
    """
    natural = stems if natural is None else natural
    folders = {
        _folded(folder): stem
        for stem in stems
        for output in outputs
        for folder in _folders_above(output.format(stem))
    }
    taken = set(folders)
    for name in shared:
        if _folded(name) in folders:
            raise UserError(
                f"input: {folders[_folded(name)]} lies in a folder named like the output {name}. Rename it."
            )
        taken.update(map(_folded, (name, *_folders_above(name))))
    room = NAME_BYTES - max(len(os.fsencode(output.rpartition("{}")[2])) for output in outputs)

    def claim(stem: str) -> bool:
        files = [_folded(output.format(stem)) for output in outputs]
        is_free = taken.isdisjoint(files)
        taken.update(files if is_free else ())
        return is_free

    fitted = [_shortened(stem, room) for stem in stems]
    order = sorted(range(len(stems)), key=lambda at: (stems[at] != natural[at], stems[at].count("/")))
    numbers: Counter[str] = Counter()
    for index in [index for index in order if not claim(fitted[index])]:
        wanted = stems[index]
        while not claim(fitted[index]):
            numbers[wanted] += 1
            fitted[index] = _shortened(f"{wanted}_{numbers[wanted] + 1}", room)
    if changes := [f"{old} as {new}" for old, new in zip(natural, fitted, strict=True) if old != new]:
        log.info(
            "%d output(s) get another name, since theirs is taken or too long: %s.",
            len(changes),
            some(changes),
        )
    return fitted


def _folders_above(name: str) -> list[str]:
    return [name[:index] for index, letter in enumerate(name) if letter == "/"] if "/" in name else []


def _shortened(stem: str, room: int) -> str:
    """Cut the last part of `stem` to `room` bytes. A digest at its end keeps it apart from similar ones."""
    folder, slash, name = stem.rpartition("/")
    if len(os.fsencode(name)) <= room:
        return stem
    ending = "~" + hashlib.blake2b(os.fsencode(name), digest_size=4).hexdigest()
    while len(os.fsencode(name + ending)) > room:
        name = name[:-1]
    return folder + slash + name + ending


def _folded(stem: str) -> str:
    """Return `stem` as a file system that ignores case and accent encoding compares it."""
    return unicodedata.normalize("NFC", stem).casefold()
