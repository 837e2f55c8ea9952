"""Errors that are the user's to fix. Commands print them without a traceback."""

import difflib
import importlib
from collections.abc import Iterable
from types import ModuleType


class UserError(ValueError):
    """A mistake in a key, path or file. The message names it, the cause and the fix."""


class DataError(UserError):
    """One bad sample or file, which `data.on_error=skip` may leave out."""


def suggestion(word: str, options: Iterable[str]) -> str:
    """Return a sentence that offers the option nearest to `word`, or all of them if none is near."""
    known = sorted(options)
    nearest = difflib.get_close_matches(word, known, n=1)
    return f"Did you mean {nearest[0]}?" if nearest else f"Choose from: {', '.join(known)}."


def check_choice(key: str, value: object, options: Iterable[object]) -> None:
    """Refuse a `value` of the config key `key` that is not among `options`."""
    known = list(options)
    if value not in known:
        raise UserError(f"{key}={value} is not an option. {suggestion(str(value), map(str, known))}")


def check_at_least(key: str, value: float, least: float = 1) -> None:
    """Refuse a `value` of the config key `key` that is below `least`."""
    if not value >= least:
        raise UserError(f"{key}={value} is too small: it must be at least {least}.")


def import_extra(module: str, extra: str, purpose: str) -> ModuleType:
    """Import an optional dependency, or say which extra brings it."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise UserError(
            f"{purpose} needs the '{extra}' extra ({error}). "
            f"In the taskzoo checkout, run: pip install '.[{extra}]'"
        ) from error
