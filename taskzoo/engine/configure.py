"""From a request to settings: the weights or the saved run that it names, the options, and then the layers."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Generic

from typing_extensions import TypeVar

from taskzoo.core.checkpoint import Description
from taskzoo.engine.config import layers, options, stored, tree, user_files
from taskzoo.engine.config.draft import ConfigDraft
from taskzoo.engine.config.hydra_session import running
from taskzoo.engine.config.nested import Config, assign, select
from taskzoo.engine.config.overrides import refuse_unknown_keys
from taskzoo.engine.config.request import COPY_KEY, Request, parse, quote
from taskzoo.engine.config.resume import Change, newly_typed, resumed_draft
from taskzoo.engine.config.settings import Settings
from taskzoo.engine.run.folder import RunFolder
from taskzoo.errors import UserError, check_local
from taskzoo.io.limits import set_limits
from taskzoo.io.urls import hide_secret, is_url, without_known_secrets

if TYPE_CHECKING:
    from taskzoo.engine.checkpoint.weights import Weights

log = logging.getLogger(__name__)

SettingsT = TypeVar("SettingsT", bound=Settings, default=Settings, covariant=True)


@dataclass(frozen=True)
class Invocation(Generic[SettingsT]):
    """All that a command is given."""

    settings: SettingsT
    draft: ConfigDraft
    weights: "Weights | None" = None
    #: Every override that the run has been given, in this command and in those that it resumes.
    overrides: tuple[str, ...] = ()
    #: In a resumed run, the typed values that are not the saved ones.
    changes: dict[str, Change] = field(default_factory=dict)

    @property
    def request(self) -> Request:
        return self.draft.request

    def in_folder(self, run_dir: Path) -> "Invocation[SettingsT]":
        """Fill in the interpolations that depend on a folder which was made for this command."""
        return self if self.settings.run_dir else replace(self, settings=self.draft.settings(run_dir))  # type: ignore[arg-type]

    @contextmanager
    def hydra_runtime(self) -> Iterator[None]:
        """Let users' code ask `HydraConfig.get()` about the command."""
        with running(self.draft.hydra_runtime(self.settings.run_dir)):
            yield


def configure(request: Request) -> Invocation:
    """Return the checked settings of a command, and put its limits on files into force."""
    request = _with_restored_folder(request.with_our_keys())
    weights = None
    changes: dict[str, Change] = {}
    overrides = [each.text for each in request.without("resume", "run_dir").overrides]
    if (folder := _folder_to_resume(request)) is not None:
        earlier = folder.read("overrides.yaml", [])
        draft, changes = resumed_draft(
            stored.migrated(folder.read("config.yaml")), request, earlier, folder.path
        )
        overrides = earlier + [each.text for each in newly_typed(request, earlier).overrides]
    elif (named := _named_weights(request)) is not None:
        from taskzoo.engine.checkpoint.weights import read_named  # here, as it imports torch

        weights = read_named(named, request)
        draft = new_draft(request, weights.description, weights.path)
    else:
        draft = new_draft(request)
    settings = draft.settings()
    if weights is None and request.command in ("eval", "predict"):
        weights = _empty_weights(settings)
    _warn_of_unannotated_paths(settings)
    set_limits(**settings.limits.model_dump())
    return Invocation(settings, draft, weights, tuple(map(without_known_secrets, overrides)), changes)


def new_draft(request: Request, saved: Description | None = None, saved_in: Path = Path()) -> ConfigDraft:
    """Compose the config, and layer it from the bottom up. `saved` describes the weights in the file `saved_in`."""
    choices, preset = options.decide(request, saved, saved_in)
    composition = tree.compose(request.command, choices, request.config_dirs)
    if saved is None:  # early, so that a typo is answered before any class is imported
        refuse_unknown_keys(request, composition.config)
    draft = user_files.with_user_files(composition, request)
    taken: Config = {}
    if saved is not None:
        draft, taken = layers.under_weights(draft, saved, saved_in, composition.files)
        refuse_unknown_keys(request, draft.config)
    draft = layers.with_typed_values(draft)
    draft.config["preset"] = preset
    if preset != "full":
        assign(draft.config, "data.demo", True)
    layers.drop_inherited_keys(draft.config, composition, request, taken)
    if request.command in ("eval", "predict", "export"):
        draft = layers.for_inference(draft)
    draft.check_extra_keys(composition.user_files)
    draft.check_shared_keys()
    return draft


