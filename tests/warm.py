"""Imports that every command would repeat. No tensor is touched, so forking stays safe."""

import matplotlib.figure  # noqa: F401
import pytorch_lightning  # noqa: F401
import torch._dynamo  # noqa: F401
import torch.distributed.optim  # noqa: F401
import torchvision  # noqa: F401
import wandb  # noqa: F401
from hydra import compose  # noqa: F401
