"""Divides a model's parameters into named groups, by patterns over their names."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from typing import Any, NamedTuple

from torch import nn
from torch.nn.modules.batchnorm import _NormBase
from torch.optim import Optimizer

from taskzoo.core.adversarial import GROUP, Adversary
from taskzoo.core.protocols import HasBlocks, offers
from taskzoo.errors import UserError
from taskzoo.io.kinds import some

#: Takes a list of parameters, or a list of groups as torch's optimizers do.
OptimizerFactory = Callable[[list[Any]], Optimizer]


@dataclass(frozen=True)
class GroupRule:
    """Parameters that have a rate or a decay of their own.

    Args:
        match: shell patterns over the model's parameter names.
        lr_factor: multiplies the optimizer's rate.
        weight_decay: replaces the optimizer's; None keeps it.
    """

    match: Sequence[str]
    lr_factor: float = 1.0
    weight_decay: float | None = None


class GroupSettings(NamedTuple):
    """What the parameters of one group have in common."""

    name: str
    lr_factor: float
    weight_decay: float | None


@dataclass(frozen=True)
class ParameterRules:
    """How each parameter is trained. A pattern that matches nothing is an error.

    Args:
        freeze: patterns of the parameters that are not trained.
        no_decay: patterns of those without weight decay; `auto` is norms and biases.
        groups: rules by name. A parameter follows the first that matches it.
        layer_decay: each block's rate is this times that of the block after it.
    """

    freeze: Sequence[str] = ()
    no_decay: Sequence[str] | str = ()
    groups: Mapping[str, GroupRule] = field(default_factory=dict)
    layer_decay: float | None = None

    def freeze_in(self, model: nn.Module) -> list[nn.Module]:
        """Freeze what `freeze` matches. Return the frozen norm layers, whose statistics must stay as well."""
        parameters = dict(model.named_parameters())
        frozen = {parameters[name] for name in _matching("parameters.freeze", self.freeze, list(parameters))}
        for parameter in frozen:
            parameter.requires_grad_(False)
        if frozen and not any(each.requires_grad for each in parameters.values()):
            raise UserError("parameters.freeze leaves nothing to train. Use a narrower pattern.")
        norms = (each for each in model.modules() if isinstance(each, _NormBase) and each.affine)
        return [norm for norm in norms if frozen.issuperset(norm.parameters())]

    def divide(self, model: nn.Module) -> dict[GroupSettings, list[nn.Parameter]]:
        """Return the trained parameters by group. The first group has the optimizer's own rate, if any has."""
        trained = {name: each for name, each in model.named_parameters() if each.requires_grad}
        if not trained:
            raise UserError(f"model: {type(model).__name__} has no parameter to train.")
        rule_names = self._rule_names(list(trained))
        undecayed = self._undecayed(trained)
        from_top = _blocks_from_top(model) if self.layer_decay else {}
        groups: dict[GroupSettings, list[nn.Parameter]] = {}
        for name, parameter in trained.items():
            label = rule_names.get(name, "default")
            rule = self.groups[label] if name in rule_names else GroupRule(())
            factor = rule.lr_factor
            decay = rule.weight_decay
            if self.layer_decay and from_top[parameter]:
                label += f".depth_{from_top[parameter]}"
                factor *= self.layer_decay ** from_top[parameter]
            if name in undecayed:
                label += ".no_decay"
                decay = 0.0
            groups.setdefault(GroupSettings(label, factor, decay), []).append(parameter)
        return dict(sorted(groups.items(), key=lambda group: group[0].lr_factor != 1))

    def optimizer_for(
        self,
        model: nn.Module,
        make: OptimizerFactory,
        adversary: Adversary | None = None,
        auxiliary: Sequence[nn.Parameter] = (),
    ) -> Optimizer:
        """The rules cover the model alone. `auxiliary` joins the default group, and a discriminator is the last."""
        groups = self.divide(model)
        if auxiliary:
            groups.setdefault(GroupSettings("default", 1.0, None), []).extend(auxiliary)
        if adversary is not None:
            if GROUP in self.groups:
                raise UserError(
                    f"parameters.groups.{GROUP}: the discriminator has that name. Choose another."
                )
            groups[GroupSettings(GROUP, 1.0, None)] = adversary.trained_parameters()
        elif not (self.groups or self.no_decay or self.layer_decay):
            return make(*groups.values())
        optimizer = make([{"name": each.name, "params": members} for each, members in groups.items()])
        for settings, group in zip(groups, optimizer.param_groups, strict=True):
            group["lr"] *= settings.lr_factor
            if settings.weight_decay is None:
                continue
            if "weight_decay" not in group:
                raise UserError("parameters: this optimizer has no weight_decay to set. Leave that key out.")
            group["weight_decay"] = settings.weight_decay
        if adversary is not None and adversary.lr is not None:
            optimizer.param_groups[-1]["lr"] = adversary.lr
        return optimizer

    def _rule_names(self, names: list[str]) -> dict[str, str]:
        chosen: dict[str, str] = {}
        for label, rule in self.groups.items():
            key = f"parameters.groups.{label}"
            free = _matching(f"{key}.match", rule.match, names) - chosen.keys()
            if not free:
                raise UserError(f"{key} gets no parameter that an earlier group has not taken. Put it first.")
            chosen |= dict.fromkeys(free, label)
        return chosen

    def _undecayed(self, trained: Mapping[str, nn.Parameter]) -> set[str]:
        if self.no_decay == "auto":
            return {name for name, each in trained.items() if each.ndim <= 1 or name.endswith("bias")}
        return _matching("parameters.no_decay", self.no_decay, list(trained))


def _matching(key: str, patterns: Sequence[str], names: Sequence[str]) -> set[str]:
    matched: set[str] = set()
    for pattern in [patterns] if isinstance(patterns, str) else patterns:
        found = {name for name in names if fnmatchcase(name, pattern)}
        if not found:
            starts = list(dict.fromkeys(name.partition(".")[0] + ".*" * ("." in name) for name in names))
            raise UserError(
                f"{key}: {pattern} matches none of the parameters that it could apply to. "
                f"Their names are like {names[0]}, and begin with {some(starts, 8)}."
            )
        matched |= found
    return matched


def _blocks_from_top(model: nn.Module) -> dict[nn.Parameter, int]:
    """Count, for each parameter, the blocks between it and the output. Order of definition stands for depth."""
    blocks = model.blocks() if offers(model, HasBlocks) else list(_layers(model))
    block_of = {parameter: block for block in blocks for parameter in block.parameters()}
    unseen = set(block_of.values())
    depth = 0
    depths = {}
    for parameter in model.parameters():
        if (block := block_of.get(parameter)) in unseen:
            unseen.discard(block)
            depth += 1
        is_head = block is None and not unseen
        depths[parameter] = depth + is_head
    top = max(depths.values())
    return {parameter: top - each for parameter, each in depths.items()}


def _layers(module: nn.Module) -> Iterator[nn.Module]:
    for child in module.children():
        yield from _layers(child) if isinstance(child, nn.Sequential | nn.ModuleList) else [child]
