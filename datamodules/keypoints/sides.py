"""Reads from a keypoint's name which side of the body it is on."""

import re
from collections.abc import Sequence
from itertools import islice, product

# The words of left_eye, eyeLeft, LHip, forelegL1 and paw1LH_top, numbers included. `split` keeps what parts them.
WORD = re.compile(r"([A-Z]+(?![a-z])|[A-Z]?[a-z]+|[0-9]+|[^\W\d_A-Za-z]+)")
PAIRED_PARTS = (
    "eye|eyebrow|brow|ear|cheek|nostril|shoulder|elbow|wrist|hand|thumb|finger|arm|hip|pelvis|thigh|knee|ankle|"
    "heel|foot|toe|leg|foreleg|hindleg|paw|forepaw|hindpaw|hoof|wing|fin|antenna|flank|side"
)
#: Where a word of lower-case letters names a side. In lv and rv, or in lung, the letter is no side of a pair.
SIDE_PLACES = (
    re.compile("(?<!c)(left)|(?<!b)(?<!up)(right)"),
    re.compile(f"^([lr])(?:[fhbmr]|{PAIRED_PARTS})?$"),  # lf is left front, and lr left rear
    re.compile(f"^(?:[fhbmrtul]|{PAIRED_PARTS})([lr])$"),  # fl is front left, and ul upper left
)
OTHER_SIDE = {"left": "right", "right": "left", "l": "r", "r": "l"}
MOST_READINGS = 16
#: Beside one of these, `rear` is the right ear. Elsewhere it is the back.
TERSE_FACE = frozenset({"lear", "leye", "reye"})

#: Parts that lie along the body, so that their numbers count from head to tail.
CHAINS = "spine|spinal|vertebra|tail|neck|back|body|abdomen|thorax|torso|trunk|segment"
CENTRES = "center|centre|central|centroid|mid|middle|midline|midpoint"
MIDLINE = (
    f"{CHAINS}|{CENTRES}|nose|snout|muzzle|beak|bill|proboscis|head|skull|crown|forehead|face|glabella|nasion|"
    "bridge|mouth|lip|tongue|jaw|chin|cleft|throat|nape|chest|breast|sternum|belly|stomach|navel|waist|pelvis|"
    "sacrum|withers|croup|rump|anus|root|base|tip|top|bottom|bot|upper|lower|front|rear|start|end|of|the|point"
)
_MIDLINE_WORD = re.compile(f"(?:{MIDLINE}){{1,4}}")
_CENTRED_WORD = re.compile(f"(?:{MIDLINE}|(?:{PAIRED_PARTS})s?){{1,4}}")


def words_of(name: str) -> list[str]:
    """Return the words and numbers of a name, in lower case."""
    return [word.lower() for word in WORD.findall(name)]


def mirror_images(names: Sequence[str], rear_is_ear: bool = False) -> dict[str, set[str]]:
    """Return what each name may be called on the other side. That is empty if the name shows no side."""
    rear_is_ear |= any(TERSE_FACE.intersection(words_of(name)) for name in names)
    return {name: _readings(name, rear_is_ear) - {name} for name in names}


def _readings(name: str, rear_is_ear: bool) -> set[str]:
    choices = (
        [part] if part.lower() == "rear" and not rear_is_ear else _other_sides(part) or [part]
        for part in WORD.split(name)
    )
    return set(map("".join, islice(product(*choices), MOST_READINGS)))


def _other_sides(word: str) -> list[str]:
    """Return `word` with its side exchanged, in the same letter case. RL may be rear left or right lower."""
    if not word.isascii():
        return []
    swapped = []
    for match in filter(None, (pattern.search(word.lower()) for pattern in SIDE_PLACES)):
        start, end = match.span(match.lastindex or 0)
        side = word[start:end]
        other = OTHER_SIDE[side.lower()]
        other = other.upper() if side.isupper() else other.title() if side.istitle() else other
        swapped.append(word[:start] + other + word[end:])
    return swapped


def is_on_midline(name: str) -> bool:
    """Tell whether a name surely has no side, as nose, tailBase, spine2 and hip_centre have none."""
    words = words_of(name)
    letters = [word for word in words if not word.isdigit()]
    joined = " ".join(letters)
    if not letters or (len(letters) < len(words) and not re.search(CHAINS, joined)):
        return False  # face-0 and face-16 are mirror images, and nothing in their names says so
    known = _CENTRED_WORD if re.search(CENTRES, joined) else _MIDLINE_WORD
    return all(known.fullmatch(word) for word in letters)
