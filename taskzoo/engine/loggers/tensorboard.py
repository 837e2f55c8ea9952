"""TensorBoard, in the run's folder."""

from pathlib import Path
from typing import Any

import yaml
from pytorch_lightning.loggers import TensorBoardLogger
from pytorch_lightning.utilities import rank_zero_only

from taskzoo.errors import import_extra


class RunTensorBoardLogger(TensorBoardLogger):
    """Writes curves, previews and the config for TensorBoard. A resumed run continues the same curves.

    Args:
        save_dir: the folder that gets `tensorboard/`, if not the run's.
    """

    def __init__(self, save_dir: str | Path = ".") -> None:
        import_extra("torch.utils.tensorboard", "tensorboard", "logger=tensorboard")
        super().__init__(save_dir, name="", version="tensorboard", default_hp_metric=False)

    @rank_zero_only
    def log_hyperparams(self, params: Any, *_: Any, **__: Any) -> None:
        self.experiment.add_text("config", f"```yaml\n{yaml.safe_dump(dict(params), sort_keys=False)}```")
