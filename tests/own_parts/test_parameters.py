"""Freezing, groups, layer-wise decay and LoRA."""

import copy

import pytest
import torch
from torch import nn

import taskzoo
from taskzoo.core.parameters import GroupRule, ParameterRules
from taskzoo.engine import lora
from taskzoo.errors import UserError
from taskzoo.models.swinir import SwinIR
from taskzoo.models.unet.network import Upsample
from tests.runs import checkpoint, distance, signal_in_step


def network():
    torch.manual_seed(0)
    return nn.Sequential(nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.Conv2d(4, 4, 3, stride=2), nn.Linear(3, 2))


def treatments(rules, model):
    """Each parameter's rate and decay under an optimizer that has 1 for both."""
    optimizer = rules.optimizer_for(model, lambda groups: torch.optim.AdamW(groups, lr=1.0, weight_decay=1.0))
    found = {
        each: (group["lr"], group["weight_decay"])
        for group in optimizer.param_groups
        for each in group["params"]
    }
    return {name: found[each] for name, each in model.named_parameters() if each in found}


def test_rules_combine():
    rules = ParameterRules(
        ["0.bias"], "auto", {"head": GroupRule(["3.*"], lr_factor=10, weight_decay=0.5)}, 0.5
    )
    rules.freeze_in(model := network())
    assert treatments(rules, model) == {
        "0.weight": (0.125, 1),
        "1.weight": (0.25, 0),
        "1.bias": (0.25, 0),
        "2.weight": (0.5, 1),
        "2.bias": (0.5, 0),
        "3.weight": (10, 0.5),
        "3.bias": (10, 0),
    }


def test_layer_decay_follows_a_models_blocks():
    model = SwinIR(width=8, depths=[2, 1], heads=2, window=4)
    rates = {name: rate for name, (rate, _) in treatments(ParameterRules(layer_decay=0.5), model).items()}
    by_block = [
        {rates[name] for name, each in model.named_parameters() if each in set(block.parameters())}
        for block in model.blocks()
    ]
    assert by_block == [{0.125}, {0.25}, {0.5}]
    assert (rates["conv_first.weight"], rates["upsample.0.weight"]) == (0.0625, 1)


@pytest.mark.parametrize(
    ("rules", "message"),
    [
        (ParameterRules(freeze=["0.*", "body.*"]), r"freeze: body\.\* matches none.* 0\.weight"),
        (ParameterRules(freeze=["*"]), "nothing to train"),
        (ParameterRules(no_decay=["*.gamma"]), "no_decay: .* matches none"),
        (ParameterRules(groups={"a": GroupRule(["9.*"])}), r"groups\.a\.match"),
        (ParameterRules(groups={"a": GroupRule(["*"]), "b": GroupRule(["3.*"])}), "Put it first"),
    ],
)
def test_a_pattern_without_effect_is_refused(rules, message):
    with pytest.raises(UserError, match=message):
        rules.freeze_in(model := network())
        treatments(rules, model)


def test_adapters_compute_and_merge_as_pefts_own():
    import peft

    ours, image = network().eval(), torch.rand(2, 3, 9, 9)
    theirs = peft.get_peft_model(
        copy.deepcopy(ours), peft.LoraConfig(r=2, lora_alpha=2, target_modules=["0", "2", "3"])
    )
    lora.add_adapters(ours, 2)
    for parameter in ours.parameters():
        if parameter.requires_grad:
            nn.init.normal_(parameter)
    theirs.base_model.model.load_state_dict(ours.state_dict())
    torch.testing.assert_close(ours(image), theirs(image), atol=1e-4, rtol=1e-4)
    torch.testing.assert_close(
        lora.merged_state(ours.state_dict()), dict(theirs.merge_and_unload().state_dict())
    )


def test_layers_that_peft_cannot_know_are_adapted_and_merged():
    class Awkward(nn.Module):
        def __init__(self):
            super().__init__()
            self.enlarge = Upsample(4)  # a convolution with a constructor and a forward of its own
            self.spread = nn.Conv2d(4, 4, 3, padding="same", dilation=2)
            self.attention = nn.MultiheadAttention(4, 2)  # reads its last layer's weight without calling it

        def forward(self, image):
            tokens = self.spread(self.enlarge(image)).flatten(2).permute(2, 0, 1)
            return self.attention(tokens, tokens, tokens)[0]

    torch.manual_seed(0)
    adapted, merged, image = Awkward(), Awkward(), torch.rand(2, 4, 3, 3)
    lora.add_adapters(adapted, 2)
    trained = [each for each in adapted.parameters() if each.requires_grad]
    for parameter in trained:
        nn.init.normal_(parameter, std=0.3)
    merged.load_state_dict(lora.merged_state(adapted.state_dict()))
    torch.testing.assert_close(adapted(image), merged(image))
    assert len(trained) == 6
    assert all(each.any() for each in torch.autograd.grad(adapted(image).square().sum(), trained))


