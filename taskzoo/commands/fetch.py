"""The `fetch` command: builds what a run would, which fills the download caches."""

import logging
import tempfile
from pathlib import Path

import torch

from taskzoo.engine import build, preparation
from taskzoo.engine.config.layers import names_data
from taskzoo.engine.configure import Invocation
from taskzoo.engine.run import console

log = logging.getLogger(__name__)


def fetch(invocation: Invocation) -> None:
    settings = invocation.settings
    console.announce(f"task {settings.task.name} | preset {settings.preset} | fetching networks")
    with tempfile.TemporaryDirectory() as scratch:
        if invocation.weights is not None:
            task = build.load_for_inference(settings, invocation.weights)
        else:
            # Which networks a task needs does not depend on its data, so the bundled data can stand in.
            data = build.build_data(settings, **({} if names_data(settings.data) else {"demo": True}))
            data.prepare_training()
            task = build.build_task(
                *preparation.learn_from_data(settings, data, Path(scratch)), settings.seed
            )
        task.load_for("fit")
        task.network_set.start()
        task.load_for("validate")
        task.load_for("predict")
    log.info(
        "Every network that this config uses loads. Downloads are kept under %s and in Hugging Face's cache; "
        "TORCH_HOME and HF_HOME move them.",
        torch.hub.get_dir(),
    )
