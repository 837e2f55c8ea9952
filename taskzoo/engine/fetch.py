"""The `fetch` command: builds what a run would, which fills the download caches."""

import logging
import tempfile
from pathlib import Path

import torch

from taskzoo.engine import build, console, preparation
from taskzoo.engine.config.checks import check_config
from taskzoo.engine.config.nested import Config
from taskzoo.engine.config.request import Request
from taskzoo.engine.config.settings import names_data
from taskzoo.engine.weights import Weights

log = logging.getLogger(__name__)


def fetch(request: Request, config: Config, weights: Weights | None) -> None:
    check_config(config, "fetch")
    console.announce(f"task {config['task']['name']} | preset {config['preset']} | fetching networks")
    with tempfile.TemporaryDirectory() as scratch:
        if weights is not None:
            task = build.load_for_inference(config, weights)
        else:
            # Which networks a task needs does not depend on its data, so the bundled data can stand in.
            data = build.build_data(config, **({} if names_data(config) else {"demo": True}))
            data.prepare_training()
            preparation.learn_from_data(config, data, Path(scratch))
            task = build.build_task(config)
        for stage in ("fit", "validate", "predict"):
            task.load_for(stage)
    log.info(
        "Every network that this config uses loads. Downloads are kept under %s and in Hugging Face's cache; "
        "TORCH_HOME and HF_HOME move them.",
        torch.hub.get_dir(),
    )
