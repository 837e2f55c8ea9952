"""Hydra's process-wide state, borrowed for one call, and its view of the user's config folders."""

import functools
import os
import re
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, ClassVar, cast

import hydra
import yaml
from hydra._internal.config_repository import ConfigRepository
from hydra._internal.core_plugins.file_config_source import FileConfigSource
from hydra._internal.defaults_list import create_defaults_list
from hydra._internal.utils import create_config_search_path
from hydra.conf import HydraConf
from hydra.core.default_element import ResultDefault
from hydra.core.global_hydra import GlobalHydra
from hydra.core.hydra_config import HydraConfig
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.plugins import Plugins
from hydra.errors import HydraException
from hydra.plugins.config_source import ConfigResult
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from taskzoo.engine.config.expansion import check_interpolations, check_yaml
from taskzoo.engine.config.nested import as_text
from taskzoo.engine.config.request import Request, quote
from taskzoo.errors import UserError

#: A sweep tells each job its number here.
JOB_NUMBER_VARIABLE = "TASKZOO_JOB_NUMBER"
_PACKAGE_LINE = re.compile(r"\ufeff?(?:\s*(?:---|#).*\n)*?\s*(?:---\s*)?#\s*@package\s+(\S+)")


def declared_package(file: Path) -> str | None:
    match = _PACKAGE_LINE.match(file.read_text(encoding="utf-8"))
    return match[1] if match else None


class UserFolder(FileConfigSource):
    """Hydra's own source misses a `# @package` line that follows `---`, a comment or a byte-order mark."""

    @staticmethod
    def scheme() -> str:
        return "folder"

    def load_config(self, config_path: str) -> ConfigResult:
        file = Path(self.path, self._normalize_file_name(config_path))
        check_yaml(file)
        result = super().load_config(config_path)
        if not OmegaConf.is_dict(result.config):
            raise UserError(f"{file} holds a list. Write its entries as key: value.")
        check_interpolations(OmegaConf.to_container(result.config), str(file))
        return replace(result, header=result.header | {"package": declared_package(file)})


def search_path(config_dirs: Sequence[Path]) -> str:
    """Return the override that adds these folders, and let a `_target_` name modules in or beside them."""
    Plugins.instance().register(UserFolder)
    for folder in config_dirs:
        sys.path += [path for path in (str(folder), str(folder.parent)) if path not in sys.path]
    return f"hydra.searchpath=[{','.join(quote(f'folder://{folder}') for folder in config_dirs)}]"


class _Repository(ConfigRepository):
    """Parses each file once in a process, and one of the user's again if it has changed."""

    _parsed: ClassVar[dict[tuple[str | bytes, ...], ConfigResult | None]] = {}

    def __init__(self, config_dirs: Sequence[Path]) -> None:
        search_path(config_dirs)
        paths = create_config_search_path("pkg://taskzoo.conf")
        for folder in config_dirs:
            paths.prepend("user", f"folder://{folder}", anchor="schema")
        super().__init__(paths)
        self.config_dirs = config_dirs

    def load_config(self, config_path: str) -> ConfigResult | None:
        file = find_file(config_path, self.config_dirs)
        key = (config_path, file.read_bytes()) if file else (config_path,)
        if key not in self._parsed:
            self._parsed[key] = super().load_config(config_path)
        return self._parsed[key]


def find_file(name: str, folders: Sequence[Path]) -> Path | None:
    files = (folder / f"{name.removesuffix('.yaml')}.yaml" for folder in folders)
    return next(filter(os.path.isfile, files), None)


def defaults_list(
    command: str, overrides: Sequence[str], config_dirs: Sequence[Path]
) -> list[tuple[ResultDefault, Any]]:
    """Return the files that Hydra would merge, in its order, each with its contents."""
    with composing():
        repository = _Repository(config_dirs)
        parsed = OverridesParser.create().parse_overrides(list(overrides))
        # Hydra's own files take as long as ours, and only a file of the user's can choose among them.
        entries = create_defaults_list(
            repository, command, parsed, prepend_hydra=bool(config_dirs), skip_missing=False
        )
        loaded = ((each, repository.load_config(each.config_path or "")) for each in entries.defaults)
        return [(each, file.config) for each, file in loaded if file]


@contextmanager
def composing() -> Iterator[None]:
    """Make `hydra.compose` work on our tree, and turn its errors into messages."""
    callers = GlobalHydra.instance().hydra  # a program that uses Hydra itself may be calling
    GlobalHydra.instance().clear()
    try:
        with hydra.initialize_config_module("taskzoo.conf", version_base="1.3"):
            yield
    except (HydraException, OmegaConfBaseException, yaml.YAMLError, UnicodeError) as error:
        reason = str(error).split("Config search path")[0].strip()
        raise UserError(f"The config files do not compose: {reason}") from None
    except RecursionError:
        raise UserError(
            "The config files do not compose: a file's defaults list leads back to that file, or its values "
            "are nested too deeply."
        ) from None
    finally:
        GlobalHydra.instance().hydra = callers


def run_hydra_main(function: Callable[[Any], Any], command: str, arguments: Sequence[str]) -> None:
    """Hand Hydra a command line, as if `function` were decorated with `hydra.main`."""
    typed = sys.argv
    sys.argv = [typed[0], *arguments]
    try:
        hydra.main("pkg://taskzoo.conf", command, version_base="1.3")(function)()
    finally:
        sys.argv = typed


@dataclass(frozen=True)
class Runtime:
    """What `${hydra:...}` and `HydraConfig.get()` tell of a command. It is slow to build, and few commands ask."""

    request: Request
    choices: Mapping[str, Any]
    run_dir: Path
    cwd: str = field(default_factory=os.getcwd)

    @functools.cached_property
    def hydra(self) -> DictConfig:
        command = self.request.command
        texts = [each.text for each in self.request.without("run_dir", "resume").overrides]
        job_number = os.environ.get(JOB_NUMBER_VARIABLE)
        values = {
            "mode": RunMode.RUN if job_number is None else RunMode.MULTIRUN,
            "run": {"dir": str(self.run_dir)},
            "overrides": {"task": texts},
            "job": {"name": command, "config_name": command, "override_dirname": ",".join(sorted(texts))}
            | ({} if job_number is None else {"num": int(job_number), "id": job_number}),
            "runtime": {"cwd": self.cwd, "output_dir": str(self.run_dir), "version": hydra.__version__}
            | {"choices": {group.lstrip("+"): choice for group, choice in self.choices.items()}},
        }
        node: DictConfig = OmegaConf.create({"hydra": OmegaConf.merge(HydraConf, as_text(values))}).hydra
        OmegaConf.set_readonly(node, True)
        return node


@contextmanager
def running(runtime: Runtime) -> Iterator[None]:
    callers = HydraConfig.instance().cfg
    HydraConfig.instance().cfg = cast(HydraConf, runtime)  # Hydra reads only its `hydra`
    try:
        yield
    finally:
        HydraConfig.instance().cfg = callers
