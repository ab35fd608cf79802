"""The two kinds of model that input is parsed into, and readable errors for both."""

from collections.abc import Iterator
from typing import Any, Self

from pydantic import BaseModel, ConfigDict, ValidationError, model_validator

from turnpike_core.errors import InvalidRequest


class Payload(BaseModel):
    """What a caller sends. Types are exact, unknown keys are ignored, and `null` means absent."""

    model_config = ConfigDict(strict=True, frozen=True, allow_inf_nan=False, use_attribute_docstrings=True)

    @model_validator(mode="before")
    @classmethod
    def _as_meant(cls, data: Any) -> Any:
        if not isinstance(data, dict):
            return data
        return {key: _whole(value) for key, value in data.items() if value is not None}

    @classmethod
    def parse(cls, data: object) -> Self:
        try:
            return cls.model_validate({} if data is None else data)
        except ValidationError as error:
            raise InvalidRequest("invalid request: " + "; ".join(problems(error))) from None


class Section(Payload):
    """What an operator writes. An unknown key is a mistake, so it is refused."""

    model_config = ConfigDict(extra="forbid")


def _whole(value: object) -> object:
    """JSON has one kind of number, so `1000.0` is an integer, as it is to a worker in JavaScript."""
    return int(value) if isinstance(value, float) and value.is_integer() and abs(value) < 2**53 else value


def problems(error: ValidationError, within: str = "") -> Iterator[str]:
    """Each fault as `field: cause`. Values are left out, since they may be secret."""
    for fault in error.errors(include_url=False, include_input=False)[:10]:
        path = ".".join(str(part) for part in (within, *fault["loc"]) if part != "")
        cause = "Input should be an object" if fault["type"] == "model_type" else fault["msg"]
        cause = cause.removeprefix("Value error, ")
        yield f"{path}: {cause}" if path else cause
