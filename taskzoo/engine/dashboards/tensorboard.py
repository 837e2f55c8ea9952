"""TensorBoard, with the same scalars and pictures as W&B."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import yaml

from taskzoo.engine.dashboards.base import Dashboard
from taskzoo.errors import import_extra
from taskzoo.io.images import read_tensor


class TensorBoardDashboard(Dashboard):
    def __init__(self) -> None:
        self.library = import_extra("torch.utils.tensorboard", "tensorboard", "logger=tensorboard")

    def start(self, folder: Path, config: Mapping[str, Any] | None) -> None:
        self.writer = self.library.SummaryWriter(str(folder / "tensorboard"))
        if config is not None:
            self.writer.add_text("config", f"```yaml\n{yaml.safe_dump(dict(config), sort_keys=False)}```")

    def scalars(self, values: Mapping[str, float], step: int) -> None:
        for key, value in values.items():
            self.writer.add_scalar(key, value, step)

    def pictures(self, files: Mapping[str, Path], step: int) -> None:
        for key, file in files.items():
            self.writer.add_image(key, read_tensor(file), step)

    def finish(self, exit_code: int, best_checkpoint: Path | None = None) -> None:
        self.writer.close()
