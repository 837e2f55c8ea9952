"""What all commands share: options, help, and errors without tracebacks. Imports no torch."""

import argparse
import logging
import os
import pkgutil
import signal
import sys
import textwrap
import traceback
from collections.abc import Callable
from pathlib import Path

import yaml

from taskzoo import __version__
from taskzoo.engine import console
from taskzoo.engine.config import tree
from taskzoo.engine.config.request import Request
from taskzoo.engine.config.settings import configure
from taskzoo.engine.failures import Interrupted, explain
from taskzoo.engine.processes import end_with_parent

log = logging.getLogger(__name__)

Action = Callable[[Request], None]


def _parser(name: str, sweeps: bool) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        f"taskzoo-{name}", usage="%(prog)s [key=value ...] [options]", add_help=False, allow_abbrev=False
    )
    parser.add_argument("overrides", nargs="*", help=argparse.SUPPRESS)
    parser.add_argument("-h", "--help", action="store_true", help="show this help")
    if sweeps:
        parser.add_argument("-m", "--multirun", action="store_true", help="sweep over comma-separated values")
    parser.add_argument(
        "-c", "--cfg", nargs="?", const="job", choices=["job"], help="print every key and stop"
    )
    parser.add_argument(
        "--resolve", action="store_true", help=argparse.SUPPRESS
    )  # Hydra's; --cfg always does
    parser.add_argument(
        "--config-dir", "-cd", action="append", default=[], metavar="DIR", help="add your own config options"
    )
    parser.add_argument("--version", action="version", version=f"taskzoo {__version__}")
    return parser


def _help(parser: argparse.ArgumentParser, about: str, config_dirs: list[str]) -> str:
    folders = [Path(folder).expanduser() for folder in config_dirs]
    groups = [
        textwrap.fill(
            ", ".join(tree.options(group, folders)),
            100,
            initial_indent=f"  {group + '=':13}",
            subsequent_indent=" " * 15,
        )
        for group in tree.GROUPS
        if group != "data"
    ]
    return "\n".join([about.strip(), "", "choices:", *groups, "", parser.format_help()])


def _interrupt(number: int, _frame: object) -> None:
    raise Interrupted(number)


def run_command(name: str, about: str | None, action: Action, sweep: Action | None = None) -> None:
    """Parse the command line, run `action` on it, and exit with the right status."""
    parser = _parser(name, sweep is not None)
    options = parser.parse_intermixed_args()
    if options.help:
        print(_help(parser, about or "", options.config_dir))
        return
    console.start()
    end_with_parent()
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, _interrupt)
    try:
        sweeping = sweep is not None and options.multirun
        request = Request.of(name, options.overrides, options.config_dir, sweep=sweeping)
        if options.cfg:
            print(yaml.safe_dump(configure(request)[0], sort_keys=False, allow_unicode=True), end="")
        else:
            (sweep if sweep and sweeping else action)(request)
        console.announce()
    except Interrupted as stop:
        _leave(stop.code)
    except Exception as error:
        console.announce()
        message = None if console.debugging() else explain(error)
        log.error("%s", message or traceback.format_exc())
        _leave(1)


def run_configured(name: str, about: str | None, function: str) -> None:
    """Run `module:function` on the request, its config and its weights. Typos are answered before the import."""

    def action(request: Request) -> None:
        config, weights = configure(request)
        pkgutil.resolve_name(function)(request, config, weights)

    run_command(name, about, action)


def _leave(code: object) -> None:
    distributed = sys.modules.get("torch.distributed")
    if distributed is None or not distributed.is_initialized():
        raise SystemExit(code)
    # With its peers gone, a process group's destructors can hang, or abort with another status.
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(code if isinstance(code, int) else 1)
