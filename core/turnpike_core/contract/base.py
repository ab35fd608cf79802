"""The two kinds of model that input is parsed into, and readable errors for both."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Annotated, Any, Self

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    GetCoreSchemaHandler,
    GetJsonSchemaHandler,
    ValidationError,
    model_validator,
)

from turnpike_core.contract.descriptions import description
from turnpike_core.errors import InvalidRequest
from turnpike_core.values.jsonio import JsonObject
from turnpike_core.values.text import printable

MAX_ITEMS = 100_000
_MAX_FIELDS = 1000
_KEY_SHOWN = 100

# An ignored key stays in the published schema, since the engine hands out no stored value that the schema refuses.
Ignored = Annotated[Any, BeforeValidator(lambda value: None), Field(exclude=True)]


@dataclass(frozen=True)
class IfUnreadable:
    """Marks a key whose default would be unsafe to fall back on, and gives the value to take in its place."""

    value: object


def _bound_collections(schema: object) -> None:
    """Give every list and mapping in a model a greatest length, and have its validation stop at the first bad item."""
    if isinstance(schema, dict):
        if schema.get("type") in ("list", "dict"):
            schema["fail_fast"] = True
            schema.setdefault("max_length", MAX_ITEMS)
        # A table of fields is a dictionary too, and a field may be named `default` or `metadata`.
        is_node = isinstance(schema.get("type"), str)
        schema = [child for key, child in schema.items() if not (is_node and key in ("default", "metadata"))]
    if isinstance(schema, list | tuple):
        for child in schema:
            _bound_collections(child)


class Payload(BaseModel):
    """What a caller sends. Types are exact, unknown keys are ignored, and `null` means absent."""

    model_config = ConfigDict(strict=True, frozen=True, allow_inf_nan=False, hide_input_in_errors=True)

    @classmethod
    def __get_pydantic_core_schema__(cls, source: type[BaseModel], handler: GetCoreSchemaHandler, /) -> Any:
        _bound_collections(schema := handler(source))
        return schema

    @classmethod
    def __get_pydantic_json_schema__(cls, core_schema: Any, handler: GetJsonSchemaHandler, /) -> JsonObject:
        properties = handler.resolve_ref_schema(schema := handler(core_schema))["properties"]
        for name, field in cls.model_fields.items():
            if text := description(cls, name):
                properties[field.alias or name]["description"] = text
        return schema

    @model_validator(mode="before")
    @classmethod
    def _as_meant(cls, data: Any) -> Any:
        if not isinstance(data, dict):
            return data
        if len(data) > _MAX_FIELDS:  # Each unknown key of a `Section` would be a fault of its own.
            raise ValueError(f"an object may have at most {_MAX_FIELDS:,} fields")
        return {key: _whole(value) for key, value in data.items() if value is not None}

    @classmethod
    def parse(cls, data: object) -> Self:
        try:
            return cls.model_validate({} if data is None else data)
        except ValidationError as error:
            raise InvalidRequest("invalid request: " + "; ".join(problems(error))) from None

    def values(self, *without: str, **options: Any) -> JsonObject:
        """As `model_dump`, but free-form objects are not copied, since one may take hundreds of megabytes."""
        objects = {name: value for name, value in self if isinstance(value, dict)}
        return self.model_dump(exclude={*without, *objects}, **options) | objects


class Section(Payload):
    """What an operator writes. An unknown key is a mistake, so it is refused."""

    model_config = ConfigDict(extra="forbid")


def _whole(value: object) -> object:
    """JSON has one kind of number, so `1000.0` is an integer, as it is to a worker in JavaScript."""
    return int(value) if isinstance(value, float) and value.is_integer() and abs(value) < 2**53 else value


def problems(error: ValidationError, within: str = "") -> Iterator[str]:
    """Each fault as `field: cause`. Values are left out, since they may be secret."""
    for fault in error.errors(include_url=False, include_input=False)[:10]:
        path = ".".join(printable(str(part)[:_KEY_SHOWN]) for part in (within, *fault["loc"]) if part != "")
        match fault["type"]:
            case "model_type":
                cause = "Input should be an object"
            case "union_tag_invalid":  # pydantic's own message quotes the tag.
                cause = "{discriminator} should be one of {expected_tags}".format_map(fault["ctx"])
            case _:
                cause = fault["msg"].removeprefix("Value error, ")
        yield f"{path}: {cause}" if path else cause
