"""A config node that names a class or a function with `_target_`, and its arguments."""

import copy
import inspect
import pkgutil
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, TypeGuard, TypeVar

from taskzoo.core.annotations import OWN_TEXT, check_finite, check_kind, takes_path
from taskzoo.core.checkpoint import Part
from taskzoo.engine.config.nested import map_text
from taskzoo.errors import UserError, suggestion

BuiltT = TypeVar("BuiltT")

#: Hydra's instructions, which are no arguments.
INSTRUCTIONS = ("_target_", "_args_", "_partial_", "_convert_", "_recursive_")
#: What a checkpoint has in the place of a secret.
WITHHELD = "<from the environment>"
LIBRARIES = ("torch.", "pytorch_lightning.")
#: Other code may have a use for NaN or infinity that we cannot know.
FINITE_PACKAGES = ("taskzoo.", "torch.optim.")


def is_node(value: object) -> TypeGuard[dict[str, Any]]:
    return isinstance(value, dict) and "_target_" in value


def nodes_in(value: Any) -> Iterator[Mapping[str, Any]]:
    """Yield every node with a `_target_`, at any depth."""
    if is_node(value):
        yield value
    if isinstance(value, Mapping | list):
        for each in value.values() if isinstance(value, Mapping) else value:
            yield from nodes_in(each)


def import_target(key: str, target: object) -> Callable[..., Any]:
    try:
        found: Callable[..., Any] = pkgutil.resolve_name(str(target))
    except (ImportError, AttributeError, ValueError) as error:
        raise UserError(
            f"{key}._target_: cannot import {target} ({error}). "
            "Modules are looked for in each --config-dir, and beside it."
        ) from error
    if not callable(found):
        raise UserError(f"{key}._target_: {target} is neither a class nor a function.")
    return found


def is_same_class(part: Part, node: Any) -> bool:
    """Whether a node builds what was saved. A part without a class is known by its option."""
    if not is_node(node):
        return False
    if part.target is None:
        return bool(node.get("name") == part.name)
    if part.target.rpartition(".")[2] != node["_target_"].rpartition(".")[2]:
        return False
    factory = import_target("", node["_target_"])  # a class may have several import paths
    return part.target in (node["_target_"], f"{factory.__module__}.{factory.__qualname__}")


def parameters_of(factory: Callable[..., Any]) -> dict[str, inspect.Parameter]:
    """Return the arguments that it names, following a constructor's **kwargs to the base classes."""
    functions = [factory]
    if isinstance(factory, type):
        functions = [vars(base)["__init__"] for base in factory.__mro__[:-1] if "__init__" in vars(base)]
    found: dict[str, inspect.Parameter] = {}
    for function in functions:
        listed = _signature(function).parameters
        for name, each in listed.items():
            if name != "self" and each.kind in (each.POSITIONAL_OR_KEYWORD, each.KEYWORD_ONLY):
                found.setdefault(name, each)
        if not _takes_any_keyword(function):
            break
    return found


def _signature(function: Callable[..., Any]) -> inspect.Signature:
    try:
        return inspect.signature(function)
    except ValueError:  # written in C
        return inspect.signature(lambda *args, **kwargs: None)


def _is_ours(code: object) -> bool:
    return str(getattr(code, "__module__", "")).startswith("taskzoo.")


def _takes_any_keyword(function: Callable[..., Any]) -> bool:
    return any(each.kind is each.VAR_KEYWORD for each in _signature(function).parameters.values())


