"""JSON schemas as the engine's tools read them best: flat, with `type` arrays in place of `anyOf` and `$ref`.

Each is made once and then shared, so none may be changed.
"""

from functools import cache

from pydantic import BaseModel, ConfigDict, TypeAdapter

from turnpike_core.values.jsonio import JsonObject


@cache
def schema(model: type[BaseModel]) -> JsonObject:
    nested = model.model_json_schema()
    flat = _flattened(nested, nested.pop("$defs", {}))
    flat.pop("description", None)  # A model's docstring is for readers of the code.
    return flat


@cache
def outline(*shapes: type) -> JsonObject:
    """The schema of what may be any of these typed dictionaries: each field's JSON types and description."""
    properties: JsonObject = {}
    for shape in shapes:
        for name, field in _fields(shape).items():
            properties.setdefault(name, {key: field[key] for key in ("type", "description") if key in field})
    return {"type": "object", "properties": properties}


def _fields(shape: type) -> JsonObject:
    # A typed dictionary takes its configuration from the type around it, so it is put in a tuple.
    config = ConfigDict(use_attribute_docstrings=True)
    nested = TypeAdapter(tuple[shape], config=config).json_schema()  # type: ignore[valid-type]
    return dict(_flattened(nested["prefixItems"][0], nested["$defs"])["properties"])


def _flattened(node: JsonObject, definitions: JsonObject) -> JsonObject:
    node = {key: value for key, value in node.items() if key != "title" and (key, value) != ("default", None)}
    if reference := node.pop("$ref", None):
        return _flattened(definitions[reference.rpartition("/")[2]], definitions) | node
    for key in ("properties", "patternProperties"):
        if key in node:
            node[key] = {name: _flattened(child, definitions) for name, child in node[key].items()}
    for key in ("items", "additionalProperties"):
        if isinstance(node.get(key), dict):
            node[key] = _flattened(node[key], definitions)
    choices = [_flattened(choice, definitions) for choice in node.pop("anyOf", ())]
    if not choices or any("type" not in choice for choice in choices):
        return node
    merged = {key: value for choice in choices for key, value in choice.items()}
    merged["type"] = _one([choice["type"] for choice in choices])
    if "enum" in merged and "null" in merged["type"]:
        merged["enum"] = [*merged["enum"], None]
    return merged | node


def _one(kinds: list[str]) -> str | list[str]:
    kinds = list(dict.fromkeys(kinds))
    return kinds[0] if len(kinds) == 1 else kinds
