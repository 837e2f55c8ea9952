"""The one owner of what checkpoints and exports hold. docs/compatibility.md describes the formats."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field, fields
from pathlib import Path
from typing import TYPE_CHECKING, Any

from taskzoo import __version__
from taskzoo.errors import UserError
from taskzoo.io.tensor_names import under

if TYPE_CHECKING:  # the config imports this module, and answers typos before torch is loaded
    from torch import Tensor

FORMAT = 2
ENTRY = "taskzoo"
#: The baseline that a fine-tuned model began as. Unlike the others, it does not follow from the data.
STARTING_MODEL = "starting model"
LIBRARY_PREFIX = "taskzoo_library_prefix"
#: Format 1 names a model only by its config option.
FORMAT_1_MODELS = {
    "flownets": "taskzoo.models.flownet.FlowNetS",
    "hrnet": "taskzoo.models.hrnet.HRNet",
    "raft": "taskzoo.models.raft.RAFT",
    "style_encoder": "taskzoo.models.style_encoder.StyleEncoder",
    "swinir": "taskzoo.models.swinir.SwinIR",
    "unet": "taskzoo.models.unet.UNet",
}

Tensors = dict[str, "Tensor"]
ParameterState = Mapping[str, Any]


@dataclass(frozen=True)
class Part:
    """A task, model or DataModule: the config option it came from, its arguments and its class."""

    name: str | None
    args: dict[str, Any] = field(default_factory=dict)
    #: Only ever compared with the classes that the user's own config names. Format 1 has none.
    target: str | None = None


@dataclass(frozen=True)
class Description:
    """The plain data from which a file's task and model are built again. A part that is None is not known."""

    task: Part | None = None
    model: Part | None = None
    data: Part | None = None
    step: int | None = None
    split: dict[str, Any] = field(default_factory=dict)
    run_dir: str | None = None
    #: The W&B run that the training logged to.
    logger: dict[str, Any] = field(default_factory=dict)
    #: The `optimizer`, `scheduler` and `parameters` settings that the saved rates belong to.
    recipe: dict[str, Any] = field(default_factory=dict)
    #: The task's arguments whose frozen networks an export carries.
    embedded: list[str] = field(default_factory=list)

    def to_plain(self) -> dict[str, Any]:
        return {"format": FORMAT, "version": __version__, **asdict(self)}

    @classmethod
    def from_plain(cls, entry: Any, path: Path) -> "Description":
        if not isinstance(entry, dict) or not isinstance(entry.get("format"), int):
            raise _damaged(path)
        if entry["format"] > FORMAT:
            raise UserError(
                f"{path} has format {entry['format']}, from taskzoo {entry.get('version')}, and this is "
                f"taskzoo {__version__}, which reads up to format {FORMAT}. Upgrade taskzoo."
            )
        values = {each.name: entry[each.name] for each in fields(cls) if each.name in entry}
        try:
            for key in ("task", "model", "data"):
                if (part := entry[key]) is not None:
                    values[key] = Part(part["name"], dict(part["args"]), part.get("target"))
        except (KeyError, TypeError, ValueError):
            raise _damaged(path) from None
        return cls(**values)


def without_extra_losses(arguments: Mapping[str, Any]) -> dict[str, Any]:
    """Return a task's saved arguments without the user's own losses, which only training and scoring need."""
    others = dict(arguments)
    if not isinstance(losses := others.get("losses"), dict):
        return others
    weights = {name: weight for name, weight in losses.items() if not isinstance(weight, dict)}
    del others["losses"]
    return others | {"losses": weights} if any(weights.values()) else others


def _damaged(path: Path) -> UserError:
    return UserError(f"{path} has a damaged taskzoo entry. Use another copy of the file.")