@dataclass(frozen=True)
class Component:
    """Something to build. Its arguments cannot be changed, only replaced in a copy."""

    key: str  # its place in the config, such as `model` or `callbacks.early_stopping`
    name: str  # a label: the option that it came from
    target: str
    _arguments: Mapping[str, Any]
    #: The places among its arguments whose text no checkpoint may hold.
    secrets: tuple[tuple[str, ...], ...] = ()

    @classmethod
    def of(cls, key: str, node: Any, label: str = "name") -> "Component":
        """`label` is the key that holds the node's name, unless the target has an argument of that name."""
        if not isinstance(node, Mapping) or not node.get("_target_"):
            raise UserError(
                f"{key} has no _target_. Name its class in the YAML file, as _target_: module.Class."
            )
        target = str(node["_target_"])
        arguments = {name: value for name, value in node.items() if name != "_target_"}
        name = arguments.get(label) or target.rpartition(".")[2]
        if label in arguments and label not in parameters_of(import_target(key, target)):
            del arguments[label]
        return cls(key, str(name), target, copy.deepcopy(arguments))

    @property
    def factory(self) -> Callable[..., Any]:
        return import_target(self.key, self.target)

    @property
    def arguments(self) -> dict[str, Any]:
        return copy.deepcopy(dict(self._arguments))

    def get(self, name: str) -> Any:
        return copy.deepcopy(self._arguments.get(name))

    def takes(self, name: str) -> bool:
        return name in parameters_of(self.factory)

    def lacks_arguments(self) -> bool:
        """Whether the target is a function that cannot be called with the given arguments alone."""
        required = (name for name, each in parameters_of(self.factory).items() if each.default is each.empty)
        return not isinstance(self.factory, type) and not self._arguments.keys() >= set(required)

    def is_a(self, base: type) -> bool:
        factory = self.factory
        return isinstance(factory, type) and issubclass(factory, base)

    def subclass_of(self, base: type[BuiltT]) -> type[BuiltT]:
        factory = self.factory
        if not (isinstance(factory, type) and issubclass(factory, base)):
            raise UserError(f"{self.key}._target_: {self.target} must be a subclass of {_full_name(base)}.")
        return factory

    def path_arguments(self) -> list[str]:
        """Return the arguments that it annotates as paths, or that a base class of ours does."""
        ours = self._our_paths()
        parameters = parameters_of(self.factory)
        return [name for name, each in parameters.items() if name in ours or takes_path(each.annotation)]

    def text_arguments(self) -> list[str]:
        """Return the arguments that hold the user's own words."""
        parameters = parameters_of(self.factory)
        return [
            name
            for name in parameters
            if OWN_TEXT in getattr(parameters[name].annotation, "__metadata__", ())
        ]

    def takes_only_path(self, name: str) -> bool:
        """Where other code takes text or a path, the text may be a name on a model hub."""
        return name in self._our_paths() or "str" not in str(parameters_of(self.factory)[name].annotation)

    def _our_paths(self) -> set[str]:
        factory = self.factory
        owners = (each for each in getattr(factory, "__mro__", [factory]) if _is_ours(each))
        parameters = (each for owner in owners for each in parameters_of(owner).values())
        return {each.name for each in parameters if takes_path(each.annotation)}

    def with_values(self, **values: Any) -> "Component":
        return replace(self, _arguments=self.arguments | values)

    def with_known(self, values: Mapping[str, Any]) -> "Component":
        """Take those of `values` that the target has an argument for."""
        return self.with_values(**{name: value for name, value in values.items() if self.takes(name)})

    def without(self, *names: str) -> "Component":
        return replace(
            self, _arguments={name: each for name, each in self.arguments.items() if name not in names}
        )

    def as_part(self) -> Part:
        def withheld(value: Any, place: tuple[str, ...]) -> Any:
            if place in self.secrets:
                return value if map_text(value, lambda _: WITHHELD) == value else WITHHELD
            if isinstance(value, dict):
                return {name: withheld(each, (*place, str(name))) for name, each in value.items()}
            return value

        return Part(self.name, withheld(self.arguments, ()), self.target)

    def check(self) -> None:
        """Refuse arguments that the target does not have, and values of the wrong kind or out of range."""
        parameters = parameters_of(self.factory)
        # What a user's own **kwargs takes, only calling it can show.
        is_open = _takes_any_keyword(self.factory) and not self.target.startswith("taskzoo.")
        for name, value in self._arguments.items():
            if name not in parameters and name not in INSTRUCTIONS and not is_open:
                raise self._unknown(name)
            if name in parameters and not any(nodes_in(value)):
                if self.target.startswith(FINITE_PACKAGES):
                    check_finite(f"{self.key}.{name}", value, parameters[name].annotation)
                check_kind(f"{self.key}.{name}", value, parameters[name].annotation)

    def _unknown(self, name: str) -> UserError:
        known = [f"{self.key}.{each}" for each in parameters_of(self.factory)]
        advice = suggestion(f"{self.key}.{name}", known) if known else f"{self.target} takes no arguments."
        return UserError(f"{self.key}.{name} is not a key. {advice}")

    def build(self, kind: Callable[..., BuiltT], *positional: Any, **extra: Any) -> BuiltT:
        """Call the target, which must give a `kind`. Nested nodes are built first."""
        built: BuiltT = self.call(*positional, **extra)
        assert isinstance(kind, type)  # annotated as a callable, since mypy refuses abstract classes as types
        if not isinstance(built, kind):
            raise UserError(
                f"{self.key}: {self.target} gives a {_full_name(type(built))}, not a {_full_name(kind)}."
            )
        return built

    def call(self, *positional: Any, **extra: Any) -> Any:
        # Not Hydra's `instantiate`, which would read users' text as interpolations once more.
        listed, named = self.without(*extra)._built_arguments()
        try:
            return self.factory(*positional, *listed, **named, **extra)
        except UserError:
            raise
        except Exception as error:
            if isinstance(error, TypeError):
                self._check_binding((*positional, *listed), named | extra, error)
            if self.target.startswith(LIBRARIES):
                raise UserError(f"{self.key}: {str(error).rstrip('.')}.") from None
            raise

    def _check_binding(self, positional: Sequence[Any], named: Mapping[str, Any], error: TypeError) -> None:
        """Name the key, if the call has failed because its arguments do not fit the signature."""
        for name in self._arguments:
            # No signature shows what **kwargs takes, so there only the error can point at a name.
            if not self.takes(name) and repr(name) in str(error):
                raise self._unknown(name) from None
        signature = _signature(self.factory)
        known = {name: each for name, each in named.items() if name in signature.parameters}
        with suppress(TypeError):  # too many arguments, which the first error says better
            bound = signature.bind_partial(*positional, **known)
            bound.apply_defaults()
            for name in (name for name in signature.parameters if name not in bound.arguments):
                raise UserError(f"{self.key}.{name} is needed by {self.target}. Give it a value.") from None

    def _built_arguments(self) -> tuple[list[Any], dict[str, Any]]:
        self.check()
        values = self.arguments
        for name, parameter in parameters_of(self.factory).items():
            # Where a callable is wanted, a function that lacks arguments is that callable, and not its maker.
            is_wanted = is_node(values.get(name)) and "Callable" in str(parameter.annotation)
            if is_wanted and Component.of(f"{self.key}.{name}", values[name], label="").lacks_arguments():
                values[name]["_partial_"] = True
        if values.get("_recursive_", True):
            values = {name: _built(f"{self.key}.{name}", value) for name, value in values.items()}
        return values.get("_args_", []), {name: values[name] for name in values if name not in INSTRUCTIONS}

    def deferred(self) -> Callable[..., Any]:
        """Return the target with its arguments bound, as Hydra's `_partial_` does."""
        listed, named = self._built_arguments()
        return partial(self.factory, *listed, **named)


def _built(key: str, value: Any) -> Any:
    if is_node(value):
        nested = Component.of(key, value, label="")
        return nested.deferred() if value.get("_partial_") else nested.call()
    if isinstance(value, dict):
        return {name: _built(f"{key}.{name}", each) for name, each in value.items()}
    if isinstance(value, list):
        return [_built(f"{key}.{index}", each) for index, each in enumerate(value)]
    return value


def _full_name(cls: type) -> str:
    return f"{cls.__module__}.{cls.__qualname__}".removeprefix("builtins.")
