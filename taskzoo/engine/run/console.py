"""What the user reads: log lines, tables and progress."""

import logging
import math
import os
import sys
import time
import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path

from tqdm import tqdm

log = logging.getLogger("taskzoo")

#: Their warnings are about our use of them, so users can do nothing about them.
LIBRARIES = "torch|deepspeed|wandb|hydra|optuna|transformers|huggingface|onnx|lpips|peft|copyreg|importlib"
#: Lightning's warnings may concern a user's own callback, and are shown. These are about the engine's choices.
LIGHTNING_NOISE = (
    "GPU available but not used",
    "The '.*_dataloader' does not have many workers",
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
PLAIN_LINE_SECONDS = 10


def debugging() -> bool:
    return os.environ.get("TASKZOO_DEBUG", "") not in ("", "0")


class _Console(logging.Handler):
    """Holds lines back until `announce`, so that a command's first line says what will run."""

    def __init__(self) -> None:
        super().__init__()
        self.held: list[logging.LogRecord] | None = []
        self.file: Path | None = None

    def emit(self, record: logging.LogRecord) -> None:
        if self.held is not None:
            self.held.append(record)
            self.status(record.getMessage().partition("\n")[0])
            return
        prefix = {logging.WARNING: "Warning: ", logging.ERROR: "Error: "}.get(record.levelno, "")
        text = prefix + record.getMessage()
        try:
            if not getattr(record, "file_only", False):
                stream = sys.stderr if record.levelno >= logging.ERROR else sys.stdout
                tqdm.write(text, file=stream)
                stream.flush()
            if self.file is not None:
                with self.file.open("a", encoding="utf-8", errors="backslashreplace") as file:
                    file.write(f"{time.strftime('%Y-%m-%d %H:%M:%S')} {text}\n")
        except OSError:  # a closed pipe or a full disk must not end a run from here
            pass

    def status(self, text: str) -> None:
        if sys.stderr.isatty():
            print(
                f"\r\x1b[K{text[: max(20, os.get_terminal_size(2).columns - 1)]}",
                end="",
                file=sys.stderr,
                flush=True,
            )


_console = _Console()


def start() -> None:
    """Route our log to the terminal, and silence the libraries'."""
    log.addHandler(_console)
    log.setLevel(logging.INFO)
    log.propagate = False
    for stream in (sys.stdout, sys.stderr):
        if hasattr(stream, "reconfigure"):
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


def number(value: object) -> str:
    """Four significant digits, and three decimals from 1 up, as papers print their scores."""
    if not isinstance(value, float):
        return "" if value is None else str(value)
    return f"{value:.3f}" if not math.isfinite(value) or 1 <= abs(value) < 1e6 else f"{value:#.4g}"


def count(value: int) -> str:
    return f"{value / 1e6:.2f} M" if value >= 100_000 else f"{value:,}"


def table(header: Sequence[str], rows: Sequence[Sequence[object]]) -> str:
    cells = [list(header), *([number(value) for value in row] for row in rows)]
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
