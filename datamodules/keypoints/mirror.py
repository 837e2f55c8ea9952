"""Decides whether images are flipped, and which keypoints then trade names."""

import logging
from collections import defaultdict
from collections.abc import Sequence

from taskzoo.core.data import LISTING_RULES
from taskzoo.datamodules.keypoints.notes import printable
from taskzoo.datamodules.keypoints.sides import is_on_midline, mirror_images, words_of
from taskzoo.errors import UserError, suggestion
from taskzoo.io.kinds import some

log = logging.getLogger(__name__)

ADVICE = (
    "To flip them, list every pair, as in 'data.flip_pairs=[[a,b],[c,d]]', "
    "or give 'data.flip_pairs=[]' if a flip changes no name."
)


def mirrored_names(
    names: Sequence[str],
    flip: bool | str,
    pairs: Sequence[Sequence[str]] | None,
    listing_rules: int = LISTING_RULES,
) -> dict[str, str] | None:
    """Return each name's mirror image, or None if images must not be flipped. Says which, and why.

    A run that began under earlier `listing_rules` keeps the flips that they gave.
    """
    if flip is False:
        return None
    images = mirror_images(names, rear_is_ear=listing_rules < 4)
    mirror = _from_names(images) if pairs is None else _from_pairs(names, pairs)
    unpaired = [name for name in names if mirror[name] == name]
    if pairs is None and (obstacle := _obstacle(images, unpaired, flip is True or listing_rules < 2)):
        if flip is True:
            raise UserError(f"data.flip=true: {obstacle}. {ADVICE}")
        log.info("Images are not flipped: %s. %s", obstacle, ADVICE)
        return None
    order = {name: place for place, name in enumerate(names)}
    swaps = [f"{printable(a)} <-> {printable(b)}" for a, b in mirror.items() if order[a] < order[b]]
    kept = f" These keep their names: {_some(unpaired)}." if swaps and unpaired else ""
    log.info("Images are flipped at random, which swaps %s.%s", ", ".join(swaps) or "no names", kept)
    return mirror


def check_sides(names: Sequence[str], pairs: Sequence[Sequence[str]], source: str) -> None:
    """Refuse `pairs` that leave out a name with a side. `source` says where they come from."""
    _from_pairs(names, pairs)
    listed = {str(name) for pair in pairs for name in pair}
    if sided := [name for name, images in mirror_images(names).items() if images and name not in listed]:
        raise UserError(
            f"{source} leaves out {len(sided)} name(s) that show a side, so a flip would put them on the wrong one: "
            f"{_some(sided)}. List every pair in data.flip_pairs, with a name that has no side as [name,name], "
            "or set data.flip=false."
        )


def partners_for_flip_test(names: Sequence[str], pairs: Sequence[Sequence[str]] | None) -> list[int]:
    """Return the channel of each keypoint's mirror image, by training's `pairs` or else by the names."""
    images = mirror_images(names)
    mirror = _from_names(images) if pairs is None else _from_pairs(names, pairs)
    unpaired = [name for name in names if mirror[name] == name]
    if pairs is None and (obstacle := _obstacle(images, unpaired, flip_unknown=False)):
        raise UserError(
            f"task.flip_test needs weights that were trained with flips, or names that show their sides, but "
            f"{obstacle}. Leave the key out, or train with data.flip_pairs."
        )
    return [list(names).index(mirror[name]) for name in names]


def _some(names: Sequence[str]) -> str:
    return some(list(map(printable, names)))


def _from_names(images: dict[str, set[str]]) -> dict[str, str]:
    """Pair the names that are each other's only mirror image."""
    known = {name: others & images.keys() for name, others in images.items()}
    mirror = {name: name for name in known}
    for name, others in known.items():
        for other in others:
            if others == {other} and known[other] == {name}:
                mirror[name] = other
    return mirror


def _obstacle(images: dict[str, set[str]], unpaired: Sequence[str], flip_unknown: bool) -> str | None:
    """Say why the pairs that the names show are not enough to flip by.

    `flip_unknown` takes a name that shows no side for one without, even if it is not known to lie on the midline.
    """
    if sided := [name for name in unpaired if images[name]]:
        return f"{len(sided)} name(s) show a side but have no partner ({_some(sided)})"
    if len(unpaired) == len(images):
        return "the keypoints' names do not come in left and right pairs"
    unknown = [name for name in unpaired if not is_on_midline(name)]
    if doubtful := _look_alikes(unknown) if flip_unknown else unknown:
        return f"{len(doubtful)} name(s) may have a side that they do not show ({_some(doubtful)})"
    return None


def _look_alikes(names: Sequence[str]) -> list[str]:
    """Return the names that differ from another in one word, as face-0 and face-16 or pawA and pawB do."""
    families = defaultdict(list)
    for name in names:
        words = words_of(name)
        if len(words) == 1 and words[0].isdigit():
            families["numbers", 0].append(name)
        for place in range(len(words)) if len(words) > 1 else ():
            families[" ".join(words[:place] + words[place + 1 :]), place].append(name)
    alike = {name for family in families.values() if len(family) > 1 for name in family}
    return [name for name in names if name in alike]


def _from_pairs(names: Sequence[str], pairs: Sequence[Sequence[str]]) -> dict[str, str]:
    mirror = {name: name for name in names}
    for pair in pairs:
        if isinstance(pair, str) or not isinstance(pair, Sequence) or len(pair) != 2:
            raise UserError(f"data.flip_pairs: {pair} is not a pair. Write them as [[a,b],[c,d]].")
        first, second = map(str, pair)
        for name in (first, second):
            if name not in mirror:
                raise UserError(f"data.flip_pairs: there is no keypoint {name}. {suggestion(name, names)}")
            if mirror[name] != name:
                raise UserError(f"data.flip_pairs: {name} is in two pairs. Keep one.")
        mirror[first] = second
        mirror[second] = first
    return mirror
