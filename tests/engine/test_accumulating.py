"""Gradients add up over micro-batches, however they are summed and wherever a backward pass leaves them."""

import pytest
import torch
from pytorch_lightning import LightningModule, Trainer

from taskzoo.core.step.gradients import summed_at_once
from taskzoo.engine.callbacks.graph_replays import GraphReplays


def test_summing_at_once_is_autograds_sum_also_for_parameters_that_a_pass_leaves_out():
    torch.manual_seed(0)
    inputs = torch.randn(3, 5)
    ours, theirs = ([torch.ones(5, requires_grad=True) for _ in range(4)] for _ in range(2))
    for row, used in zip(inputs, [(0, 1), (0, 2), (0, 1, 2)], strict=True):
        with summed_at_once(ours):
            sum(ours[index] @ row for index in used).backward()
        sum(theirs[index] @ row for index in used).backward()
        torch.testing.assert_close(
            [each.grad for each in ours], [each.grad for each in theirs], atol=0, rtol=0
        )


class Replayed(LightningModule):
    """Like a CUDA graph, it writes each gradient to the same memory, which autograd then takes over."""

    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.zeros(1))
        memory = torch.zeros(1)
        self.weight.register_hook(lambda gradient: memory.copy_(gradient).detach())

    def training_step(self, batch):
        return self.weight @ batch

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=1)


@pytest.mark.filterwarnings("ignore::pytorch_lightning.utilities.warnings.PossibleUserWarning")
@pytest.mark.parametrize("is_guarded", [True, False])
def test_a_replay_does_not_overwrite_the_gradients_before_it(is_guarded):
    module = Replayed()
    trainer = Trainer(
        accelerator="cpu",
        max_epochs=1,
        accumulate_grad_batches=2,
        callbacks=[GraphReplays()] if is_guarded else [],
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    trainer.fit(module, iter(torch.tensor([[1.0], [10.0], [100.0], [1000.0]])))
    assert (module.weight.item() == -1111 / 2) is is_guarded
