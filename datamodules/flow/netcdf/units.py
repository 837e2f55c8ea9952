"""Units as NetCDF files spell them. UDUNITS would take the common `ms-1` for a rate, and `mb` for an area."""

import re
from typing import Any


def _spelled(sizes: dict[str, float]) -> dict[str, float]:
    """List each of the names in a key. Those of over two letters also have a plural."""
    return {
        name + ending: size
        for names, size in sizes.items()
        for name in names.split()
        for ending in ("", "s" * (len(name) > 2))
    }


METRES = _spelled(
    {
        "m metre meter": 1,
        "km kilometre kilometer": 1000,
        "cm centimetre centimeter": 0.01,
        "mm millimetre millimeter": 0.001,
        "ft foot feet internationalfoot": 0.3048,
        "ussurveyfoot ussurveyfeet": 1200 / 3937,
        "mi mile": 1609.344,
        "nmi nauticalmile": 1852,
    }
)
SECONDS = _spelled(
    {
        "ns nanosecond": 1e-9,
        "s sec second": 1,
        "min minute": 60,
        "h hr hrs hour": 3600,
        "d day": 86_400,
    }
)
RADIANS = _spelled({"rad radian": 1, "mrad milliradian": 1e-3, "urad microrad microradian": 1e-6})
HECTOPASCALS = _spelled({"pa pascal": 0.01, "hpa hectopascal mb mbar millibar": 1, "kpa": 10, "bar": 1000})
METRES_A_SECOND = {
    form.format(length, time): metres / seconds
    for length, metres in METRES.items()
    for time, seconds in SECONDS.items()
    for form in ("{}{}-1", "{}per{}")
} | _spelled({"mps": 1, "kn kt kts knot": 1852 / 3600, "kph kmh": 1 / 3.6, "mph": 1609.344 / 3600})
#: Other spellings of what fields are usually measured in.
SYNONYMS = {"kgkg-1": "1", "kelvin": "k", "degk": "k", "percent": "%"}


def plain(variable: Any) -> str:
    """Return a variable's units so that `m/s`, `m s-1` and `m s**-1` are equal. It is empty if there are none."""
    text = re.sub(r"[\s*^_(){}·]|\.(?!\d)", "", str(getattr(variable, "units", "")).lower())
    text = re.sub(r"/([a-z]+)$", r"\1-1", text.replace("⁻¹", "-1"))
    return SYNONYMS.get(text, text)


def size_in(table: dict[str, float], variable: Any) -> float | None:
    """Return one of a variable's units, which may be a multiple such as `100 km`, in those of `table`."""
    match = re.fullmatch(r"(\d*\.?\d+(?:e[+-]?\d+)?)?(.+)", plain(variable))
    return float(match[1] or 1) * table[match[2]] if match and match[2] in table else None
