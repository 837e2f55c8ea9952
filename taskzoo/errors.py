"""Errors that are the user's to fix. Commands print them without a traceback."""

import difflib
import importlib
import os
import re
from collections.abc import Callable, Iterable, Sequence
from importlib import metadata
from types import ModuleType

#: A message lists no more options than this.
MOST_LISTED = 20


class UserError(ValueError):
    """A mistake in a key, path or file. The message names it, the cause and the fix."""


class DataError(UserError):
    """One bad sample or file, which `data.on_error=skip` may leave out."""


#: Takes note of one unusable item, so that a listing can go on.
Report = Callable[[DataError], None]


def suggestion(word: str, options: Iterable[str]) -> str:
    """Return a sentence that offers the option nearest to `word`. If none is near, it lists the likeliest."""
    known = sorted(options)
    # A section that all share, such as `task.`, would make any two of its keys look alike.
    section = "".join(os.path.commonprefix([word, *known]).rpartition(".")[:2])
    word = word.removeprefix(section)
    names = [each.removeprefix(section) for each in known]
    if nearest := difflib.get_close_matches(word, names, n=1):
        return f"Did you mean {section}{nearest[0]}?"
    listed = sorted(difflib.get_close_matches(word, names, MOST_LISTED, cutoff=0))
    rest = f" and {len(names) - len(listed)} more" if len(names) > len(listed) else ""
    return f"Choose from: {', '.join(section + each for each in listed)}{rest}."


def check_choice(key: str, value: object, options: Iterable[object]) -> None:
    """Refuse a `value` of the config key `key` that is not among `options`."""
    known = list(options)
    if value not in known:
        raise UserError(f"{key}={value} is not an option. {suggestion(str(value), map(str, known))}")


def check_at_least(key: str, value: float, least: float = 1) -> None:
    """Refuse a `value` of the config key `key` that is below `least`."""
    if not value >= least:
        raise UserError(f"{key}={value} is too small: it must be at least {least}.")


def check_within(key: str, value: float, least: float, most: float) -> None:
    """Refuse a `value` of the config key `key` that is outside `least` to `most`, or is NaN."""
    if not least <= value <= most:
        raise UserError(f"{key}={value} must be from {least:,} to {most:,}.")


def check_local(key: str, path: object) -> None:
    """Refuse a URL in a config key that takes a path, since `Path` would make a local folder of it."""
    if match := re.match(r"([A-Za-z][\w+.-]+)(::\w+)*://", str(path)):
        raise UserError(
            f"{key} takes a path on this machine, and not a {match[1]}:// URL. "
            "Name a local path, and copy the files or mount the storage there."
        )


def parse_size(key: str, value: object, multiple: int = 1, least: int = 1) -> tuple[int, int]:
    """Return the side or [height, width] in the config key `key` as height and width."""
    sides = list(value) if isinstance(value, Sequence) else [value, value]
    valid = [side for side in sides if isinstance(side, int) and side >= least and side % multiple == 0]
    if not len(sides) == len(valid) == 2:
        side = "a number of pixels" if multiple == 1 else f"a multiple of {multiple} from {least} up"
        raise UserError(f"{key}={value} must be {side}, or two of them as [height,width].")
    return valid[0], valid[1]


def import_extra(module: str, extra: str, purpose: str) -> ModuleType:
    """Import an optional dependency, or say which extra brings it."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise UserError(f"{purpose} needs the '{extra}' extra ({error}). {install_advice(extra)}") from error


def install_advice(extra: str) -> str:
    """Say how to add an extra, or several as `a,b`, also where taskzoo came from a wheel or a git URL."""
    advice = f"In the taskzoo checkout, run: pip install '.[{extra}]'"
    try:
        requirements = [line.partition(";") for line in metadata.requires("taskzoo") or ()]
    except metadata.PackageNotFoundError:
        return advice
    wanted = [f'"{name}"' for name in extra.split(",")]
    packages = dict.fromkeys(
        f"'{package.strip()}'"
        for package, _, marker in requirements
        if any(each in marker for each in wanted)
    )
    return f"{advice}\nWithout a checkout, run: pip install {' '.join(packages)}" if packages else advice
