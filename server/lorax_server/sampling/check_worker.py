"""A process of `checker.py`. It reads a schema and a text, answers with one line, and ends when its input does."""

import json
import re
import resource
import signal
import sys
from collections.abc import Iterator
from contextlib import suppress
from decimal import Decimal
from functools import partial
from typing import Any

from jsonschema import Draft7Validator, Draft202012Validator, FormatChecker, ValidationError, validators
from jsonschema.exceptions import best_match
from referencing import Registry

from lorax_server.sampling.schema import read_format, subschemas
from lorax_server.sampling.trial import CPU_SECONDS, MEMORY_BYTES

MESSAGE_CHARACTERS = 300
FORMATS = FormatChecker(["date", "email", "ipv4", "ipv6", "uuid"])
TIME = r"([01]\d|2[0-3]):[0-5]\d:([0-5]\d|60)(\.\d+)?([Zz]|[+-]([01]\d|2[0-3]):[0-5]\d)"
LABEL = r"[A-Za-z0-9]([A-Za-z0-9-]{0,61}[A-Za-z0-9])?"
# jsonschema passes these unless it has a further package for each. Each allows all that llguidance's grammar does.
SHAPES = {
    "time": TIME,
    "date-time": rf"\d{{4}}-(0[1-9]|1[0-2])-(0[1-9]|[12]\d|3[01])[Tt]{TIME}",
    "duration": r"P(\d+W|(?=.)(\d+Y)?(\d+M)?(\d+D)?(T(?=.)(\d+H)?(\d+M)?(\d+S)?)?)",
    "hostname": rf"{LABEL}(\.{LABEL})*",
    "uri": r"[A-Za-z][A-Za-z0-9+.-]*:[!-~]*",
}
LATEST, DRAFT_7 = Draft202012Validator.VALIDATORS, Draft7Validator.VALIDATORS


def pattern(validator: Any, regex: str, value: Any, schema: Any) -> Iterator[ValidationError]:
    """A grammar has enforced any pattern that Python cannot read. Engines differ on whether `\\w` is ASCII."""
    with suppress(re.error):
        if isinstance(value, str) and not (re.search(regex, value) or re.search(regex, value, re.ASCII)):
            yield ValidationError(f"{value!r} does not match {regex!r}")


def has_shape(regex: str, value: object) -> bool:
    return not isinstance(value, str) or re.fullmatch(regex, value, re.ASCII) is not None


for format_name, shape in SHAPES.items():
    FORMATS.checks(format_name)(partial(has_shape, shape))


def items(validator: Any, listed: Any, value: Any, schema: Any) -> Any:
    return (DRAFT_7 if isinstance(listed, list) else LATEST)["items"](validator, listed, value, schema)


# Like llguidance, it takes the keywords of all drafts at once.
Validator = validators.extend(
    Draft202012Validator,
    {"pattern": pattern, "items": items} | {name: DRAFT_7[name] for name in ("additionalItems", "dependencies")},
)


def read(text: bytes) -> Any:
    """As floats, 0.3 would be no multiple of 0.1."""

    def number(digits: str) -> int | Decimal:
        value = Decimal(digits)
        return int(value) if value == value.to_integral_value() and value.adjusted() < 100 else value

    return json.loads(text, parse_float=number)


def breach(json_schema: bytes, text: bytes) -> str:
    schema = read(json_schema)
    for _, subschema in subschemas(schema, "#"):
        subschema.pop("$schema", None)
        read_format(subschema)
        for bound, exclusive in (("minimum", "exclusiveMinimum"), ("maximum", "exclusiveMaximum")):
            # In draft 4, a flag makes the bound exclusive.
            if isinstance(subschema.get(exclusive), bool) and subschema.pop(exclusive) and bound in subschema:
                subschema[exclusive] = subschema.pop(bound)
    # With a registry of its own, it fetches no reference.
    error = best_match(Validator(schema, registry=Registry(), format_checker=FORMATS).iter_errors(read(text)))
    if error is None:
        return ""
    return f"`{error.validator}` fails at {error.json_path[:MESSAGE_CHARACTERS]}: {error.message[-MESSAGE_CHARACTERS:]}"


def main() -> None:
    for kind, limit in {resource.RLIMIT_CORE: 0, resource.RLIMIT_AS: MEMORY_BYTES}.items():
        with suppress(ValueError):  # it is lower already
            resource.setrlimit(kind, (limit, limit))
    while lengths := sys.stdin.buffer.readline():
        json_schema, text = [sys.stdin.buffer.read(int(length)) for length in lengths.split()]
        signal.setitimer(signal.ITIMER_PROF, CPU_SECONDS)  # its signal ends the process, even inside a regex
        try:
            reply = breach(json_schema, text)
        except Exception as error:
            reply = f"it cannot be checked: {str(error)[:MESSAGE_CHARACTERS] or type(error).__name__}"
        signal.setitimer(signal.ITIMER_PROF, 0)
        sys.stdout.buffer.write(" ".join(reply.split()).encode(errors="replace") + b"\n")
        sys.stdout.buffer.flush()
