"""Reads keys of the JSON files that describe a published diffusion model. pydantic checks their values."""

from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any

from pydantic import BeforeValidator, Field, TypeAdapter, ValidationError

from taskzoo.errors import UserError

_NOT_BOOL = BeforeValidator(lambda value: str(value) if isinstance(value, bool) else value)
Number = Annotated[float, Field(allow_inf_nan=False), _NOT_BOOL]
#: The limit is above any real width, side or schedule, and keeps a damaged file from asking for all memory.
Count = Annotated[int, Field(ge=1, le=1_000_000), _NOT_BOOL]
Size = Count | Annotated[list[Count], Field(min_length=2, max_length=2)]


class Fields:
    """One object of a JSON file, whose getters name the file and key of a wrong value."""

    def __init__(self, values: object, file: Path, defaults: Mapping[str, Any] | None = None) -> None:
        if not isinstance(values, dict):
            raise UserError(f"{file} is not a diffusion configuration: it should hold a JSON object.")
        self.values = {**(defaults or {}), **values}
        self.file = file

    def get(self, key: str, annotation: Any) -> Any:
        """Return a value as `annotation` describes it. An absent one is None, and a number may be text."""
        try:
            return TypeAdapter(annotation).validate_python(self.values.get(key))
        except ValidationError as error:
            wanted = error.errors()[0]["msg"].removeprefix("Input ")
        if key not in self.values:
            raise UserError(f"{self.file} is not a whole diffusion configuration: it lacks the key {key}.")
        raise UserError(f"{self.file}: {key} is {str(self.values[key])[:60]}, and {wanted}.")

    def choice(self, key: str, *options: Any) -> int:
        """Return which of `options` the file has."""
        if (value := self.values.get(key)) not in options:
            readable = " or ".join(map(str, options))
            raise UserError(f"{self.file}: {key} is {str(value)[:80]}, and only {readable} can be read.")
        return options.index(value)
