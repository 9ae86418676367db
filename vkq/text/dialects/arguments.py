"""A tool's schema taken apart, for the dialects that write each argument by itself."""

import json
import re
from typing import Any, NamedTuple

from vkq.text.reply import Json
from vkq.text.tools import NAME

_DEFINITIONS = ("$defs", "definitions")
_ANNOTATIONS = {"$comment", "$schema", "default", "description", "examples", "title"}
_PLAIN_OBJECT = {"type", "properties", "required", "additionalProperties", *_DEFINITIONS}


class Argument(NamedTuple):
    name: str
    schema: Json
    required: bool


def split_arguments(schema: Json) -> list[Argument] | None:
    """The arguments, if checking each of them alone checks the whole schema."""
    properties, required = schema.get("properties"), schema.get("required", [])
    if (
        not isinstance(properties, dict)
        or not isinstance(required, list)
        or schema.get("additionalProperties", False) is not False
        or schema.keys() - _PLAIN_OBJECT - _ANNOTATIONS
        or not all(isinstance(name, str) and name in properties for name in required)
        or not all(re.fullmatch(NAME, k) and isinstance(v, dict) for k, v in properties.items())
        or re.search(r'"\$ref": "(?!#/(\$defs|definitions)/)', _written(schema))
    ):
        return None
    shared = {key: schema[key] for key in _DEFINITIONS if key in schema}
    return [
        Argument(name, own | shared if '"$ref"' in _written(own) else own, name in required)
        for name, own in properties.items()
    ]


def _written(schema: Json) -> str:
    return json.dumps(schema, default=str)


def is_any_string(schema: Any) -> bool:
    return _is_string(schema, "type")


def string_choices(schema: Any) -> list[str]:
    """The values of a schema that is only a list of strings."""
    choices = schema.get("enum") if _is_string(schema, "type", "enum") else None
    return choices if isinstance(choices, list) and all(type(c) is str for c in choices) else []


def _is_string(schema: Any, *keys: str) -> bool:
    return (
        isinstance(schema, dict)
        and schema.get("type") == "string"
        and not schema.keys() - {*keys, *_ANNOTATIONS, *_DEFINITIONS}
    )
