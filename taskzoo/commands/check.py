"""The `check` command."""

import logging
import math
import re
import tempfile
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import compress
from pathlib import Path
from typing import Any, NamedTuple

from torch.utils.data import DataLoader, Dataset

from taskzoo.core import pictures
from taskzoo.core.data import SPLITS, AnyData, DataModule
from taskzoo.core.data.problems import summarise
from taskzoo.core.data.seen import Seen
from taskzoo.core.data.workers import cores, start_worker
from taskzoo.core.items import Item
from taskzoo.core.seeds import derive_seed
from taskzoo.core.task import Task
from taskzoo.engine import build, idle, preparation
from taskzoo.engine.config.settings import CheckSettings
from taskzoo.engine.configure import Invocation
from taskzoo.engine.recall import split_record_of
from taskzoo.engine.run import console
from taskzoo.engine.run.folder import claimed_folder
from taskzoo.errors import DataError, UserError
from taskzoo.io.images import write_image
from taskzoo.io.kinds import some

log = logging.getLogger(__name__)

SPLIT_WORDS = {"train": "training", "val": "validation", "test": "test"}
VALUES_SHOWN = 6
MOST_PER_JOB = 32
SHEET_WIDTH = 1600


class Reading(NamedTuple):
    facts: list[tuple[str, str]]
    problem: str | None = None


@dataclass
class Split:
    """The readable items of one split, and how often each value of each fact occurs among them."""

    items: list[Item] = field(default_factory=list)
    facts: dict[str, Counter[str]] = field(default_factory=lambda: defaultdict(Counter))


class _Survey(Dataset[Reading]):
    def __init__(self, data: AnyData, items: Sequence[Item]) -> None:
        self.data = data
        self.items = items

    def __len__(self) -> int:
        return len(self.items)

    def __getitem__(self, index: int) -> Reading:
        try:
            return Reading(list(self.data.survey(self.items[index])))
        except DataError as error:
            return Reading([], str(error))


def check(invocation: Invocation[CheckSettings]) -> None:
    settings = invocation.settings
    on_error = build.build_data(settings).on_error
    data = build.build_data(settings, on_error="skip")
    with claimed_folder(settings.run_dir, settings.task.name, suffix="_check") as folder:
        if invocation.weights is not None:
            data.seen = Seen.in_record(split_record_of(invocation.weights, settings))
        obstacle = _prepare(settings, data)
        folder.write("config.yaml", settings.as_record(settings.as_config() | {"run_dir": str(folder.path)}))
    place = data.root or data.val_root or data.test_root or "bundled or built-in data"
    headline = f"task {settings.task.name} | preset {settings.preset} | checking {place}"
    console.announce(headline, copy_to=folder.path / "check.log")

    splits = _read_everything(data)
    for name, split in splits.items():
        log.info("\n%s", _summary(name, split, data))
    if "test" in splits:
        _flag_trained_tests(data, splits["test"].items)
    obstacle = obstacle or _ask_task(invocation, data)
    if settings.count and "train" in splits:
        _save_sheet(data, splits["train"].items, settings.count, folder.path / "samples.png")
    problems = data.problems
    if problems:
        _list_problems(problems, folder.path / "problems.txt")
    log.info("\nThis report: %s", folder.path / "check.log")
    _give_verdict(splits, len(problems), obstacle, on_error)


def _prepare(settings: CheckSettings, data: AnyData) -> UserError | None:
    """Find and split the data as `train` does. Returns what would stop it, if there is still data to read."""
    # The quick check's short list of problems would only repeat part of ours.
    quick_check = logging.getLogger(DataModule.__module__)
    quick_check.disabled = True
    try:
        data.prepare_training()
        idle.check_data(settings, data)
        idle.check_learnt(settings, data.describe())
    except UserError as obstacle:
        if not data.items:
            items = _found_again(data)
            data.listing = replace(data.listing, items=items, seen=data.seen)
        return obstacle
    finally:
        quick_check.disabled = False
    return None


def _ask_task(invocation: Invocation[CheckSettings], data: AnyData) -> UserError | None:
    """Let the task judge the data and the user's keys, as in `train`. Return what would stop it."""
    settings = invocation.settings
    # Building a task takes time, and may download its networks.
    has_keys = any(key.startswith(("task.", "model.")) for key in settings.given)
    with tempfile.TemporaryDirectory() as scratch:
        try:
            settings.task.subclass_of(Task).review(settings.task.arguments, data)
            if not has_keys:
                return None
            task, model = preparation.learn_from_data(settings, data, Path(scratch), invocation.weights)
        except UserError as error:  # this machine need not have the task's files
            log.warning("The data was not compared with the task's files. %s", error)
            return None
        try:
            idle.check_task(settings, build.build_task(task, model, settings.seed))
        except UserError as obstacle:
            return obstacle
    return None


def _found_again(data: AnyData) -> dict[str, list[Item]]:
    """List the data without dividing it. The first listing has said what it guessed and passed over."""
    logging.disable(logging.WARNING)
    try:
        return {name: data.usable(items) for name, items in data.find().items()}
    finally:
        logging.disable(logging.NOTSET)


