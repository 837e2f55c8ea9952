"""The pictures of the report: each run's last previews, and chosen samples drawn anew from its weights."""

import base64
import io
import json
import logging
from collections.abc import Sequence
from pathlib import Path

import torch
from PIL import Image

from taskzoo.commands.compare.runs import Run
from taskzoo.core.items import fingerprint
from taskzoo.core.pictures import stacked
from taskzoo.core.pipeline import predictions
from taskzoo.engine import build
from taskzoo.engine.config.request import Request, quote
from taskzoo.engine.configure import configure
from taskzoo.engine.recall import split_record_of
from taskzoo.errors import UserError
from taskzoo.io.images import from_tensor

log = logging.getLogger(__name__)


def embedded(png: bytes) -> str:
    """Return a PNG file as an address that holds it."""
    return "data:image/png;base64," + base64.b64encode(png).decode()


def last_previews(run: Run) -> dict[str, str]:
    """Return the previews of the validation that gave the run's scores, by title."""
    ending = ".png" if run.is_evaluation else f"_{run.result['step']:08d}.png"
    files = sorted((run.folder / "previews").glob(f"*{ending}"))
    return {file.name.removesuffix(ending): embedded(file.read_bytes()) for file in files}


def draw_samples(run: Run, names: Sequence[str], config_dirs: Sequence[Path]) -> dict[str, str]:
    """Run the weights on these samples, on the CPU. It raises UserError if they or the data are gone."""
    arguments = [f"weights={quote(str(run.weights))}", *(_evaluated_with(run) if run.is_evaluation else ())]
    invocation = configure(Request.of("eval", arguments, config_dirs))
    weights = build.check_runnable(invocation.weights)
    task = build.load_for_inference(invocation.settings, weights)
    if not task.previews_show_samples:
        return {}
    if weights.description.step != run.result["step"]:
        raise UserError(f"{run.weights} has been replaced since it was scored.")
    data = build.build_data(invocation.settings)
    data.prepare_scoring(split_record_of(weights, invocation.settings))
    items = data.items["val"]
    if run.scoring.get("fingerprint") != fingerprint(items):
        raise UserError("its validation files are no longer those that it scored.")
    task.load_for("validate")
    data.val_batch_size = 1  # a preview shows its whole batch
    loader = data.inference_loader("val", left_out={item.name for item in items}.difference(names))
    pictures = {}
    for batch, prediction in predictions(task, task.predict, loader):
        with torch.no_grad():
            previews = list(task.preview(batch, prediction).values())
        if previews:
            Image.fromarray(from_tensor(stacked(previews))).save(png := io.BytesIO(), "PNG")
            pictures[batch.name[0]] = embedded(png.getvalue())
    return pictures


def _evaluated_with(run: Run) -> list[str]:
    """Return an evaluation's plain values as overrides. Classes are never taken from its config."""
    return [
        f"++{key}={quote(value) if isinstance(value, str) else json.dumps(value)}"
        for key, value in run.config.items()
        if key.startswith(("task.", "data."))
        and key.count(".") == 1
        and not key.endswith(("_", ".name"))
        and not isinstance(value, list | dict)
        and "${" not in str(value)
    ]
