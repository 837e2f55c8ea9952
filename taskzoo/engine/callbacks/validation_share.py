"""Keeps a share of the validation batches from rounding down to none."""

import logging

from pytorch_lightning import Callback, LightningModule, Trainer

log = logging.getLogger(__name__)


class ValidationShare(Callback):
    """Lightning refuses a `limit_val_batches` that is less than one batch, and only when it first validates."""

    def __init__(self, share: float) -> None:
        self.share = share

    def setup(self, trainer: Trainer, _task: LightningModule, stage: str) -> None:
        if stage == "predict":
            return
        batches = len(trainer.datamodule.val_dataloader())  # type: ignore[attr-defined]
        if self.share * batches < 1:
            log.info("%s of %d validation batch(es) is less than one, so one is scored.", self.share, batches)
        trainer.limit_val_batches = max(1, int(self.share * batches))
