"""JSON schemas as the engine's tools read them best: flat, with `type` arrays in place of `anyOf` and `$ref`."""

from typing import Any

from pydantic import BaseModel

from turnpike_core.values.jsonio import JsonObject


def schema(model: type[BaseModel]) -> JsonObject:
    nested = model.model_json_schema()
    flat = _flattened(nested, nested.pop("$defs", {}))
    flat.pop("description", None)  # a model's docstring is for readers of the code
    return flat


def fields(**described: tuple[str, str]) -> JsonObject:
    """The schema of a reply, from each field's JSON types (separated by `|`) and description."""
    properties = {
        name: {"type": _one(kinds.split("|")), "description": text} for name, (kinds, text) in described.items()
    }
    return {"type": "object", "properties": properties}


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


def _one(kinds: list[str]) -> Any:
    kinds = list(dict.fromkeys(kinds))
    return kinds[0] if len(kinds) == 1 else kinds
