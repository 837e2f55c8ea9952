"""Lets the tests see libraries' deprecations, which the commands keep from users."""

import warnings

OURS = r"(taskzoo|benchmarks)\."
#: Libraries' complaints about each other, by the start of their text.
NOT_OURS = (r"`isinstance\(treespec, LeafSpec\)`",)


def watch_deprecations():
    """One that points at our code is an error. Any other is printed, which fails the contract suite's first run."""
    for category in (DeprecationWarning, FutureWarning):
        warnings.filterwarnings("default", category=category)
        warnings.filterwarnings("error", category=category, module=OURS)
    warnings.filterwarnings("ignore", module="wandb_workspaces|diffusers")  # their use of pydantic and NumPy
    warnings.filterwarnings("ignore", message="|".join(NOT_OURS))
