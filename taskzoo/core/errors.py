"""The public names of `taskzoo.errors`, for users' own code."""

from taskzoo.errors import DataError, UserError, check_at_least, check_choice

__all__ = ["DataError", "UserError", "check_at_least", "check_choice"]
