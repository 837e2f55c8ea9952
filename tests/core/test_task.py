"""`Task` stays small enough to read in one sitting, and holds its helpers."""

import copy
import inspect

from pytorch_lightning import LightningModule
from torch import nn

from taskzoo.core.task import Task


def test_task_is_two_classes_with_at_most_35_methods_of_its_own():
    classes = [each for each in Task.__mro__ if each.__module__.startswith("taskzoo.")]
    methods = {
        name
        for each in classes
        for name, member in vars(each).items()
        if inspect.isroutine(member) or isinstance(member, property)
    }
    assert len(classes) <= 2
    assert {"loss", "network", "recognise"} < methods
    assert len(methods - set(dir(LightningModule))) <= 35


def test_the_helpers_add_nothing_to_the_state_dict():
    task = Task(nn.Linear(1, 1, bias=False), ema_decay=0.5)
    task.teacher = task.keep_frozen(nn.Linear(1, 1))
    assert list(task.state_dict()) == ["model.weight", "ema.weight"]


def test_the_helpers_of_a_copy_serve_the_copy():
    task = copy.deepcopy(Task(nn.Linear(1, 1)))
    helpers = (task.network_set, task.optimization, task.stepper, task.validator)
    assert all(each.task is task for each in helpers)
