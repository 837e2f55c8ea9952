"""What the user reads: log lines, tables and progress."""

import contextlib
import errno
import logging
import math
import os
import re
import sys
import time
import warnings
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import TextIO

from tqdm import tqdm

from taskzoo.io.urls import as_named, without_secrets

log = logging.getLogger("taskzoo")

#: Their warnings are about our use of them, so users can do nothing about them.
LIBRARIES = "torch|deepspeed|wandb|hydra|optuna|transformers|huggingface|onnx|lpips|peft|copyreg|importlib"
#: Lightning's warnings may concern a user's own callback, and are shown. These are about the engine's choices.
LIGHTNING_NOISE = (
    "GPU available but not used",
    "The '.*_dataloader' does not have many workers",
    "Consider setting `persistent_workers=True`",
    "The number of training batches .* is smaller than the logging interval",
    r"Found \d+ module\(s\) in eval mode",
    "It is recommended to use `self.log\\('(val|test)/",
    "Checkpoint directory .* exists and is not empty",
    "SWA is currently only supported every epoch",
    "The `srun` command is available",
    "Starting from v1.9.0, `tensorboardX`",
    "predict returned None",
    "You have overridden `transfer_batch_to_device` in `LightningModule`",
)
#: Without these, the libraries report their use or their errors to their makers. A user's own value stays.
NO_TELEMETRY = {
    "ORT_DISABLE_TELEMETRY": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "WANDB_ERROR_REPORTING": "false",
}
PLAIN_LINE_SECONDS = 10
#: Names a file for the log from a command's first line on, so that a sweep's job leaves its start-up error there.
LOG_VARIABLE = "TASKZOO_JOB_LOG"
ERROR_PREFIX = "Error: "


def debugging() -> bool:
    return os.environ.get("TASKZOO_DEBUG", "") not in ("", "0")


def _shown(record: logging.LogRecord) -> str:
    return without_secrets(as_named(record.getMessage()))


class _Console(logging.Handler):
    """Holds lines back until `announce`, so that a command's first line says what will run."""

    def __init__(self) -> None:
        super().__init__()
        self.held: list[logging.LogRecord] | None = []
        self.file: Path | None = None

    def emit(self, record: logging.LogRecord) -> None:
        if self.held is not None:
            self.held.append(record)
            self.status(_shown(record).partition("\n")[0])
            return
        prefix = {logging.WARNING: "Warning: ", logging.ERROR: ERROR_PREFIX}.get(record.levelno, "")
        text = prefix + _shown(record)
        if not getattr(record, "file_only", False):
            stream = sys.stderr if record.levelno >= logging.ERROR else sys.stdout
            with _unless_gone(stream):
                tqdm.write(text, file=stream)
                stream.flush()
        if self.file is not None:
            # A full disk must not end a run from here.
            with (
                contextlib.suppress(OSError),
                self.file.open("a", encoding="utf-8", errors="backslashreplace") as file,
            ):
                file.write(f"{time.strftime('%Y-%m-%d %H:%M:%S')} {text}\n")

    def status(self, text: str) -> None:
        if sys.stderr.isatty():
            with _unless_gone(sys.stderr):
                width = max(20, os.get_terminal_size(2).columns - 1)
                print(f"\r\x1b[K{text[:width]}", end="", file=sys.stderr, flush=True)


@contextlib.contextmanager
def _unless_gone(stream: TextIO) -> Iterator[None]:
    """Once a pipe or terminal has gone, send its stream nowhere, so that no later print or flush fails."""
    try:
        yield
    except OSError as error:
        if error.errno in (errno.EPIPE, errno.EIO, errno.EBADF):
            os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())


_console = _Console()


def start() -> None:
    """Route our log to the terminal, and silence the libraries. Call it before importing them."""
    for name, value in NO_TELEMETRY.items():
        os.environ.setdefault(name, value)
    log.addHandler(_console)
    log.setLevel(logging.INFO)
    log.propagate = False
    if file := os.environ.pop(LOG_VARIABLE, None):
        _console.file = Path(file)
    for name in ("stdout", "stderr"):
        if getattr(sys, name) is None:  # it was closed, and the next file opened would get its descriptor
            setattr(sys, name, open(os.devnull, "w"))  # noqa: SIM115
        if hasattr(stream := getattr(sys, name), "reconfigure"):
            stream.reconfigure(errors="backslashreplace")
    if not debugging():
        for name, value in (("TORCH_CPP_LOG_LEVEL", "ERROR"), ("HF_HUB_VERBOSITY", "error")):
            os.environ.setdefault(name, value)
        # Appended, so that PYTHONWARNINGS and the tests' filters come first.
        warnings.filterwarnings("ignore", module=f"({LIBRARIES}).*", append=True)
        warnings.filterwarnings(
            "ignore", category=FutureWarning, module="(pytorch_)?lightning.*", append=True
        )
        warnings.filterwarnings("ignore", message="|".join(LIGHTNING_NOISE), append=True)


