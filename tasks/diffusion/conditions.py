"""What a model is given besides the noisy image, and classifier-free guidance by it."""

from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from torch.nn import functional

from taskzoo.core.outputs import OutputFolder, Writer
from taskzoo.core.protocols import offers, require
from taskzoo.core.weights import warn_of_other_names
from taskzoo.datamodules.diffusion import DiffusionData
from taskzoo.datamodules.diffusion.batch import DiffusionBatch, EditRequest, Request
from taskzoo.errors import UserError, check_choice
from taskzoo.tasks.diffusion.ensembles import Ensemble
from taskzoo.tasks.diffusion.model_checks import Given, run_model
from taskzoo.tasks.diffusion.pipeline import Pipeline
from taskzoo.tasks.diffusion.process import Level
from taskzoo.tasks.diffusion.protocol import AdaptsClasses, StatesClassCount, TakesLabels
from taskzoo.tasks.diffusion.writer import Generated, SampleWriter


class Condition:
    """No condition. A subclass overrides the members that its kind needs.

    Args:
        dropout: The share of samples that are trained with the `blank` condition.
        guidance: How far samples are pushed away from the answer for the `blank` condition.
        chosen: The classes or prompts that the user has asked for.
    """

    #: What a sample is asked for by, in a word, and the file in which `predict` lists that. Empty for nothing.
    noun: ClassVar[str] = ""
    table: ClassVar[str] = ""
    #: The key that sets `chosen`.
    key: ClassVar[str] = "task.class_name"
    #: Whether `predict` reworks the images that it is given.
    edits_inputs: ClassVar[bool] = True
    classes: Sequence[str] = ()
    #: How many channels it adds to the noisy image's.
    channels = 0
    #: The names of any scores of its own, and what `DefinesMetrics` says of them.
    scores: Sequence[str] = ()
    definitions: Mapping[str, str] = {}
    #: The task's arguments that an export to diffusers must note, to be read back.
    notes: Mapping[str, Any] = {}

    def __init__(self, dropout: float = 0.0, guidance: float = 1.0, chosen: Sequence[str] = ()) -> None:
        if guidance != 1 and not dropout:
            raise UserError(
                f"task.guidance={guidance} needs a model that is trained with task.conditional=true or "
                "task.condition, and task.label_dropout above 0. Set task.guidance=1."
            )
        self.dropout = dropout
        self.guidance = guidance
        self.chosen = list(chosen)

    # What the network is given.

    def check(self, model: nn.Module) -> None:
        """Refuse a model that cannot take this condition."""

    def load(self) -> None:
        """Read any frozen network now, so that a wrong one stops the command before any work."""

    def supply(self, data: DiffusionData, device: torch.device) -> None:
        """Have the data cache what that network gives, so that no step runs it."""

    def as_supplied(self, batch: DiffusionBatch) -> DiffusionBatch:
        """Add what `supply` would, at the greatest size that it may have."""
        return batch

    def embeddable(self) -> dict[str, dict[str, Tensor]]:
        """Return that network's tensors, by the argument that names it."""
        return {}

    def of(self, batch: DiffusionBatch) -> Given:
        """Return the condition that the batch's images have."""
        return {}

    def blank(self, given: Given) -> Given:
        """Return what stands for no condition, in shapes that broadcast to those of `given`."""
        return {}

    @property
    def turns(self) -> Sequence[str]:
        """The classes or prompts that samples take in turn."""
        return self.chosen or self.classes

    def turns_in_previews(self, batch: DiffusionBatch) -> Sequence[str]:
        return self.turns

    def encode(self, words: Sequence[str], device: torch.device) -> Given:
        """Return the condition for each class or prompt. The empty one is `blank`."""
        if any(words):
            raise UserError(f"{self.key}={words[0]} needs a model trained with task.conditional=true.")
        return {}

    def example(self, count: int, size: tuple[int, int]) -> Given:
        """Return random inputs for an export, in the order of `meanings`."""
        return {}

    def meanings(self) -> dict[str, str]:
        """Describe each of the model's inputs, by its keyword."""
        return {}

    def adapt(self, model: nn.Module, state: dict[str, Tensor], args: Mapping[str, Any]) -> dict[str, Tensor]:
        """Fit `state`, which a task with `args` has trained, to this condition, or warn that the model cannot."""
        state = _with_channels(state, model.state_dict(), args.get("condition_channels") or 0, self.channels)
        old = [str(name) for name in args.get("classes") or ()]
        if offers(model, AdaptsClasses):
            return model.adapt_classes(state, old, self.classes)
        warn_of_other_names(model, "classes", "an embedding", old, self.classes)
        return state

    # What is drawn and written. Only an image condition differs in these.

    def ensemble(self, pipeline: Pipeline, batch: DiffusionBatch) -> Ensemble | None:
        """Draw the samples for `scores`."""
        return None

    def baseline_scores(self, batch: DiffusionBatch, mean: Tensor) -> dict[str, dict[str, Tensor]]:
        """Return the `scores` of answers that need no network. `mean` is the training images'."""
        return {}

    def infer(self, pipeline: Pipeline, batch: Request) -> Generated | Ensemble:
        if isinstance(batch, EditRequest):
            words = self.words_for_editing(batch.number.tolist())
            images = pipeline.edit(batch, self.encode(words, pipeline.device))
        else:
            pipeline.editing.check_unused()
            words = self.words_for(batch.number.tolist())
            images = pipeline.generate(batch.seed.tolist(), self.encode(words, pipeline.device))
        return Generated((images + 1) / 2, words)

    def writer(self, folder: OutputFolder) -> Writer:
        return SampleWriter(folder, self)

    def preview(
        self, pipeline: Pipeline, batch: DiffusionBatch, drawn: Ensemble | None, count: int
    ) -> dict[str, Tensor]:
        turns = self.turns_in_previews(batch)
        given = self.encode(self.words_for(range(count), turns), pipeline.device)
        return pipeline.preview(count, given, turns, self.noun)

    # What all kinds share.

    def in_training(self, batch: DiffusionBatch) -> Given:
        if not (given := self.of(batch)):
            return given
        is_dropped = batch.label_draw < self.dropout
        return {
            name: torch.where(is_dropped.view(-1, *[1] * (given[name].ndim - 1)), blank, given[name])
            for name, blank in self.blank(given).items()
        }

    def guided(self, model: nn.Module, noisy: Tensor, level: Level, given: Given) -> Tensor:
        """Run the model at one level, pushing its answer away from that for no condition (Ho and Salimans 2022)."""
        if not given or self.guidance == 1:
            return run_model(model, noisy, level, given)
        both = {
            name: torch.cat([given[name], blank.expand_as(given[name])])
            for name, blank in self.blank(given).items()
        }
        conditioned, plain = run_model(model, noisy.repeat(2, 1, 1, 1), level, both).chunk(2)
        return plain + self.guidance * (conditioned - plain)

    def words_for(self, numbers: Sequence[int], turns: Sequence[str] = ()) -> list[str]:
        """Return the class or prompt of each numbered sample. `turns` replaces those of the condition."""
        turns = turns or self.turns or [""]
        return [turns[number % len(turns)] for number in numbers]

    def words_for_editing(self, numbers: Sequence[int]) -> list[str]:
        """Return the class or prompt of each given image, which has none unless one was asked for."""
        if self.chosen or not self.noun:
            return self.words_for(numbers)
        if not self.dropout or self.guidance != 1:
            cause = "task.guidance needs" if self.dropout else "the model never ran without"
            raise UserError(f"input: {cause} a {self.noun}. Say what the images show, with {self.key}.")
        return [""] * len(numbers)


