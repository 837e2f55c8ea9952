"""What a task adds to Lightning's checkpoints, and takes back from them."""

from dataclasses import replace
from typing import TYPE_CHECKING

from taskzoo.core.arguments import part_of
from taskzoo.core.checkpoint import Checkpoint
from taskzoo.core.optim.optimization import auxiliary_parameters
from taskzoo.core.step.loop import datamodule_of

if TYPE_CHECKING:
    from taskzoo.core.task import AnyTask


def save(task: "AnyTask", checkpoint: Checkpoint) -> None:
    task.optimization.save(checkpoint)
    checkpoint.store_baseline(task.baseline_state)
    if (start := task.network_set.starting_model) is not None:
        checkpoint.store_starting_model(start.state_dict())
    known = task.description
    data = datamodule_of(task)
    description = replace(
        known,
        task=known.task or part_of(task),
        model=known.model or part_of(task.model),
        data=part_of(data) or known.data,
        split=data.split_record() if data else {"seen": known.split.get("seen", {})},
        step=task.global_step,
    )
    checkpoint.describe(description)


def load(task: "AnyTask", checkpoint: Checkpoint) -> None:
    task.optimization.load(checkpoint)
    if checkpoint.discriminator:  # Lightning loads every tensor of the file, also where it does not train
        task.network_set.add_adversary()
    if not auxiliary_parameters(task):
        checkpoint.drop_auxiliary()
    task.baseline_state = checkpoint.baseline
    if checkpoint.starting_model:
        task.network_set.keep_start(checkpoint.starting_model)
    task.description = replace(task.description, split=checkpoint.description.split)
