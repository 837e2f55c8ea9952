"""Reads the marks in a file's name that say which side of a pair it is, as in `baby_HR` and `baby_bicLRx2`."""

import re
from typing import NamedTuple

_HIGH = r"hr|gt|hq"
_LOW = r"(?:bic(?:ubic)?)?l[rq](?:bic(?:ubic)?)?"
_START = re.compile(rf"(?:(?P<high>{_HIGH})|(?P<low>{_LOW}))[_. -]", re.IGNORECASE)
# A mark follows a separator or a digit. Only `x2` may also follow a letter, as in `babyx2`.
_END = re.compile(
    rf"(?:(?:[_. -]|(?<=\d))(?:(?P<high>{_HIGH})|(?P<low>{_LOW})(?P<digit>\d)?|bic(?:ubic)?)|[_. -]?x(?P<scale>\d))$",
    re.IGNORECASE,
)
_LOW_HINT = re.compile(r"l[rq]|x\d|SRF_", re.IGNORECASE)
_CROP = re.compile(r"_s\d+$")
#: SelfExSR's files, in which Set5, Set14, BSD100 and Urban100 are shared, state their scale like this.
_FACTOR = re.compile(r"SRF_(\d+)")


class Marks(NamedTuple):
    """A stem, taken apart."""

    subject: str  # the stem without its marks, which partners share
    side: str | None = None  # `high` or `low`
    scale: int | None = None


def may_mark_low(name: str) -> bool:
    """Rule out most plain photos, far more quickly than `read_marks` does."""
    return _LOW_HINT.search(name) is not None


def read_marks(stem: str) -> Marks:
    """Take the marks off the start and the end of a stem. BasicSR's crop number may follow them."""
    crop = found[0] if (found := _CROP.search(stem)) else ""
    subject = stem.removesuffix(crop)
    marks = {"scale": found[1]} if (found := _FACTOR.search(stem)) else {}
    while (found := _END.search(subject) or _START.match(subject)) and found[0] != subject:
        marks |= {name: value for name, value in found.groupdict().items() if value}
        subject = subject[: found.start()] + subject[found.end() :]
    side = next((side for side in ("low", "high") if side in marks), None)
    scale = marks.get("scale") or marks.get("digit")
    return Marks(subject + crop, side, int(scale) if scale else None)
