"""A released import path for the names of `taskzoo.errors`."""

from taskzoo.errors import DataError, UserError, check_at_least, check_choice

__all__ = ["DataError", "UserError", "check_at_least", "check_choice"]
