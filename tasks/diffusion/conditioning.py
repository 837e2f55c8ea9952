"""Class labels: hiding them in training, choosing them for samples, and classifier-free guidance."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from taskzoo.datamodules.diffusion import DiffusionBatch
from taskzoo.errors import UserError, check_at_least, check_choice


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
        self.label_dropout, self.guidance, self.class_name = label_dropout, guidance, class_name
        if not 0 <= label_dropout < 1:
            raise UserError(f"task.label_dropout={label_dropout} must be at least 0 and below 1.")
        check_at_least("task.guidance", guidance, 0)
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

    def guided(
        self, network: Callable[..., Tensor], noisy: Tensor, time: Tensor, labels: Tensor | None
    ) -> Tensor:
        """Run the network, pushing its answer away from the one without labels (Ho and Salimans 2022)."""
        if labels is None or self.guidance == 1:
            return network(noisy, time, labels).float()
        both = torch.cat([labels, torch.full_like(labels, len(self.classes))])
        labelled, plain = network(noisy.repeat(2, 1, 1, 1), time, both).float().chunk(2)
        return plain + self.guidance * (labelled - plain)

    def adapt(self, state: dict[str, Tensor], earlier_classes: Sequence[str]) -> dict[str, Tensor]:
        """Keep embeddings by class name. New classes start as "no class", so nothing learnt is lost."""
        state, key = dict(state), "class_embedding.weight"
        table = state.pop(key, torch.zeros(1, len(state["time_out.bias"])))
        if not self.classes:
            return state | {"time_out.bias": state["time_out.bias"] + table[-1]}
        rows = {str(name): row for row, name in enumerate(earlier_classes)}
        return state | {key: table[[*(rows.get(name, -1) for name in self.classes), -1]]}