def _read_everything(data: AnyData) -> dict[str, Split]:
    splits = {name: Split() for name in SPLITS if data.items.get(name)}
    # Training may list a sample several times, to give it more weight.
    distinct = {name: {id(item): item for item in data.items[name]}.values() for name in splits}
    jobs = [(split, item) for name, split in splits.items() for item in distinct[name]]
    for (split, item), reading in zip(jobs, _readings(data, [item for _, item in jobs]), strict=True):
        if reading.problem is not None:
            data.report(DataError(reading.problem))
            continue
        split.items.append(item)
        for fact, value in reading.facts:
            split.facts[fact][value] += 1
    return splits


def _readings(data: AnyData, items: Sequence[Item]) -> Iterator[Reading]:
    workers = min(data.num_workers if isinstance(data.num_workers, int) else cores(), len(items))
    per_job = max(1, min(MOST_PER_JOB, len(items) // (8 * max(1, workers))))
    loader: DataLoader[Any] = DataLoader(
        _Survey(data, items), per_job, num_workers=workers, collate_fn=list, worker_init_fn=start_worker
    )
    progress = console.Progress(len(items), "sample")
    try:
        for readings in loader:
            progress.advance(len(readings))
            yield from readings
    finally:
        progress.close()


def _summary(name: str, split: Split, data: AnyData) -> str:
    sources = len({item.source for item in split.items})
    heading = f"{SPLIT_WORDS[name].capitalize()}: {len(split.items):,} sample(s)"
    if sources != len(split.items):
        heading += f" from {sources:,} source(s)"
    if name == "val" and data.already_trained:
        heading += f", without {data.already_trained:,} that are trained on"
    if name == "val" and data.held_out:
        key = f"data.fold={data.fold}" if data.folds else f"data.val_fraction={data.val_fraction}"
        heading += f", held out by {key}"
    width = max(map(len, split.facts), default=0)
    return "\n".join(
        [heading, *(f"  {fact:{width}}  {_values(counts)}" for fact, counts in split.facts.items())]
    )


def _values(counts: Counter[str]) -> str:
    """List the commonest values. Of many, also give the extremes, since that is where mistakes show."""
    ranked = counts.most_common()
    shown = [f"{value} ({count:,})" for value, count in ranked]
    if len(ranked) <= VALUES_SHOWN:
        return ", ".join(shown)
    extremes = f"rarest {shown[-1]}"
    if all(re.fullmatch(r"\d+ x \d+", value) for value in counts):
        by_area = sorted(counts, key=lambda size: math.prod(map(int, size.split(" x "))))
        extremes = f"from {by_area[0]} to {by_area[-1]}"
    return f"{some(shown)}; {extremes}"


def _flag_trained_tests(data: AnyData, items: Sequence[Item]) -> None:
    if trained := [item.name for item in compress(items, data.listing.seen.are_trained(data.digests(items)))]:
        heading = (
            f"{len(trained):,} test sample(s) are trained on under other names, so eval will leave them out:"
        )
        log.info("")
        log.warning("%s", "\n  ".join([heading, *trained]))


def _save_sheet(data: AnyData, items: Sequence[Item], count: int, path: Path) -> None:
    """With fewer items than `count`, each appears several times, augmented differently."""
    drawings = []
    for index in range(count if items else 0):
        item = items[index * len(items) // count]
        try:
            drawing = data.draw(data.load(item, derive_seed(data.seed, "check", index), train=True))
        except DataError as problem:
            data.report(problem)
            continue
        if drawing is not None:
            fitted = pictures.fit(drawing, most=SHEET_WIDTH // 2)
            drawings.append(
                pictures.captioned(fitted, item.name[-(fitted.shape[2] // pictures.LETTER_WIDTH) :])
            )
    if drawings:
        columns = SHEET_WIDTH // max(drawing.shape[2] for drawing in drawings)
        write_image(path, pictures.grid(drawings, min(columns, math.ceil(math.sqrt(len(drawings))))))
        log.info("\nAugmented training samples: %s", path)


def _list_problems(problems: Sequence[str], path: Path) -> None:
    path.write_text("\n".join(problems) + "\n", encoding="utf-8", errors="backslashreplace")
    log.info("\n%s", "\n".join([f"{len(problems):,} problem(s):", *summarise(problems)]))
    log.info("Each in full: %s", path)


def _give_verdict(
    splits: Mapping[str, Split], problems: int, obstacle: UserError | None, on_error: str
) -> None:
    if obstacle is not None:
        raise UserError(f"Training would stop. {obstacle}")
    for name in ("train", "val"):
        if not splits[name].items:
            raise UserError(f"Training would stop: no {SPLIT_WORDS[name]} sample can be read.")
    if problems and on_error == "stop":
        raise UserError(
            f"Training would stop on the {problems:,} problem(s) above. "
            "Mend them, or leave these files out with data.on_error=skip."
        )
    log.info("Training would skip these and go on." if problems else "No problems found.")
