"""The public names of `taskzoo.errors`, for users' own code."""

from taskzoo.errors import DataError, UserError

__all__ = ["DataError", "UserError"]
