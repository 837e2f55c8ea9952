"""The `predict` command."""

import contextlib
import hashlib
import logging
import os
from collections.abc import Container
from dataclasses import asdict, fields
from functools import partial
from pathlib import Path
from typing import Any

import torch
from pytorch_lightning import Callback, LightningModule, Trainer

from taskzoo.core.data import AnyData
from taskzoo.core.data.workers import cores_per_rank
from taskzoo.core.distributed import gather_objects
from taskzoo.core.outputs import OutputFolder, PredictOptions, Writer
from taskzoo.core.pipeline import WriteQueue, Written
from taskzoo.core.task import AnyTask
from taskzoo.engine import build, idle
from taskzoo.engine.callbacks.users import build_callbacks, plan_callbacks
from taskzoo.engine.checkpoint.weights import Weights
from taskzoo.engine.config.layers import LOADER_KEYS
from taskzoo.engine.config.nested import leaves
from taskzoo.engine.config.settings import PredictSettings
from taskzoo.engine.configure import Invocation
from taskzoo.engine.distributed.cluster import Cluster
from taskzoo.engine.distributed.listing import list_once
from taskzoo.engine.fast.inference import Trial, asked_paths, first_steps
from taskzoo.engine.fast.predictor import Predictor
from taskzoo.engine.plan import plan_monitor
from taskzoo.engine.run import console
from taskzoo.engine.run.failures import Interrupted
from taskzoo.engine.run.journal import Journal
from taskzoo.engine.run.journal_parts import Step
from taskzoo.engine.run.journal_review import Earlier
from taskzoo.engine.trainer import inference_trainer
from taskzoo.errors import UserError, check_local
from taskzoo.io import mirrors
from taskzoo.io.files import OUTPUT_MARKER
from taskzoo.io.kinds import some
from taskzoo.io.urls import is_url

log = logging.getLogger(__name__)

MAX_WRITER_THREADS = 8
#: Why each of `PredictOptions` may have no effect.
IDLE_OPTIONS = {
    "frames": "No input is a video.",
    "frame_step": "No input is a video.",
    "overlay": "This task draws no overlays.",
    "output_format": "No image is written whose format can be chosen.",
    "video_quality": "No video is written.",
}


class WriteOutputs(Callback):
    """Passes each step to the writer, and what that has written to the journal. `ranks` share this node's cores."""

    def __init__(
        self,
        predictor: Predictor,
        writer: Writer,
        data: AnyData,
        journal: Journal,
        earlier: Earlier,
        ranks: int = 1,
    ) -> None:
        self.predictor = predictor
        self.writer = writer
        self.journal = journal
        self.earlier = earlier
        self.steps: list[Step] = []
        self.records: dict[str, Any] = {}
        self.written: set[str] = set()  # the items' names
        videos = data.streamed
        self.queue = WriteQueue(writer, videos, self._note, min(MAX_WRITER_THREADS, cores_per_rank(ranks)))
        self._samples = {name: len(videos[name]) if name in videos else 1 for name in journal.items}
        self._unit = "frame" if videos else "output"
        writer.folder.on_claim = journal.claim

    def on_predict_start(self, trainer: Trainer, _task: LightningModule) -> None:
        done = sum(self._samples[name] for name in self.earlier.names)
        self.bar = console.Progress(sum(self._samples.values()), self._unit, done, trainer.is_global_zero)

    def _note(self, written: Written) -> None:
        self.steps.append(self.journal.add(written.names, written.files, written.records))
        self.records.update(written.records)

    def on_predict_batch_end(
        self, trainer: Trainer, _task: LightningModule, outputs: Any, batches: Any, *_: Any
    ) -> None:
        for step in self.predictor.checked(batches, outputs):
            self.queue.put(*step)
        if batches:
            self.bar.advance(sum(len(batch.name) for batch in batches) * trainer.world_size)

    def on_predict_end(self, trainer: Trainer, _task: LightningModule) -> None:
        for step in self.predictor.release():
            self.queue.put(*step)
        self.queue.wait()
        self.bar.close()
        if overflows := sum(gather_objects(self.predictor.overflows)):
            log.info("%d batch(es) overflowed in float16, and were computed again in float32.", overflows)
        ranks = [(self.earlier.steps, self.earlier.records), *gather_objects((self.steps, self.records))]
        steps = [step for rank_steps, _ in ranks for step in rank_steps]
        records = {name: record for _, rank_records in ranks for name, record in rank_records.items()}
        self.written = {name for step in steps for name in step.inputs}
        if trainer.is_global_zero and self.written:
            shared_files: list[str] = []
            with self.writer.folder.recording(shared_files):
                self.writer.finish([records[name] for name in self.journal.items if name in records])
            if removed := self.journal.finish(steps, shared_files, self.earlier):
                log.info(
                    "Removed %d result(s) for what the inputs no longer hold: %s.",
                    len(removed),
                    some(removed),
                )


