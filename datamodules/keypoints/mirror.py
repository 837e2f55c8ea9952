"""Which keypoints trade names when an image is flipped."""

import re
from collections.abc import Sequence

from taskzoo.errors import UserError, suggestion

# Matches the side in left_eye, eye-left, L_Eye, leftEye or eyeLeft, but not in cleft or lv-apex.
SIDE = re.compile(
    r"(?<![A-Za-z])(?:left|right)(?![a-z])|(?<![A-Z])(?:Left|Right)(?![a-z])"
    r"|(?<![A-Za-z])(?:LEFT|RIGHT|[lrLR])(?![A-Za-z])"
)
PAIRS = {"left": "right", "Left": "Right", "LEFT": "RIGHT", "l": "r", "L": "R"}
OTHER_SIDE = PAIRS | {right: left for left, right in PAIRS.items()}


def mirrored_names(
    names: Sequence[str], flip: bool | str, pairs: Sequence[Sequence[str]] | None
) -> dict[str, str] | None:
    """Return each name's mirror image, or None if images must not be flipped."""
    if flip is False:
        return None
    if pairs is not None:
        return _from_pairs(names, pairs)
    mirror = {name: SIDE.sub(lambda side: OTHER_SIDE[side[0]], name) for name in names}
    if set(mirror.values()) == set(names) and any(name != other for name, other in mirror.items()):
        return mirror
    if flip is True:
        raise UserError(
            "data.flip=true: the keypoints' names do not come in left and right pairs. Name the pairs, as in "
            "data.flip_pairs=[[a,b],[c,d]], or give data.flip_pairs=[] if a flip changes no name."
        )
    return None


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
