"""Applies the typed values, after refusing the keys that no layer has."""

from collections.abc import Sequence
from typing import cast

from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from taskzoo.engine.config import tree
from taskzoo.engine.config.components import is_node
from taskzoo.engine.config.expansion import check_interpolations
from taskzoo.engine.config.nested import Config, as_text, contains, leaves, map_text, select
from taskzoo.engine.config.request import Request, Typed
from taskzoo.engine.config.sections import SET_BY_THE_ENGINE, TrainerSettings
from taskzoo.errors import MOST_LISTED, UserError, suggestion

#: Users name the entries of these themselves, so a new one needs no `+`.
OPEN_SECTIONS = ("sets.", "parameters.groups.", "model.arguments.")


def typed_values(request: Request) -> list[Typed]:
    return [
        each
        for each in request.overrides
        if not (each.sweeps or tree.is_group(each.key, request.config_dirs))
    ]


def refuse_unknown_keys(request: Request, *configs: Config) -> None:
    """Refuse a typed key that none of `configs` has. It needs no class, so a typo is answered at once."""
    added: list[str] = []
    for each in typed_values(request):
        if each.key.startswith(("hydra.", "hydra/")):
            raise UserError(
                f"{each.key} applies to sweeps only, with -m. To choose the folder, set run_dir=DIR."
            )
        section, _, name = each.key.partition(".")
        is_trainer_argument = section == "trainer" and name in (
            *TrainerSettings.model_fields,
            *SET_BY_THE_ENGINE,
        )
        parent = each.key.rpartition(".")[0]
        if name.endswith("._target_") and _is_plain_value(parent, configs):
            added.append(f"{parent}.")  # the user's own code replaces a plain value, and brings its own keys
        elif each.adds or is_node(each.value) or is_trainer_argument or _is_open(each.key, request, configs):
            added.append(f"{each.key}.")
        elif not (f"{each.key}.".startswith(tuple(added)) or any(contains(one, each.key) for one in configs)):
            raise UserError(_unknown_key(configs[0], each.key))


def _is_plain_value(key: str, configs: Sequence[Config]) -> bool:
    return any(contains(config, key) and not is_node(select(config, key)) for config in configs)


def _is_open(key: str, request: Request, configs: Sequence[Config]) -> bool:
    """Whether users name this entry themselves. A task says so by an empty dict as its argument's value."""
    section, *names = key.split(".")
    if section != "task" or len(names) < 2:
        return key.startswith(OPEN_SECTIONS)
    # An experiment or the weights may have filled that dict since.
    if (task := select(configs[0], "task.name")) in tree.options("task", request.config_dirs):
        configs = (*configs, tree.outline(request, {"task": task}).values)
    return any(select(config, f"task.{names[0]}") == {} for config in configs)


def _unknown_key(config: Config, key: str) -> str:
    known = [name for name, _ in leaves(config) if not name.endswith("_target_")] + list(tree.GROUPS)
    parent, _, last = key.rpartition(".")
    elsewhere = sorted(
        (name for name in known if name.rpartition(".")[2] == last),
        key=lambda name: not name.startswith(parent),
    )
    node = select(config, parent)
    if is_section := isinstance(node, dict) and node and parent:
        known = [f"{parent}.{name}" for name in node if name != "_target_"]
    advice = f"Did you mean {elsewhere[0]}?" if elsewhere else suggestion(key, known)
    if not advice.endswith("?") and len(known) > MOST_LISTED:
        listing = f"--cfg job -p {parent}" if is_section else "--cfg job"
        advice = f"None is like it. To see them all, run the command without it and with {listing}."
    option = select(config, f"{parent}.backend") or select(config, f"{parent}.name")
    return f"{key} is not a key{f' of {parent}={option}' if option else ''}. {advice}"


def apply(config: Config, request: Request) -> Config:
    """Return `config` with the typed values on top, as Hydra's `++` and `~` would."""
    check_interpolations(config)  # OmegaConf resolves the one that a typed value replaces
    result = OmegaConf.create(config)
    for typed in typed_values(request):
        parent, _, name = typed.key.rpartition(".")
        try:
            if not typed.deletes:
                # A typed ??? is a name, such as a keypoint's, and not a missing value.
                value = map_text(typed.value, lambda text: as_text(text) if text == "???" else text)
                OmegaConf.update(
                    result, typed.key, as_text(typed.value) if typed.verbatim else value, force_add=True
                )
            elif select(config, typed.key) is not None:  # null already means that it is not set
                if typed.value is not None and typed.value != (found := OmegaConf.select(result, typed.key)):
                    raise ValueError(f"its value is {found}")
                del OmegaConf.select(result, parent)[name]
        except (OmegaConfBaseException, ValueError, TypeError) as error:
            raise UserError(f"Cannot apply {typed.text}: {str(error).splitlines()[0].rstrip('.')}.") from None
    return cast(Config, OmegaConf.to_container(result))