def _warn_of_unannotated_paths(settings: Settings) -> None:
    """Only an annotation makes an argument a path, and a missing one would go unnoticed."""
    built = (settings.task, settings.model, settings.data, *settings.logger, *settings.callbacks)
    for component in built:
        for name, value in component.arguments.items():
            looks_like_path = isinstance(value, str) and name.endswith(("root", "_file"))
            if looks_like_path and name not in component.path_arguments():
                log.warning(
                    "%s.%s is passed as plain text: it is not made absolute, and does not count as your data. "
                    "If it is a path, annotate it as Path in %s.",
                    *(component.key, name, component.target),
                )


def _empty_weights(settings: Settings) -> "Weights | None":
    """A classical method, whose class says `needs_no_weights`, runs without a file."""
    from taskzoo.engine.checkpoint.weights import Weights  # here, as it imports torch

    if not getattr(settings.model.factory, "needs_no_weights", False):
        return None
    return Weights(Path(settings.model.name), Description(), {})


def _named_weights(request: Request) -> str | None:
    named = request.values.get("weights")
    if "weights" not in request.values or str(named).startswith("${"):
        named = named or tree.outline(request, tree.typed_choices(request)).values["weights"]
    if "${" in str(named) and not any(each.key == "weights" and each.verbatim for each in request.overrides):
        named = new_draft(request).resolved()["weights"]
    check_local("weights", named)
    return None if named is None else str(named)


def named_copy(request: Request) -> str | None:
    """Return `checkpoint.copy_to` if this command's own words or YAML files give it, and not a saved file."""
    named = request.values.get(COPY_KEY)
    if COPY_KEY not in request.values and request.config_dirs:
        named = select(tree.outline(request, tree.typed_choices(request)).values, COPY_KEY)
    if "${" in str(named):
        named = select(new_draft(request).resolved(), COPY_KEY)
    return hide_secret(named) if is_url(named) else None


def _with_restored_folder(request: Request) -> Request:
    """Bring a run that is to be resumed from its copy onto this machine, and name its folder in the URL's place."""
    resume = request.values.get("resume") if request.command == "train" else None
    if "${" in str(resume) and not any(each.key == "resume" and each.verbatim for each in request.overrides):
        resume = new_draft(request).resolved()["resume"]
    if not is_url(url := named_copy(request) if resume == "auto" else resume):
        return request
    from taskzoo.engine.run import offsite  # here, as it imports NumPy

    folder = _typed_folder(request, "run_dir")
    if resume == "auto":
        if folder is not None:
            offsite.restore(url, folder)
        return request
    folder = folder or offsite.default_folder(url)
    if not offsite.restore(url, folder):
        raise UserError(f"resume: {url} holds no copy of a run. Name the URL that checkpoint.copy_to had.")
    words = [f"resume={quote(str(folder))}", *[f"{COPY_KEY}={quote(url)}"] * (COPY_KEY not in request.values)]
    return replace(request, overrides=(*request.without("resume").overrides, *map(parse, words)))


def _folder_to_resume(request: Request) -> RunFolder | None:
    """Return the folder of the saved run that `resume=` names, or None if a new run is to start."""
    resume = request.values.get("resume")
    if resume is None or request.command != "train":
        return None
    run_dir = _typed_folder(request, "run_dir")
    path = run_dir if resume == "auto" else _typed_folder(request, "resume")
    if path is None:
        raise UserError("resume=auto needs a fixed folder to look in. Add run_dir=DIR.")
    if run_dir not in (None, path):
        raise UserError("A resumed run stays in its folder. Leave run_dir out, or copy the folder first.")
    folder = RunFolder(path)
    saved = folder.read("config.yaml")
    if saved is None and resume != "auto":
        raise UserError(f"resume: {path} is not a run folder. Name the folder that holds config.yaml.")
    if saved is not None and not (isinstance(saved, dict) and "resume" in saved):
        raise UserError(f"resume: {path} does not hold a training run.")
    return None if saved is None else folder


def _typed_folder(request: Request, key: str) -> Path | None:
    typed = {each.key: each for each in request.overrides}.get(key)
    if typed is not None and typed.verbatim:
        return Path(typed.value).expanduser().absolute()
    if typed is None and request.values["resume"] != "auto":
        return None
    # An interpolation, or a folder that a recipe names.
    folder = new_draft(request).resolved()[key]
    return None if folder is None else Path(folder)
