"""Set finished runs, evaluations or sweeps side by side.

examples:
  taskzoo-compare runs=[runs/sr/A,runs/sr/B] output=report   the first is the reference
  taskzoo-compare runs/sweeps/SWEEP output=report            folders may also be named bare, as in runs/sr/*

keys:
  runs       folders of runs, evaluations or sweeps
  output     where summary.csv, differences.csv, comparison.png and report.html go
  metric     the score to compare (default: the first run's checkpoint.monitor)
  worst      how many of the worst samples to draw (default 4); that needs the weights and the data
  overwrite  true replaces an earlier comparison in that folder
"""

import argparse
import os
from pathlib import Path

from taskzoo.cli.command import run_safely
from taskzoo.cli.stopping import StopAtSignal
from taskzoo.errors import UserError, check_choice, check_local, suggestion

KEYS = ("runs", "output", "metric", "worst", "overwrite")
MOST_WORST = 100


def main() -> None:
    run_safely(_run)


def _run(stop: StopAtSignal) -> int:
    from taskzoo import __version__
    from taskzoo.cli.arguments import exit_status

    parser = argparse.ArgumentParser(
        "taskzoo-compare",
        usage="%(prog)s [folder ...] [key=value ...] [options]",
        description=__doc__,
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=False,
    )
    parser.add_argument("words", nargs="*", help=argparse.SUPPRESS)
    parser.add_argument(
        "--config-dir",
        "-cd",
        action="append",
        default=[],
        metavar="DIR",
        help="where the runs' own classes are",
    )
    parser.add_argument("--version", action="version", version=f"taskzoo {__version__}")
    options = parser.parse_intermixed_args()
    return exit_status(lambda: _compare(options.words, options.config_dir, stop))


def _compare(words: list[str], config_dirs: list[str], stop: StopAtSignal) -> None:
    folders: list[str] = []
    keys = {"worst": "4", "overwrite": "false"}
    for word in words:
        key, equals, value = word.partition("=")
        if key == "runs" and equals:
            folders += split_list(value)
        elif key in KEYS and equals:
            keys[key] = value
        elif equals and not _exists(word) and os.sep not in key:
            raise UserError(f"{key} is not a key of compare. {suggestion(key, KEYS)}")
        else:
            folders.append(word)
    if not folders:
        raise UserError("No run was given. Add runs=[A,B].")
    if not keys.get("output"):
        raise UserError("No output folder was given. Add output=DIR.")
    check_local("output", keys["output"])
    for folder in folders:
        check_local("runs", folder)
    if not (keys["worst"].isdecimal() and int(keys["worst"]) <= MOST_WORST):
        raise UserError(f"worst={keys['worst']} must be a count from 0 to {MOST_WORST}.")
    check_choice("overwrite", keys["overwrite"].lower(), ("true", "false"))

    # Imported here, so that a typo is answered before torch is loaded.
    from taskzoo.commands.compare.command import compare

    stop.begin_work()
    compare(
        [Path(folder).expanduser() for folder in folders],
        Path(keys["output"]).expanduser(),
        keys.get("metric"),
        int(keys["worst"]),
        keys["overwrite"].lower() == "true",
        [Path(folder) for folder in config_dirs],
    )


def split_list(text: str) -> list[str]:
    """Read `[a,b]` as paths. A comma belongs to a name where that folder exists, as in a sweep's `0_lr=1,seed=2`."""
    if _exists(text):
        return [text]
    parts = (text[1:-1] if text.startswith("[") and text.endswith("]") else text).split(",")
    paths = []
    while parts:
        names = [",".join(parts[:end]).strip().strip("'\"") for end in range(1, len(parts) + 1)]
        taken = max((end for end, name in enumerate(names) if _exists(name)), default=0)
        paths.append(names[taken])
        del parts[: taken + 1]
    return [path for path in paths if path]


def _exists(path: str) -> bool:
    return os.path.exists(os.path.expanduser(path))


if __name__ == "__main__":
    main()
