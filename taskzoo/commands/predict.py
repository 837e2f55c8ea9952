"""The `predict` command."""

import contextlib
import hashlib
import logging
import os
from functools import partial
from pathlib import Path
from typing import Any

import torch
from lightning_utilities.core.apply_func import apply_to_collection
from pytorch_lightning import Callback, LightningModule, Trainer
from torch import Tensor

from taskzoo.core.distributed import gather_objects
from taskzoo.core.outputs import OutputFolder, Writer
from taskzoo.engine import build, hardware, idle
from taskzoo.engine.callbacks.users import build_callbacks, plan_callbacks
from taskzoo.engine.checkpoint.weights import Weights
from taskzoo.engine.config.layers import LOADER_KEYS
from taskzoo.engine.config.nested import leaves
from taskzoo.engine.config.settings import PredictSettings
from taskzoo.engine.configure import Invocation
from taskzoo.engine.distributed.cluster import Cluster
from taskzoo.engine.distributed.listing import list_once
from taskzoo.engine.plan import plan_monitor
from taskzoo.engine.run import console
from taskzoo.engine.run.failures import Interrupted
from taskzoo.engine.run.journal import Journal
from taskzoo.engine.run.journal_review import Earlier
from taskzoo.engine.trainer import inference_trainer
from taskzoo.errors import UserError
from taskzoo.io.files import OUTPUT_MARKER
from taskzoo.io.kinds import some

log = logging.getLogger(__name__)


class _WriteOutputs(Callback):
    def __init__(self, writer: Writer, journal: Journal, earlier: Earlier, cluster: Cluster) -> None:
        self.writer = writer
        self.journal = journal
        self.earlier = earlier
        self.world_size = cluster.world_size
        # Rank zero stands in for the stopped command.
        self.steps = list(earlier.steps) if cluster.rank == 0 else []
        self.records = dict(earlier.records) if cluster.rank == 0 else {}
        self.written = 0
        self.bar = console.Progress(len(journal.items), "output", len(earlier.names), shown=cluster.rank == 0)
        self._files: list[str] = []  # since the last step
        writer.folder.on_claim = self._claim

    def _claim(self, relative: str) -> None:
        self.journal.claim(relative)
        self._files.append(relative)

    def on_predict_batch_end(
        self, _trainer: Trainer, _task: LightningModule, outputs: Any, batches: Any, *_: Any
    ) -> None:
        names: list[str] = []
        records: dict[str, Any] = {}
        for pair in zip(batches, outputs, strict=True):
            batch, prediction = apply_to_collection(
                pair, Tensor, lambda each: each.detach().cpu(), allow_frozen=True
            )
            if (added := self.writer.add(batch, prediction)) is not None:
                records.update(zip(batch.name, added, strict=True))
            names += batch.name
        if names:
            self.steps.append(self.journal.add(names, self._files, records))
            self.records |= records
            self._files = []
            self.bar.advance(len(names) * self.world_size)

    def on_predict_end(self, trainer: Trainer, _task: LightningModule) -> None:
        self.bar.close()
        ranks = gather_objects((self.steps, self.records))
        steps = [step for rank_steps, _ in ranks for step in rank_steps]
        records = {name: record for _, rank_records in ranks for name, record in rank_records.items()}
        self.written = sum(len(step.inputs) for step in steps)
        if trainer.is_global_zero and self.written:
            self.writer.finish([records[name] for name in self.journal.items if name in records])
            if removed := self.journal.finish(steps, self._files, self.earlier):
                log.info(
                    "Removed %d result(s) for what the inputs no longer hold: %s.",
                    len(removed),
                    some(removed),
                )


def input_paths(named: Any) -> list[Path]:
    paths = [
        Path(each).expanduser()
        for each in (named if isinstance(named, list) else [named])
        if each is not None
    ]
    for path in paths:
        if not path.exists():
            raise UserError(f"input: {path} does not exist. Name a file or a folder.")
    return paths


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


def _deciding_settings(settings: PredictSettings, weights: Weights, precision: str) -> dict[str, Any]:
    """Return all that decides the results, besides the inputs."""
    digest = hashlib.sha256()
    for tensor in weights.state.values():
        digest.update(tensor.flatten().contiguous().view(torch.uint8).numpy().data)
    data = settings.data.without(*LOADER_KEYS, "flip")  # which is for training alone
    arguments = {
        f"{component.key}.{name}": value
        for component in (settings.task, settings.model, data)
        for name, value in component.arguments.items()
    }
    return {"weights": digest.hexdigest(), "seed": settings.seed, "precision": precision} | arguments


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
    if not (
        folder.root.is_dir() and any(folder.root.iterdir())
    ):  # never hide a user's own folder from readers
        folder.path(OUTPUT_MARKER).touch()
    for name in () if earlier.is_finished else writer.shared_files:
        folder.check(name)
    return earlier


def predict(invocation: Invocation[PredictSettings]) -> None:
    settings = invocation.settings
    weights = build.check_runnable(invocation.weights)
    inputs = input_paths(settings.input)
    output = _output_path(settings, inputs)
    with Cluster(settings, invocation.request) as cluster:
        precision = hardware.choose_precision(settings.precision, cluster.accelerator, training=False)
        task = build.load_for_inference(settings, weights)
        data = build.build_data(settings)
        data.trained_on = weights.description.split
        task.inference_dtype = hardware.DTYPES[precision]
        list_once(cluster, data, partial(data.prepare_predicting, inputs, settings.count))
        task.load_for("predict")
        idle.check_inference(settings, task, data)
        items = data.items["predict"]
        folder = OutputFolder(output, settings.overwrite, (file for item in items for file in item.files))
        writer = task.writer(folder)
        deciding = _deciding_settings(settings, weights, precision)
        journal = Journal(output, deciding, items, _files_of_task(settings))
        if settings.resume:
            folder.advice = f"It is not what predict wrote for just these inputs. {folder.advice}"
        elif journal.has_stopped_before():
            folder.advice = (
                "Add resume=auto to go on with the stopped predict, or overwrite=true to begin again."
            )
        earlier = cluster.share(lambda: _open_output(settings, writer, journal))
        parts = [f"task {settings.task.name}", str(weights.path), f"{len(items):,} to predict"]
        console.announce(" | ".join([*parts, cluster.in_words(), f"precision {precision}"]))
        if earlier.steps:
            log.info("%s has %d of them from an earlier predict.", output, len(earlier.names))
        if earlier.is_finished:
            return
        folder.is_replaceable = partial(earlier.may_replace, output)
        data.predicted = earlier.names
        writing = _WriteOutputs(writer, journal, earlier, cluster)
        callbacks = build_callbacks(plan_callbacks(settings.callbacks, plan_monitor(settings)))
        trainer = inference_trainer(settings, cluster, [writing, *callbacks])
        try:
            trainer.predict(task, datamodule=data, return_predictions=False)
        except Interrupted:
            log.info("Interrupted. To go on, repeat the command with resume=auto.")
            raise
        finally:
            with contextlib.suppress(OSError):  # a full disk has been reported
                journal.note_written()
        if skipped := len(items) - writing.written + len(data.problems):
            log.warning("%d bad file(s) were skipped.", skipped)
        log.info("Wrote %d result(s) to %s", writing.written - len(earlier.names), output)
