"""One backward pass and one optimizer give the update of the usual two."""

import copy
from functools import partial

import pytest
import pytorch_lightning as pl
import torch
from torch import nn
from torch.nn import functional
from torch.utils.data import DataLoader

from taskzoo.core.adversarial import Adversary
from taskzoo.core.parameters import GroupRule, ParameterRules
from taskzoo.core.task import Task
from taskzoo.engine.distributed.precision import GuardedPrecision
from taskzoo.errors import UserError

pytestmark = pytest.mark.filterwarnings("ignore")

ADAM = partial(torch.optim.Adam, lr=1e-2, eps=1e-2)  # with a smaller eps, Adam would hide a wrong scale


class Game(Task):
    def __init__(self, model=None, file=None, **shared):
        super().__init__(model or nn.Linear(3, 3), **shared)
        self.file = file
        self.optimize_with(ADAM)

    def build_adversary(self):
        critic = nn.Sequential(nn.Linear(3, 8), nn.Tanh(), nn.Linear(8, 1))
        return Adversary(critic, weight=0.5, lr=3e-2, r1_weight=10.0, r1_every=2, file=self.file)

    def loss(self, batch):
        source, real = batch
        fake = self.network(source)
        return {"l1": functional.l1_loss(fake, real)} | self.adversarial_terms(fake, real)


@pytest.fixture
def batches():
    torch.manual_seed(0)
    return [(torch.randn(4, 3), torch.randn(4, 3)) for _ in range(3)]


def fit(task, batches, clip=None):
    trainer = pl.Trainer(
        accelerator="cpu",
        max_steps=len(batches),
        plugins=[GuardedPrecision("32", "cpu", clip)],
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
        limit_val_batches=0,
    )
    trainer.fit(task, DataLoader(batches, batch_size=None))
    return trainer


def train_with_two_optimizers(model, critic, batches, clip):
    def cross_entropy(logits, label):
        return functional.binary_cross_entropy_with_logits(logits, torch.full_like(logits, label))

    def descend(network, optimizer, loss):
        optimizer.zero_grad()
        loss.backward()
        if clip:
            assert nn.utils.clip_grad_norm_(network.parameters(), clip) > clip
        optimizer.step()

    of_model = ADAM(model.parameters())
    of_critic = ADAM(critic.parameters(), lr=3e-2)
    for step, (source, real) in enumerate(batches):
        critic.requires_grad_(False)
        fake = model(source)
        descend(model, of_model, functional.l1_loss(fake, real) + 0.5 * cross_entropy(critic(fake), 1))
        critic.requires_grad_(True)
        real = real.clone().requires_grad_()
        loss = cross_entropy(critic(real), 1) + cross_entropy(critic(fake.detach()), 0)
        if step % 2 == 0:
            (slope,) = torch.autograd.grad(critic(real).sum(), real, create_graph=True)
            loss = loss + 10 / 2 * 2 * slope.square().sum(1).mean()
        descend(critic, of_critic, loss)


@pytest.mark.parametrize("clip", [None, 0.05])
def test_steps_equal_those_of_two_optimizers(batches, clip):
    task = Game(ema_decay=0.5)
    task.load_for("fit")
    model, critic = copy.deepcopy((task.model, task.adversary.discriminator))
    fit(task, batches, clip)
    train_with_two_optimizers(model, critic, batches, clip)
    torch.testing.assert_close(task.model.state_dict(), model.state_dict(), rtol=0, atol=1e-6)
    torch.testing.assert_close(
        task.adversary.discriminator.state_dict(), critic.state_dict(), rtol=0, atol=1e-6
    )
    assert (
        task.stepper.reported["loss"] == task.stepper.reported["loss_l1"] + task.stepper.reported["loss_gan"]
    )


def test_steps_with_the_r1_penalty_are_a_phase_of_their_own(batches):
    task = Game()
    task.load_for("fit")
    seen = []
    for step in range(4):
        task.stepper.set_phase(step)
        task.step_loss(batches[0])
        seen.append((task.stepper.phase, "discriminator_r1" in task.stepper.reported))
    assert seen == [((True,), True), ((False,), False)] * 2


def test_only_training_has_the_term(batches):
    task = Game()
    assert task.loss(batches[0]).keys() == {"l1"}
    task.load_for("fit")
    assert task.loss(batches[0]).keys() == {"l1", "gan"}
    assert task.eval().loss(batches[0]).keys() == {"l1"}


def test_a_discriminators_infinite_gradient_skips_the_whole_step(batches):
    task = Game()
    task.load_for("fit")
    next(task.adversary.parameters()).register_hook(lambda gradient: gradient * torch.inf)
    before = copy.deepcopy(task.state_dict())
    fit(task, batches[:1])
    assert task.stepper.gradient_norm.isnan()
    torch.testing.assert_close(task.state_dict(), before, rtol=0, atol=0)


def test_a_checkpoint_gives_its_discriminator_back(batches, tmp_path):
    task = Game()
    fit(task, batches).save_checkpoint(file := tmp_path / "last.ckpt")
    torch.save({"params": task.adversary.discriminator.state_dict()}, plain := tmp_path / "critic.pth")
    loaded = Game.load_from_checkpoint(file, model=nn.Linear(3, 3), file=tmp_path / "gone.pth")
    for other in (loaded, Game(file=file), Game(file=plain)):
        other.setup("fit")
        torch.testing.assert_close(other.adversary.state_dict(), task.adversary.state_dict(), rtol=0, atol=0)


def test_mistakes_are_named(batches, monkeypatch):
    task = Game()
    task.load_for("fit")
    task.optimize_with(ADAM, parameters=ParameterRules(groups={"discriminator": GroupRule(["bias"])}))
    with pytest.raises(UserError, match="parameters.groups.discriminator"):
        task.optimization.build_optimizer()
    monkeypatch.setattr(task, "adversarial_terms", lambda *_: {})
    with pytest.raises(UserError, match="does not use it"):
        task.step_loss(batches[0])
