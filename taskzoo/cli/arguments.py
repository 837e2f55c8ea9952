"""What all commands share: options, help, and errors without tracebacks. Imports no torch."""

import argparse
import logging
import pkgutil
import sys
import textwrap
import traceback
from collections.abc import Callable
from pathlib import Path

import yaml

from taskzoo import __version__
from taskzoo.cli import hydra_flags
from taskzoo.cli.key_flags import with_flags_as_overrides
from taskzoo.cli.stopping import StopAtSignal
from taskzoo.engine.config import tree
from taskzoo.engine.config.nested import contains, map_text, select
from taskzoo.engine.config.request import Request
from taskzoo.engine.configure import configure
from taskzoo.engine.distributed.processes import end_with_parent
from taskzoo.engine.distributed.slurm import refuse_unworkable_job
from taskzoo.engine.run import console
from taskzoo.engine.run.failures import explain
from taskzoo.engine.spinning import limit_spinning
from taskzoo.errors import UserError, suggestion
from taskzoo.io.urls import without_known_secrets

log = logging.getLogger(__name__)


def _parser(name: str, sweeps: bool) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        f"taskzoo-{name}", usage="%(prog)s [key=value ...] [options]", add_help=False, allow_abbrev=False
    )
    parser.add_argument("overrides", nargs="*", help=argparse.SUPPRESS)
    parser.add_argument("-h", "--help", action="store_true", help="show this help")
    if sweeps:
        parser.add_argument("-m", "--multirun", action="store_true", help="sweep over comma-separated values")
    parser.add_argument(
        "-c",
        "--cfg",
        nargs="?",
        const="job",
        choices=["job", "hydra", "all"],
        help="print every key and stop",
    )
    parser.add_argument("-p", "--package", metavar="KEY", help="with --cfg, print only this part")
    # Hydra's flag, which --cfg here always acts on.
    parser.add_argument("--resolve", action="store_true", help=argparse.SUPPRESS)
    parser.add_argument("-i", "--info", nargs="?", const="all", help="print which files make up the config")
    parser.add_argument(
        "-sc",
        "--shell-completion",
        action="store_true",
        help="install=bash prints the script for tab completion",
    )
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


def run_arguments(name: str, about: str, function: str, sweep: str | None, stop: StopAtSignal) -> int:
    """Do what the command line asks for, and return the exit status."""
    parser = _parser(name, sweep is not None)
    options = parser.parse_intermixed_args(with_flags_as_overrides(sys.argv[1:]))
    if options.help:
        print(_help(parser, about, options.config_dir))
        return 0
    return exit_status(
        lambda: _dispatch(name, options, function, sweep if sweep and options.multirun else None, stop)
    )


def exit_status(work: Callable[[], None]) -> int:
    """Do `work`, and report a user's mistake in it without a traceback."""
    console.start()
    end_with_parent()
    try:
        work()
    except Exception as error:
        console.announce()
        message = None if console.debugging() else explain(error)
        log.error("%s", message or traceback.format_exc())
        return 1
    console.announce()
    return 0


def _dispatch(
    name: str, options: argparse.Namespace, function: str, sweep: str | None, stop: StopAtSignal
) -> None:
    if options.shell_completion:
        hydra_flags.complete(name, options.overrides)
        return
    limit_spinning()
    request = Request.of(name, options.overrides, options.config_dir, sweep=sweep is not None)
    if options.info or options.cfg in ("hydra", "all"):
        hydra_flags.show(request, ["--info", options.info] if options.info else ["--cfg", options.cfg])
    elif options.cfg:
        config = configure(request).settings.as_config()
        if options.package and not contains(config, options.package):
            raise UserError(
                f"--package: {options.package} is not a key. {suggestion(options.package, config)}"
            )
        shown = select(config, options.package) if options.package else config
        shown = map_text(shown, without_known_secrets)
        print(yaml.safe_dump(shown, sort_keys=False, allow_unicode=True), end="")
    elif sweep:
        run_sweep = pkgutil.resolve_name(sweep)
        stop.begin_work()
        run_sweep(request)
    else:
        refuse_unworkable_job(request)
        invocation = configure(request)
        sys.argv[1:] = map(without_known_secrets, sys.argv[1:])  # which loggers record, and other ranks get
        run = pkgutil.resolve_name(function)
        stop.begin_work()
        with invocation.hydra_runtime():
            run(invocation)