def options_in(settings: PredictSettings) -> PredictOptions:
    return PredictOptions(**{each.name: getattr(settings, each.name) for each in fields(PredictOptions)})


def count_inputs(data: AnyData, names: Container[str]) -> int:
    """Count the items with these names, where the stretches of one video count as one."""
    videos = data.streamed
    items = (item for item in data.items["predict"] if item.name in names)
    return len({item.source if item.name in videos else item.name for item in items})


def _refuse_idle_options(settings: PredictSettings, data: AnyData, writer: Writer) -> None:
    has_stills = len(data.clips) < len(data.items["predict"])
    in_use = writer.options_in_use(has_stills, bool(data.clips))
    in_use |= {"frames", "frame_step"} if data.clips else set()
    idle.refuse(
        settings, {key: f"{why} Leave it out." for key, why in IDLE_OPTIONS.items() if key not in in_use}
    )


def input_path(named: str | Path) -> Path:
    check_local("input", named)
    if not (path := Path(named).expanduser()).exists():
        raise UserError(f"input: {path} does not exist. Name a file or a folder.")
    return path


def _inputs(settings: PredictSettings) -> list[Path]:
    named = settings.input if isinstance(settings.input, list) else [settings.input]
    copies: dict[Any, Path] = mirrors.local_paths(each for each in named if is_url(each))
    return [copies.get(each) or input_path(each) for each in named if each is not None]


def _output_path(settings: PredictSettings, inputs: list[Path]) -> Path:
    if settings.output is None:
        raise UserError("No output folder was given. Add output=DIR.")
    output = Path(settings.output)
    if output.is_file():
        raise UserError(f"output: {output} is a file. Name a folder.")
    for path in inputs:
        if path.resolve() == output.resolve():
            raise UserError(
                f"output: {output} is the input folder, where results would be read as inputs. Choose another."
            )
        inside = output.resolve().is_relative_to(path.resolve())
        if inside and output.is_dir() and any(output.iterdir()) and not (output / OUTPUT_MARKER).exists():
            raise UserError(
                f"output: {output} lies inside the input folder and holds files. Choose a new folder."
            )
    return output


def _deciding_settings(settings: PredictSettings, weights: Weights) -> dict[str, Any]:
    """Return all that decides the results, besides the inputs and the fast paths."""
    digest = hashlib.sha256()
    for tensor in weights.state.values():
        digest.update(tensor.flatten().contiguous().view(torch.uint8).numpy().data)
    data = settings.data.without(*LOADER_KEYS, "flip")  # only training flips
    arguments = {
        f"{component.key}.{name}": value
        for component in (settings.task, settings.model, data)
        for name, value in component.arguments.items()
    }
    # An option at its default is left out, as in the journals that were written before it existed.
    defaults = asdict(PredictOptions())
    options = {key: value for key, value in asdict(options_in(settings)).items() if value != defaults[key]}
    return {"weights": digest.hexdigest(), "seed": settings.seed} | arguments | options


def _files_of_task(settings: PredictSettings) -> list[Path]:
    """Return the files that the task's keys name, such as the direction of an edit."""
    values = (value for _, value in leaves(settings.task.arguments))
    return [Path(value) for value in values if isinstance(value, str | Path) and os.path.isfile(value)]


def _open_output(settings: PredictSettings, writer: Writer, journal: Journal) -> Earlier:
    """On rank zero: check the folder before any work is done, and say what a stopped command has left in it."""
    folder = writer.folder
    if settings.resume:
        earlier = journal.earlier(settings.overwrite)
    else:
        earlier = journal.begin_again() if settings.overwrite else Earlier()
    if changed := earlier.resized(folder.root):
        log.info(
            "Keeping %d file(s) that were changed after predict wrote them: %s.", len(changed), some(changed)
        )
    folder.is_replaceable = partial(earlier.may_replace, folder.root)
    # Listings pass over a folder with the marker, so one that holds the user's own files gets none.
    if not (folder.root.is_dir() and any(folder.root.iterdir())):
        folder.path(OUTPUT_MARKER).touch()
    for name in () if earlier.is_finished else writer.shared_files:
        folder.check(name)
    return earlier


