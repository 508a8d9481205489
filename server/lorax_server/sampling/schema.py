"""Divides a JSON Schema into what a grammar enforces and what is left to a check of the finished output."""

import re
from collections.abc import Iterator
from typing import Any

from lorax_server.sampling.guidance import GrammarError

# Enough to indent deep nesting, and few enough that a model cannot pad for ever.
WHITESPACE = r"[\x20\x0A\x0D\x09]{1,32}"

CHECKED = {
    *("not", "if", "then", "else", "$dynamicRef"),
    *("contains", "minContains", "maxContains", "uniqueItems", "unevaluatedItems"),
    *("propertyNames", "dependencies", "dependentRequired", "dependentSchemas", "unevaluatedProperties"),
}
# Values with which some of those restrict nothing.
IDLE: dict[str, list[Any]] = {"uniqueItems": [False], "propertyNames": [True, {}, {"type": "string"}]}
# Keywords of abandoned drafts, and llguidance's options, by which a schema could have keywords ignored.
REFUSED = {"$recursiveRef", "divisibleBy", "disallow", "extends", "x-guidance"}
COUNTS = ("minLength", "maxLength", "minItems", "maxItems", "minProperties", "maxProperties")  # which may be 8.0
FORMATS = ("date-time", "date", "time", "duration", "email", "hostname", "uri", "ipv4", "ipv6", "uuid")
# Pydantic's `UUID4` and its kin.
VERSIONED_UUID = "^[0-9a-f]{8}-[0-9a-f]{4}-VERSION[0-9a-f]{3}-[89ab][0-9a-f]{3}-[0-9a-f]{12}$"
# Look-around, back-references and word boundaries, which a lexer cannot follow.
IRREGULAR = re.compile(r"(?<!\\)(?:\\\\)*(?:\(\?<?[=!]|\(\?P=|\\[1-9bB])")
HOLD_SCHEMAS = (
    *("allOf", "anyOf", "oneOf", "items", "prefixItems", "additionalItems", "additionalProperties"),
    *("not", "if", "then", "else", "contains", "propertyNames", "unevaluatedItems", "unevaluatedProperties"),
)
NAME_SCHEMAS = ("properties", "patternProperties", "dependentSchemas", "$defs", "definitions")


def prepare(schema: Any) -> tuple[dict[str, Any], bool]:
    """The schema for llguidance, and whether that allows more than `schema` did. Changes `schema`."""
    if schema is True:
        schema = {}
    if not isinstance(schema, dict):
        raise GrammarError("it must be an object")
    is_looser = False
    for path, subschema in subschemas(schema, "#"):
        if refused := REFUSED.intersection(subschema):
            raise GrammarError(f"`{min(refused)}`, at {path[:200]}, is not supported; take it out")
        # llguidance would pass over keywords that are newer than the draft which this names.
        subschema.pop("$schema", None)
        for keyword in COUNTS:
            if isinstance(subschema.get(keyword), float) and subschema[keyword].is_integer():
                subschema[keyword] = int(subschema[keyword])
        read_format(subschema)
        list_property_names(subschema, schema)
        is_looser |= loosen(subschema, path)
    return schema | {"x-guidance": {"whitespace_pattern": WHITESPACE}}, is_looser


def read_format(subschema: dict[str, Any]) -> None:
    """An unknown format is an annotation."""
    if subschema.get("format") not in (None, *FORMATS) and (
        uuid := re.fullmatch("uuid([1-8])", str(subschema.pop("format")))
    ):
        subschema.setdefault("pattern", VERSIONED_UUID.replace("VERSION", uuid[1]))


def list_property_names(subschema: dict[str, Any], root: dict[str, Any]) -> None:
    """Where `propertyNames` is an enum, as for a `dict[Enum, int]`, a grammar can hold it as `properties`."""
    names = subschema.get("propertyNames")
    if isinstance(names, dict) and names.keys() == {"$ref"}:
        steps, names = str(names["$ref"]).split("/"), {"#": root}
        for step in steps:
            names = names.get(step) if isinstance(names, dict) else None
    if not isinstance(names, dict) or subschema.get("properties") or "patternProperties" in subschema:
        return
    if isinstance(listed := names.get("enum", [names["const"]] if "const" in names else None), list):
        values = subschema.get("additionalProperties", True)
        # A key is a string, so the enum of a `dict[IntEnum, int]` allows none, and its output fails the check.
        subschema["properties"] = {name: values for name in listed if isinstance(name, str)}
        subschema["additionalProperties"] = False


def loosen(subschema: dict[str, Any], path: str) -> bool:
    """Takes out what no grammar can hold. Returns whether there was any."""
    if subschema.get("not") in ({}, True):
        subschema["anyOf"] = [False]
    unheld = [keyword for keyword in subschema if keyword in CHECKED]
    if isinstance(regex := subschema.get("pattern"), str) and IRREGULAR.search(regex):
        try:
            re.compile(regex)
        except re.error as error:
            raise GrammarError(f"the `pattern` at {path[:200]} cannot be read: {error}") from None
        unheld.append("pattern")
    # A grammar cannot count optional keys, nor keep a model from repeating a key of its own choosing.
    required, named = (subschema.get(keyword) for keyword in ("required", "properties"))
    required = required if isinstance(required, list) else []
    has_optional = isinstance(named, dict) and any(name not in required for name in named)
    if isinstance(least := subschema.get("minProperties"), int | float) and (has_optional or least > 1 + len(required)):
        unheld.append("minProperties")
    if has_optional and "maxProperties" in subschema:
        unheld.append("maxProperties")
    restricting = [keyword for keyword in unheld if subschema.pop(keyword) not in IDLE.get(keyword, ())]
    if "oneOf" in subschema and "anyOf" not in subschema:
        subschema["anyOf"] = subschema.pop("oneOf")
        return True
    return bool(restricting)


def subschemas(schema: Any, path: str) -> Iterator[tuple[str, dict[str, Any]]]:
    """A subschema may be changed before the walk goes into it."""
    if isinstance(schema, list):
        for index, item in enumerate(schema):
            yield from subschemas(item, f"{path}/{index}")
    elif isinstance(schema, dict):
        yield path, schema
        for keyword, value in schema.items():
            if keyword in HOLD_SCHEMAS:
                yield from subschemas(value, f"{path}/{keyword}")
            elif keyword in NAME_SCHEMAS and isinstance(value, dict):
                for name, named in value.items():
                    yield from subschemas(named, f"{path}/{keyword}/{name}")
