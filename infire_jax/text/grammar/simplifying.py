"""Rewrites a JSON Schema without the keywords that llguidance lacks."""

from collections.abc import Callable
from typing import Any, TypeAlias

Schema: TypeAlias = dict[str, Any]

_ONE = ("additionalProperties", "additionalItems", "items", "propertyNames")
_LISTS = ("allOf", "anyOf", "oneOf", "prefixItems", "items")
_BY_NAME = ("properties", "patternProperties", "$defs", "definitions")
_ANNOTATIONS = ("title", "description", "$comment", "examples", "default")
_FORMATS = ("date-time", "time", "date", "duration", "email", "hostname", "ipv4", "ipv6", "uuid", "uri")
# OpenAPI's and pydantic's formats that only describe a value.
_DESCRIBING = (
    "int32",
    "int64",
    "float",
    "double",
    "password",
    "binary",
    "path",
    "file-path",
    "directory-path",
)
_LACKING = (
    *("not", "if", "then", "else", "uniqueItems", "contains", "minContains", "maxContains", "propertyNames"),
    *("dependencies", "dependentRequired", "dependentSchemas", "unevaluatedItems", "unevaluatedProperties"),
    *("minProperties", "maxProperties", "x-guidance"),
)


def simplified(schema: Schema) -> Schema:
    """A simpler schema that allows exactly the same values."""
    return rewrite(schema, _simplify)


def loosened(schema: Schema, keep_patterns: bool) -> Schema:
    """A schema that allows more values, by leaving out what cannot be enforced."""

    def loosen(part: Schema) -> Schema:
        left_out = {*_LACKING, *(() if keep_patterns else ("pattern", "patternProperties", "multipleOf"))}
        if part.get("format") not in _FORMATS:
            left_out.add("format")
        if "patternProperties" in left_out and "patternProperties" in part:
            left_out.add("additionalProperties")
        return {
            "anyOf" if key == "oneOf" else key: value for key, value in part.items() if key not in left_out
        }

    return rewrite(simplified(schema), loosen)


def rewrite(schema: Any, change: Callable[[Schema], Schema]) -> Any:
    """The schema with `change` applied to each schema within it, and then to itself."""
    if not isinstance(schema, dict):
        return schema
    rewritten = dict(schema)
    for key, value in schema.items():
        if key in _LISTS and isinstance(value, list):
            rewritten[key] = [rewrite(each, change) for each in value]
        elif key in _BY_NAME and isinstance(value, dict):
            rewritten[key] = {name: rewrite(each, change) for name, each in value.items()}
        elif key in _ONE:
            rewritten[key] = rewrite(value, change)
    return change(rewritten)


def _simplify(schema: Schema) -> Schema:
    schema = {key: value for key, value in schema.items() if not _constrains_nothing(key, value, schema)}
    listed = {"properties", "patternProperties"} & schema.keys()
    values = schema.get("additionalProperties", True)
    match _of_strings(schema.get("propertyNames")):
        case {"enum": list(names), **rest} if not (rest or listed) and all(
            type(each) is str for each in names
        ):
            named = {"properties": dict.fromkeys(names, values)}
        case {"pattern": str(pattern), **rest} if not (rest or listed):
            named = {"patternProperties": {pattern: values}}
        case _:
            return schema
    del schema["propertyNames"]
    return schema | named | {"additionalProperties": False}


def _constrains_nothing(key: str, value: Any, schema: Schema) -> bool:
    match key:
        case "propertyNames":
            return value is True or _of_strings(value) == {}
        case "unevaluatedItems" | "unevaluatedProperties":
            return _allows_all(value)
        case "uniqueItems" | "not":
            return value is False
        case "if" | "then" | "else":
            return "if" not in schema or all(_allows_all(schema.get(each, True)) for each in ("then", "else"))
        case "contains" | "minContains" | "maxContains":
            return "contains" not in schema or (
                schema.get("minContains") == 0 and "maxContains" not in schema
            )
        case "dependencies" | "dependentRequired" | "dependentSchemas":
            return isinstance(value, dict) and all(each == [] or _allows_all(each) for each in value.values())
        case "minProperties":
            return value == 0
        case "format":
            return value in _DESCRIBING
    return False


def _allows_all(schema: Any) -> bool:
    return schema is True or (isinstance(schema, dict) and all(key in _ANNOTATIONS for key in schema))


def _of_strings(schema: Any) -> Schema | None:
    """What a schema demands of a value that is known to be a string."""
    if not isinstance(schema, dict):
        return None
    idle = (("type", "string"), ("minLength", 0))
    return {
        key: value for key, value in schema.items() if key not in _ANNOTATIONS and (key, value) not in idle
    }
