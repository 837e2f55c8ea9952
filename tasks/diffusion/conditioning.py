"""Class labels: hiding them in training, choosing them for samples, and classifier-free guidance."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from taskzoo.core.protocols import offers
from taskzoo.core.weights import warn_of_other_names
from taskzoo.datamodules.diffusion.batch import DiffusionBatch
from taskzoo.errors import UserError, check_choice
from taskzoo.tasks.diffusion.model_checks import run_model
from taskzoo.tasks.diffusion.process import Level
from taskzoo.tasks.diffusion.protocol import AdaptsClasses


class Conditioning:
    """Label `len(classes)` means "no class". Without classes, labels are None throughout."""

    def __init__(
        self,
        classes: Sequence[str | int],
        label_dropout: float,
        guidance: float,
        class_name: str | int | None,
    ) -> None:
        self.classes = [str(name) for name in classes]
        self.label_dropout = label_dropout
        self.guidance = guidance
        self.class_name = class_name
        if guidance != 1 and not (classes and label_dropout):
            raise UserError(
                f"task.guidance={guidance} needs a model that is trained with task.conditional=true and "
                "task.label_dropout above 0. Set task.guidance=1."
            )
        if class_name is not None:
            self._label_of(class_name)

    def _label_of(self, class_name: str | int) -> int:
        if not self.classes:
            raise UserError(f"task.class_name={class_name} needs a model trained with task.conditional=true.")
        check_choice("task.class_name", str(class_name), self.classes)
        return self.classes.index(str(class_name))

    @property
    def period(self) -> int:
        """How many classes take turns in the samples."""
        return len(self.classes) if self.class_name is None else 1

    def true_labels(self, batch: DiffusionBatch) -> Tensor | None:
        return batch.label if self.classes else None

    def training_labels(self, batch: DiffusionBatch) -> Tensor | None:
        if not self.classes:
            return None
        return torch.where(batch.label_draw < self.label_dropout, len(self.classes), batch.label)

    def sample_labels(self, numbers: Tensor, class_name: str | int | None = None) -> Tensor | None:
        """Return the label of each numbered sample."""
        chosen = self.class_name if class_name is None else class_name
        if chosen is not None:
            return torch.full_like(numbers, self._label_of(chosen))
        return numbers % len(self.classes) if self.classes else None

    def edit_labels(self, numbers: Tensor) -> Tensor | None:
        """Return the labels for editing images: the class that was asked for, or else "no class"."""
        if not self.classes or self.class_name is not None:
            return self.sample_labels(numbers)
        if not self.label_dropout or self.guidance != 1:
            cause = (
                "task.guidance needs a class" if self.label_dropout else "the model never ran without a class"
            )
            raise UserError(f"input: {cause}. Say what the images show, with task.class_name.")
        return torch.full_like(numbers, len(self.classes))

    def names(self, labels: Tensor | None) -> list[str] | None:
        """Return the labels' classes, where "no class" is empty."""
        return None if labels is None else [[*self.classes, ""][label] for label in labels.tolist()]

    def guided(self, model: nn.Module, noisy: Tensor, level: Level, labels: Tensor | None) -> Tensor:
        """Run the model at one level, pushing its answer away from that for no class (Ho and Salimans 2022)."""
        if labels is None or self.guidance == 1:
            return run_model(model, noisy, level, labels)
        both = torch.cat([labels, torch.full_like(labels, len(self.classes))])
        labelled, plain = run_model(model, noisy.repeat(2, 1, 1, 1), level, both).chunk(2)
        return plain + self.guidance * (labelled - plain)

    def match_by_name(
        self, model: nn.Module, state: dict[str, Tensor], earlier: Sequence[str | int]
    ) -> dict[str, Tensor]:
        """Fit `state`, which learnt the classes `earlier`, to these classes, or warn that the model cannot."""
        old = [str(name) for name in earlier]
        if offers(model, AdaptsClasses):
            return model.adapt_classes(state, old, self.classes)
        warn_of_other_names(model, "classes", "an embedding", old, self.classes)
        return state