@dataclass(frozen=True)
class Checkpoint:
    """Reads and fills the dict that Lightning saves."""

    contents: dict[str, Any]
    path: Path = Path("checkpoint")  # for messages

    @property
    def is_described(self) -> bool:
        return ENTRY in self.contents

    @property
    def holds_task(self) -> bool:
        """Whether a task saved it, under the engine or under a user's own Trainer."""
        return self.is_described or {"state_dict", "baseline", "schedule"} <= self.contents.keys()

    @property
    def is_resumable(self) -> bool:
        return {ENTRY, "state_dict", "optimizer_states", "progress"} <= self.contents.keys()

    @property
    def description(self) -> Description:
        return Description.from_plain(self.contents[ENTRY], self.path) if self.is_described else Description()

    @property
    def step(self) -> int:
        return int(self.contents["global_step"])

    @property
    def state(self) -> Tensors:
        """The task's state dict: `model.*`, and `ema.*`, `adversary.*` and `auxiliary.*` if it has those."""
        if not isinstance(self.contents.get("state_dict"), dict):
            raise _damaged(self.path)
        return dict(self.contents["state_dict"])

    @property
    def has_average(self) -> bool:
        return bool(under("ema.", self.state))

    @property
    def network(self) -> Tensors:
        """The state of the network that is scored and used: the EMA, if there is one."""
        return under("ema.", self.state) or under("model.", self.state)

    @property
    def discriminator(self) -> Tensors:
        """Empty unless the run was adversarial."""
        return under("adversary.discriminator.", self.state)

    @property
    def auxiliary(self) -> Tensors:
        """Empty unless a loss had parameters of its own."""
        return under("auxiliary.", self.state)

    @property
    def baseline(self) -> Tensors:
        return dict(self.contents.get("baseline", {}))

    @property
    def starting_model(self) -> Tensors:
        """Empty unless the task scores the weights that its run began with."""
        return dict(self.contents.get("starting_model", {}))

    @property
    def schedule(self) -> dict[str, Any]:
        return dict(self.contents.get("schedule", {}))

    @property
    def rate_factors(self) -> dict[str, float]:
        return dict(self.contents.get("rate_factors", {}))

    @property
    def progress(self) -> dict[str, Any]:
        return dict(self.contents["progress"])

    @property
    def loss_scaler(self) -> dict[str, Any] | None:
        return self.contents.get("loss_scaler")

    @property
    def callback_states(self) -> dict[str, Any]:
        return dict(self.contents.get("callbacks", {}))

    @property
    def scheduler_states(self) -> list[dict[str, Any]]:
        return list(self.contents.get("lr_schedulers", []))

    @property
    def group_settings(self) -> list[dict[str, Any]]:
        """Each optimizer group's rate, momentum and the like."""
        groups = self.contents["optimizer_states"][0]["param_groups"]
        return [
            {key: group[key] for key in group if key not in ("params", "param_names")} for group in groups
        ]

    @property
    def trained_names(self) -> list[str]:
        """The parameters that the optimizer had. Format 1 does not name them."""
        groups = self.contents["optimizer_states"][0]["param_groups"]
        return [name for group in groups for name in group.get("param_names", ())]

    def optimizer_states(self, trained: Sequence[str]) -> dict[str, ParameterState]:
        """Return each parameter's optimizer state by name. Format 1 has no names, but the order of `trained`."""
        names = self.trained_names or trained
        return {names[index]: state for index, state in self.contents["optimizer_states"][0]["state"].items()}

    def drop_auxiliary(self) -> None:
        for key in self.auxiliary:
            del self.contents["state_dict"][f"auxiliary.{key}"]

    def describe(self, description: Description) -> None:
        self.contents[ENTRY] = description.to_plain()

    def store_baseline(self, baseline: Tensors) -> None:
        self.contents["baseline"] = {name: value.cpu() for name, value in baseline.items()}

    def store_starting_model(self, state: Tensors) -> None:
        self.contents["starting_model"] = {name: value.cpu() for name, value in state.items()}

    def store_rates(self, schedule: dict[str, Any], factors: dict[str, float]) -> None:
        self.contents["schedule"] = schedule
        self.contents["rate_factors"] = factors

    def store_loss_scaler(self, state: dict[str, Any]) -> None:
        self.contents["loss_scaler"] = state

    def store_progress(self, progress: dict[str, Any]) -> None:
        """Put the run's progress in the place of Lightning's, whose micro-batches depend on the device count."""
        self.contents["progress"] = progress
        self.contents.pop("loops", None)


def portable_optimizer_state(
    settings: Sequence[Mapping[str, Any]],
    names: Sequence[Sequence[str]],
    states: Mapping[str, ParameterState],
) -> dict[str, Any]:
    """Lay out the state of named groups as one plain, unsharded optimizer would save it."""
    position = {name: index for index, name in enumerate(name for group in names for name in group)}
    groups = [
        {**group, "params": [position[name] for name in members], "param_names": list(members)}
        for group, members in zip(settings, names, strict=True)
    ]
    return {
        "state": {position[name]: states[name] for name in position if name in states},
        "param_groups": groups,
    }


@dataclass(frozen=True)
class Export:
    """A safetensors file of ours."""

    description: Description
    network: Tensors
    baseline: Tensors
    #: Set where the file holds only a wrapped library's network, under that library's own names, so that the
    #: library reads it too. It is what the model's state dict has before each of those names.
    library_prefix: str | None = None

    @classmethod
    def read(cls, tensors: Tensors, metadata: Mapping[str, str], path: Path) -> "Export | None":
        """Return None for a file that is not ours."""
        if ENTRY not in metadata:
            return None
        try:
            entry = json.loads(metadata[ENTRY])
        except ValueError:
            raise _damaged(path) from None
        description = Description.from_plain(entry, path)
        if (prefix := metadata.get(LIBRARY_PREFIX)) is not None:
            return cls(description, {prefix + key: value for key, value in tensors.items()}, {}, prefix)
        return cls(description, under("model.", tensors), under("baseline.", tensors))

    def tensors(self, embedded: Mapping[str, Tensors]) -> Tensors:
        if self.library_prefix is not None:
            return under(self.library_prefix, self.network)
        parts = {"model": self.network, "baseline": self.baseline, **embedded}
        return {f"{prefix}.{key}": value for prefix, state in parts.items() for key, value in state.items()}

    def metadata(self) -> dict[str, str]:
        prefix = {} if self.library_prefix is None else {LIBRARY_PREFIX: self.library_prefix}
        return {ENTRY: json.dumps(self.description.to_plain())} | prefix