class Classes(Condition):
    """The model is given `labels`, where `len(classes)` means "no class"."""

    noun = "class"
    table = "classes.csv"

    def __init__(
        self, classes: Sequence[str | int], dropout: float, guidance: float, chosen: Sequence[str] = ()
    ) -> None:
        super().__init__(dropout, guidance, chosen)
        self.classes = [str(name) for name in classes]
        self.labels = {name: label for label, name in enumerate([*self.classes, ""])}

    def check(self, model: nn.Module) -> None:
        require(model, TakesLabels, "task.conditional=true")
        advice = "Classes are learnt in training, from subfolders."
        if not self.classes:
            raise UserError(f"task.conditional=true, but task.classes names none. {advice}")
        if offers(model, StatesClassCount) and model.num_classes != len(self.classes):
            raise UserError(
                f"task.conditional=true, but task.classes names {len(self.classes)} classes and the network "
                f"has {model.num_classes}. {advice}"
            )

    def of(self, batch: DiffusionBatch) -> Given:
        return {"labels": batch.label}

    def blank(self, given: Given) -> Given:
        return {"labels": torch.full_like(given["labels"], len(self.classes))}

    def encode(self, words: Sequence[str], device: torch.device) -> Given:
        for word in set(words) - self.labels.keys():
            check_choice(self.key, word, self.classes)
        return {"labels": torch.tensor([self.labels[word] for word in words], device=device)}

    def example(self, count: int, size: tuple[int, int]) -> Given:
        return {"labels": torch.randint(len(self.classes) + 1, (count,))}

    def meanings(self) -> dict[str, str]:
        return {"labels": f"B, int64: an index into the classes, or {len(self.classes)} for none"}


def _with_channels(
    state: dict[str, Tensor], own: Mapping[str, Tensor], old: int, new: int
) -> dict[str, Tensor]:
    """Refit each convolution whose last `old` inputs were an image condition. The `new` ones start without effect."""
    refitted = {
        key: functional.pad(weight[:, : weight.shape[1] - old], (0, 0, 0, 0, 0, new))
        for key, weight in state.items()
        if old != new
        and weight.ndim == 4
        and key in own
        and own[key].shape[1:2] == (weight.shape[1] - old + new,)
    }
    return state | refitted
