"""The flags that Hydra answers itself: `--info`, `--cfg hydra` and tab completion."""

import os
import re
from collections.abc import Sequence

from taskzoo.engine.config import tree
from taskzoo.engine.config.hydra_session import run_hydra_main, search_path
from taskzoo.engine.config.request import Request

CONFIG_DIR = re.compile(r"\s(?:--config-dir|-cd)[= ]\s*(\S+)(?=\s)")


def show(request: Request, flags: Sequence[str]) -> None:
    """Hydra describes the files that the chosen options bring in. `--cfg` alone shows the values of a run."""
    choices = tree.as_overrides(tree.typed_choices(request))
    own = [each.text for each in request.overrides if each.key.startswith("hydra")]
    run_hydra_main(print, request.command, [*choices, *own, search_path(request.config_dirs), *flags])


def complete(command: str, words: Sequence[str]) -> None:
    """Hydra reads the unfinished line from the environment, and cannot read its flags."""
    line = os.environ.get("COMP_LINE", "")
    folders = [f"--config-dir={folder}" for folder in CONFIG_DIR.findall(line)[:1]]
    if line:
        os.environ["COMP_LINE"] = CONFIG_DIR.sub("", line)
    run_hydra_main(print, command, [*words, *folders, "--shell-completion"])
