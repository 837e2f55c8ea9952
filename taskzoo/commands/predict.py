"""The `predict` command."""

import logging
from pathlib import Path
from typing import Any

from lightning_utilities.core.apply_func import apply_to_collection
from pytorch_lightning import Callback, LightningModule, Trainer
from torch import Tensor

from taskzoo.core.data import AnyData
from taskzoo.core.distributed import gather_objects
from taskzoo.core.outputs import OutputFolder, Writer
from taskzoo.engine import build, hardware
from taskzoo.engine.callbacks.users import build_callbacks, plan_callbacks
from taskzoo.engine.config.settings import (
    PredictSettings,
)
from taskzoo.engine.configure import Invocation
from taskzoo.engine.distributed.cluster import Cluster
from taskzoo.engine.plan import plan_monitor
from taskzoo.engine.run import console
from taskzoo.engine.trainer import inference_trainer
from taskzoo.errors import UserError
from taskzoo.io.files import OUTPUT_MARKER

log = logging.getLogger(__name__)


class _WriteOutputs(Callback):
    def __init__(self, writer: Writer, data: AnyData, cluster: Cluster) -> None:
        self.writer = writer
        self.world_size = cluster.world_size
        self.order = {item.name: index for index, item in enumerate(data.items["predict"])}
        self.records: list[tuple[int, Any]] = []
        self.written = 0
        self.bar = console.Progress(len(self.order), "output", shown=cluster.rank == 0)

    def on_predict_batch_end(
        self, _trainer: Trainer, _task: LightningModule, outputs: Any, batches: Any, *_: Any
    ) -> None:
        for pair in zip(batches, outputs, strict=True):
            batch, prediction = apply_to_collection(
                pair, Tensor, lambda each: each.detach().cpu(), allow_frozen=True
            )
            if (records := self.writer.add(batch, prediction)) is not None:
                self.records += zip((self.order[name] for name in batch.name), records, strict=True)
            self.written += len(batch.name)
            self.bar.advance(len(batch.name) * self.world_size)

    def on_predict_end(self, trainer: Trainer, _task: LightningModule) -> None:
        self.bar.close()
        ranks = gather_objects((self.records, self.written))
        self.written = sum(written for _, written in ranks)
        if trainer.is_global_zero and self.written:
            ordered = sorted((each for records, _ in ranks for each in records), key=lambda each: each[0])
            self.writer.finish([record for _, record in ordered])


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


def predict(invocation: Invocation[PredictSettings]) -> None:
    settings = invocation.settings
    weights = build.check_runnable(invocation.weights)
    inputs = input_paths(settings.input)
    output = _output_path(settings, inputs)
    with Cluster(settings, invocation.request) as cluster:
        precision = hardware.choose_precision(settings.precision, cluster.accelerator, training=False)
        task = build.load_for_inference(settings, weights)
        data = build.build_data(settings)
        task.inference_dtype = hardware.DTYPES[precision]
        data.prepare_predicting(inputs, settings.count)
        task.load_for("predict")
        items = data.items["predict"]
        folder = OutputFolder(output, settings.overwrite, (file for item in items for file in item.files))
        writer = task.writer(folder)

        def open_output() -> bool:
            if not (output.is_dir() and any(output.iterdir())):  # never hide a user's own folder from readers
                folder.path(OUTPUT_MARKER).touch()
            for name in writer.shared_files:
                folder.path(name)
            parts = [f"task {settings.task.name}", str(weights.path), f"{len(items):,} to predict"]
            console.announce(" | ".join([*parts, cluster.in_words(), f"precision {precision}"]))
            return True

        cluster.share(open_output)
        writing = _WriteOutputs(writer, data, cluster)
        callbacks = build_callbacks(plan_callbacks(settings.callbacks, plan_monitor(settings)))
        trainer = inference_trainer(settings, cluster, [writing, *callbacks])
        trainer.predict(task, datamodule=data, return_predictions=False)
        if skipped := len(items) - writing.written + len(data.problems):
            log.warning("%d bad file(s) were skipped.", skipped)
        log.info("Wrote %d result(s) to %s", writing.written, output)
