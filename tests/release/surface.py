"""Describes how something is called, in a form that can be kept in a file."""

import inspect


def arguments_of(offered):
    """Return each argument as `name` or `name=default`, or None for what is not called with any."""
    if not callable(offered) or (isinstance(offered, type) and issubclass(offered, Exception)):
        return None
    is_plain_class = isinstance(offered, type) and not issubclass(offered, tuple)
    parameters = inspect.signature(offered.__init__ if is_plain_class else offered).parameters.values()
    return [
        each.name if each.default is each.empty else f"{each.name}={each.default!r}"
        for each in parameters
        if each.name != "self" and each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD)
    ]