def _trial_task(settings: PredictSettings, weights: Weights) -> AnyTask:
    """Build the task in a trial's child as `predict` has it. Its writer is given nothing."""
    task = build.load_for_inference(settings, weights)
    task.load_for("predict")
    task.data_for_inputs = build.build_data(settings)
    task.writer(OutputFolder(Path()))
    return task


def predict(invocation: Invocation[PredictSettings]) -> None:
    settings = invocation.settings
    weights = build.check_runnable(invocation.weights)
    inputs = _inputs(settings)
    output = _output_path(settings, inputs)
    options = options_in(settings)
    with Cluster(settings, invocation.request) as cluster:
        task = build.load_for_inference(settings, weights)
        paths, undecided = asked_paths(settings, task, cluster.accelerator)
        data = task.data_for_inputs = build.build_data(settings)
        data.trained_on = weights.description.split
        data.predict_options = options
        list_once(cluster, data, partial(data.prepare_predicting, inputs, settings.count))
        task.load_for("predict")
        idle.check_inference(settings, task, data)
        items = data.items["predict"]
        files = (file for item in items for file in item.files)
        folder = OutputFolder(output, settings.overwrite, files, options)
        writer = task.writer(folder)
        _refuse_idle_options(settings, data, writer)

        deciding = _deciding_settings(settings, weights)
        journal = Journal(output, deciding | paths.as_keys(), items, _files_of_task(settings))
        if undecided and (recorded := cluster.share(partial(journal.recorded, undecided))) is not None:
            journal.change(recorded)  # what that command has written is then this one's own
            if settings.resume:
                paths, undecided = paths._replace(**recorded), []
        if settings.resume:
            folder.advice = f"It is not what predict wrote for just these inputs. {folder.advice}"
        elif journal.has_stopped_before():
            folder.advice = (
                "Add resume=auto to go on with the stopped predict, or overwrite=true to begin again."
            )
        earlier = cluster.share(lambda: _open_output(settings, writer, journal))
        names = {item.name for item in items}
        total = count_inputs(data, names)
        parts = [f"task {settings.task.name}", str(weights.path), f"{total:,} to predict"]
        console.announce(" | ".join([*parts, cluster.in_words(), *paths.for_first_line()]))
        if earlier.steps:
            done = total - count_inputs(data, names - earlier.names)
            begun = count_inputs(data, earlier.names) - done
            in_part = f" whole and {begun} in part" if begun else ""
            log.info("%s has %d of them%s from an earlier predict.", output, done, in_part)
        if earlier.is_finished:
            return
        folder.is_replaceable = partial(earlier.may_replace, output)
        data.predicted = earlier.names

        if undecided and not settings.trainer.deterministic:  # a choice by the clock may differ next time
            trial = Trial(
                partial(_trial_task, settings, weights), cluster.device, settings.trial_seconds, deciding
            )
            paths = cluster.share(partial(trial.choose, task, data, cluster.world_size, paths, undecided))
        journal.change(dict.fromkeys(undecided) | paths.as_keys())
        callbacks = build_callbacks(plan_callbacks(settings.callbacks, plan_monitor(settings)))
        # The user's callbacks must not see an overflow either.
        predictor = Predictor(task, paths, checks_at_once=bool(callbacks))
        writing = WriteOutputs(predictor, writer, data, journal, earlier, len(cluster.devices))
        trainer = inference_trainer(settings, cluster, [writing, *callbacks])
        if paths.compile:  # only now, as compiled code holds for the settings that a Trainer makes
            predictor.compile_for(first_steps(data), cluster.device)
        try:
            with writing.queue:
                trainer.predict(task, datamodule=data, return_predictions=False)
        except Interrupted:
            log.info("Interrupted. To go on, repeat the command with resume=auto.")
            raise
        finally:
            with contextlib.suppress(OSError):  # a full disk has been reported
                journal.note_written()
        if skipped := count_inputs(data, names - writing.written) + len(data.problems):
            log.warning("%d bad file(s) were skipped.", skipped)
        log.info("Wrote %d result(s) to %s", count_inputs(data, writing.written - earlier.names), output)