def silence_libraries() -> None:
    """Call after importing them, since they set their own levels."""
    if not debugging():
        for name in (
            "pytorch_lightning",
            "lightning_fabric",
            "lightning",
            "DeepSpeed",
            "torch.onnx",
            "torch._dynamo",
            "torch.utils.cpp_extension",
            "torch._inductor",
        ):
            logging.getLogger(name).setLevel(logging.ERROR)
        for name in ("callbacks", "profilers"):  # what these print, the user has asked for
            logging.getLogger(f"pytorch_lightning.{name}").setLevel(logging.INFO)


def only_errors() -> None:
    """For every rank but the first."""
    _console.held = None
    _console.setLevel(logging.ERROR)


def announce(headline: str | None = None, copy_to: Path | None = None) -> None:
    """Print the first line, and then whatever was logged before it."""
    held = _console.held
    _console.held = None
    _console.file = copy_to or _console.file
    if held:
        _console.status("")
    if headline:
        log.info("%s", headline)
    for record in held or ():
        _console.emit(record)


def last_error(file: Path, start: int) -> str | None:
    """Return the last error that a log file has after the byte `start`."""
    text = file.read_bytes()[start:].decode(errors="replace") if file.exists() else ""
    records = re.split(r"^[\d-]{10} [\d:]{8} ", text, flags=re.MULTILINE)
    errors = [each.removeprefix(ERROR_PREFIX).strip() for each in records if each.startswith(ERROR_PREFIX)]
    return errors[-1] if errors else None


def printable(text: str) -> str:
    """Spell out the line breaks and control characters in a user's name for something."""
    return "".join(letter if letter.isprintable() else repr(letter)[1:-1] for letter in text)


def number(value: object) -> str:
    """Four significant digits, and three decimals from 1 up, as papers print their scores."""
    if not isinstance(value, float):
        return "" if value is None else printable(str(value))
    return f"{value:.3f}" if not math.isfinite(value) or 1 <= abs(value) < 1e6 else f"{value:#.4g}"


def count(value: int) -> str:
    return f"{value / 1e6:.2f} M" if value >= 100_000 else f"{value:,}"


def table(header: Sequence[str], rows: Sequence[Sequence[object]]) -> str:
    cells = [list(map(printable, header)), *([number(value) for value in row] for row in rows)]
    widths = [max(len(row[column]) for row in cells) for column in range(len(header))]
    lines = (
        "  ".join(
            cell.rjust(width) if index else cell.ljust(width)
            for index, (cell, width) in enumerate(zip(row, widths, strict=True))
        )
        for row in cells
    )
    return "\n".join(f"  {line}".rstrip() for line in lines)


def score_table(columns: Mapping[str, Mapping[str, float]]) -> str:
    """One row per metric and one column per non-empty set of scores."""
    columns = {title: scores for title, scores in columns.items() if scores}
    metrics = list(dict.fromkeys(name for scores in columns.values() for name in scores))
    if sum(name.startswith("loss_") for name in metrics) == 1:  # the same number as the loss
        metrics = [name for name in metrics if not name.startswith("loss_")]
    return table(
        ["", *columns], [[name, *(scores.get(name) for scores in columns.values())] for name in metrics]
    )


class Progress:
    """A bar on a terminal, and a plain line now and then elsewhere."""

    def __init__(self, total: int, unit: str, done: int = 0, shown: bool = True) -> None:
        self.total = total
        self.unit = unit
        self.first = done
        self.done = done
        self.shown = shown
        self.started = self.printed = time.monotonic()
        on_terminal = shown and sys.stdout.isatty()
        self.bar = (
            tqdm(total=total, initial=done, unit=unit, file=sys.stdout, dynamic_ncols=True, leave=False)
            if on_terminal
            else None
        )

    def advance(self, amount: int = 1, note: str = "") -> None:
        self.done = min(self.total, self.done + amount)
        if self.bar is not None:
            self.bar.set_postfix_str(note, refresh=False)
            self.bar.update(self.done - self.bar.n)
        now = time.monotonic()
        # Lines come less often as a run grows long.
        interval = min(300, max(PLAIN_LINE_SECONDS, (now - self.started) / 30))
        if self.shown and (now - self.printed >= interval or self.done == self.total):
            self.printed = now
            left = (self.total - self.done) * (now - self.started) / max(1, self.done - self.first)
            parts = (f"{self.unit} {self.done}/{self.total}", note, f"{tqdm.format_interval(left)} left")
            log.info("%s", "  ".join(filter(None, parts)), extra={"file_only": self.bar is not None})

    def close(self) -> None:
        if self.bar is not None:
            self.bar.close()