def test_a_frozen_norm_keeps_its_statistics(lab, small, cli, tmp_path):
    option = lab(
        {"model/mine": "_target_: parts.Net\nnorm: {_target_: torch.nn.BatchNorm2d, _partial_: true}"}
    )
    settings = [*small, "model=mine", "parameters.freeze=[first.*,norm.*]", "trainer.val_check_interval=2"]
    cli.run(
        "train",
        option,
        *settings,
        "trainer.num_sanity_val_steps=1",
        "checkpoint.keep_every=2",
        f"run_dir={tmp_path / 'run'}",
    )
    early, late = (
        checkpoint(tmp_path / "run", name)["state_dict"] for name in ("step_00000002.ckpt", "last.ckpt")
    )
    assert {key.split(".")[1] for key in late if not torch.equal(early[key], late[key])} == {"middle", "last"}
    assert late["model.norm.num_batches_tracked"] == 0


@pytest.mark.slow
def test_everything_at_once_resumes_exactly_and_moves_between_strategies(lab, small, cli, tmp_path):
    recipe = """
    # @package _global_
    defaults: [override /optimizer: adamw, override /scheduler: torchs, override /callbacks: brake]
    optimizer: {eps: 1.0e-2, lr: 0.05}
    model: {drop_path: 0.0}
    parameters:
      lora_rank: 2
      freeze: [conv_first.*]
      groups:
        attention: {match: ["*.attn.*"], lr_factor: 2.0}
        tail: {match: [upsample.*], lr_factor: 0.5, weight_decay: 0.0}
    trainer: {max_steps: 8, gradient_clip_val: 0.01}
    """
    files = {"experiment/all": recipe, "callbacks/brake": "_target_: parts.Brake"}
    option = lab(files | {"scheduler/torchs": "_target_: torch.optim.lr_scheduler.ExponentialLR\ngamma: 0.9"})
    start = (
        cli.run("train", *small, "model.drop_path=0", f"run_dir={tmp_path / 'start'}").run_dir
        / "checkpoints/last.ckpt"
    )
    settings = [
        option,
        *small,
        "experiment=all",
        f"weights={start}",
        "data.batch_size=2",
        "data.global_batch_size=4",
    ]
    whole = cli.run("train", *settings, f"run_dir={tmp_path / 'whole'}").run_dir
    groups = checkpoint(whole)["optimizer_states"][0]["param_groups"]
    assert [group["name"] for group in groups] == ["default", "attention", "tail"]
    assert all(
        ".lora_" in name and "conv_first" not in name for group in groups for name in group["param_names"]
    )

    def stop_at(step, *arguments, ranks=1):
        stopped = cli.start("train", *arguments, ranks=ranks, patch=signal_in_step(step)).wait()
        assert set(stopped.codes) == {143}, stopped.output

    stop_at(4, *settings, f"run_dir={tmp_path / 'parts'}")
    cli.run("train", option, f"resume={tmp_path / 'parts'}")
    assert distance(tmp_path / "parts", whole) == 0

    moved = tmp_path / "moved"
    stop_at(2, *settings, "strategy=ddp_sharded", f"run_dir={moved}", ranks=2)
    stop_at(3, option, f"resume={moved}", "strategy=deepspeed", ranks=2)
    stop_at(5, option, f"resume={moved}", "strategy.stage=3", ranks=2)
    stop_at(7, option, f"resume={moved}", "strategy=ddp_sharded", ranks=2)
    cli.run("train", option, f"resume={moved}", "strategy=auto", "trainer.devices=1")
    assert distance(moved, whole) < 1e-5

    before, after = (
        taskzoo.load_model(file).state_dict() for file in (start, whole / "checkpoints/last.ckpt")
    )
    changed = {key for key in before if not torch.equal(before[key], after[key])}
    assert changed == {key for key in before if before[key].ndim > 1 and key.endswith("weight")} - {
        "conv_first.weight"
    }
    assert max((after[key] - before[key]).abs().max() for key in changed) > 1e-4
