"""No saved file names code to run: it may only pick among the classes that the user's own config names."""

import logging
import pkgutil
from collections.abc import Mapping
from functools import cached_property
from pathlib import Path
from typing import Any

import yaml

from taskzoo.engine.config.components import is_node, nodes_in
from taskzoo.engine.config.expansion import read_yaml
from taskzoo.engine.config.request import Request
from taskzoo.errors import UserError
from taskzoo.io.files import OUTPUT_MARKER

log = logging.getLogger(__name__)

#: Classes in these packages need no config that names them, if they are of one of the kinds below.
STOCK_PACKAGES = ("taskzoo.", "torch.nn.", "torch.optim.", "pytorch_lightning.")
STOCK_KINDS = (
    "torch.nn.Module",
    "torch.optim.Optimizer",
    "torch.optim.lr_scheduler.LRScheduler",
    "taskzoo.core.schedules.Schedule",
    "pytorch_lightning.LightningDataModule",
    "pytorch_lightning.Callback",
    "pytorch_lightning.loggers.Logger",
    "pytorch_lightning.profilers.Profiler",
)
#: Targets that load whatever code one of their arguments names.
CODE_LOADERS = {
    **{f"hydra.utils.get_{kind}": "path" for kind in ("class", "method", "static_method", "object")},
    "torch.hub.load": "repo_or_dir",
}


def _code_named_by(node: Mapping[str, Any]) -> str:
    target = str(node["_target_"])
    if target not in CODE_LOADERS:
        return target
    return f"{target}({node.get(CODE_LOADERS[target]) or node.get('_args_')})"


def _is_stock(target: str) -> bool:
    if not target.startswith(STOCK_PACKAGES) or "__" in target:
        return False
    try:
        found = pkgutil.resolve_name(target)
    except (ImportError, AttributeError, ValueError):
        return False
    return isinstance(found, type) and issubclass(found, tuple(map(pkgutil.resolve_name, STOCK_KINDS)))


class KnownCode:
    """The targets that a command's own words and config folders name."""

    def __init__(self, request: Request, saved_in: Path) -> None:
        self.request = request
        self.saved_in = saved_in

    @cached_property
    def _named(self) -> set[str]:
        sources: list[Any] = []
        for each in self.request.overrides:
            sources.append({"_target_": each.value} if each.key.endswith("_target_") else each.value)
        for file in (file for folder in self.request.config_dirs for file in folder.rglob("*.yaml")):
            # A run folder below a config folder holds saved files, not the user's own.
            if file.is_file() and not file.with_name(OUTPUT_MARKER).exists():
                try:
                    sources.append(read_yaml(file))
                except (yaml.YAMLError, UserError):  # Composing reports it, if the file is used
                    continue
        return {_code_named_by(node) for node in nodes_in(sources)}

    def vetted(self, key: str, value: Any) -> Any:
        """Return a saved `value`, having made sure of every `_target_` in it."""
        if isinstance(value, list | tuple):
            return [self.vetted(f"{key}.{index}", each) for index, each in enumerate(value)]
        if not isinstance(value, dict):
            return value
        vetted = {name: self.vetted(f"{key}.{name}".lstrip("."), each) for name, each in value.items()}
        return vetted | {"_target_": self._target(key, value)} if is_node(value) else vetted

    def _target(self, key: str, node: Mapping[str, Any]) -> str:
        code = _code_named_by(node)
        if code in self._named or _is_stock(code):
            return str(node["_target_"])
        namesakes = [each for each in self._named if each.rpartition(".")[2] == code.rpartition(".")[2]]
        if len(namesakes) == 1 and node["_target_"] not in CODE_LOADERS and not _is_stock(namesakes[0]):
            log.info("%s was %s, which your config now names as %s.", key, code, namesakes[0])
            return namesakes[0]
        raise UserError(
            f"{self.saved_in} needs {code} for {key}, and a saved file may not name code to run. "
            f"Add the --config-dir whose YAML names it, or type {key}._target_={node['_target_']} yourself."
        )
