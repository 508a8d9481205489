"""`interface.txt` lists all that a program may use of the SDK, so that any change to it shows in review."""

import enum
import importlib
import inspect
import os
import pkgutil
import types
import typing
from pathlib import Path

import pydantic

import lorax

SNAPSHOT = Path(__file__).with_name("interface.txt")
CHANGED = "the SDK's interface has changed; if that is meant, run `make docs`, which runs this test with UPDATE_DOCS=1"
PROTOCOLS = ("__init__", "__enter__", "__exit__", "__aenter__", "__aexit__")


def spelt(kind):
    """A type, in words that neither Python's version nor pydantic's changes."""
    origin, arguments = typing.get_origin(kind), typing.get_args(kind)
    if isinstance(kind, str):
        return kind
    if kind is None or kind is types.NoneType:
        return "None"
    if origin is typing.Annotated:
        return spelt(arguments[0])
    if origin is typing.Literal:
        return " | ".join(map(repr, arguments))
    if origin in (typing.Union, types.UnionType):
        return " | ".join(sorted(map(spelt, arguments), key=lambda name: (name == "None", name)))
    if origin:
        return f"{spelt(origin)}[{', '.join(map(spelt, arguments))}]"
    return f"httpx.{kind.__name__}" if kind.__module__.startswith("httpx") else kind.__name__


def function_lines(name, function):
    """With a line for each argument, since their order is part of the interface."""
    signature, named_only = inspect.signature(function), False
    waits = inspect.iscoroutinefunction(function) or inspect.isasyncgenfunction(function)
    yield f"{'async ' * waits}def {name} -> {spelt(signature.return_annotation)}"
    for it in signature.parameters.values():
        if it.kind is it.KEYWORD_ONLY and not named_only:
            named_only = True
            yield "    *"
        if it.name != "self":
            stars = {it.VAR_POSITIONAL: "*", it.VAR_KEYWORD: "**"}.get(it.kind, "")
            default = "" if it.default is it.empty else f" = {it.default!r}"
            yield f"    {stars}{it.name}: {spelt(it.annotation)}{default}"


def member_lines(kind):
    if issubclass(kind, enum.Enum):
        yield from (f"{member.name} = {member.value!r}" for member in kind)
    elif issubclass(kind, pydantic.BaseModel):
        for name, field in kind.model_fields.items():
            default = "" if field.is_required() else f" = {field.get_default(call_default_factory=True)!r}"
            yield f"{name}: {spelt(field.annotation)}{default}" + (f", or {field.alias!r}" if field.alias else "")
    else:
        if kind in (lorax.Client, lorax.AsyncClient):
            yield f"attributes: {', '.join(sorted(filter(is_public, vars(kind('http://localhost')))))}"
        declared = inspect.get_annotations(kind).items()
        yield from (f"{name}: {spelt(it)}" for name, it in declared if is_public(name) and name not in vars(kind))
        for name, member in sorted(vars(kind).items()):
            if is_public(name) or name in PROTOCOLS:
                yield from function_lines(name, member) if callable(member) else [f"{name} = {member!r}"]


def module_lines(module):
    for name, member in sorted(vars(module).items()):
        if not is_public(name):
            continue
        if name in inspect.get_annotations(module) and isinstance(member, list):
            yield f"{name} = {member!r}"
        elif not (inspect.isclass(member) or inspect.isfunction(member)) or member.__module__ != module.__name__:
            if name in getattr(module, "__all__", ()):
                is_function = inspect.isfunction(member)
                yield from function_lines(name, member) if is_function else [f"{name}, from {member.__module__}"]
        elif inspect.isfunction(member):
            yield from function_lines(name, member)
        else:
            yield f"class {name}({', '.join(public_bases(member))})".removesuffix("()")
            yield from (f"    {line}" for line in member_lines(member))


def public_bases(kind):
    for base in kind.__bases__:
        if not is_public(base.__name__):
            yield from public_bases(base)
        elif base is not object:
            yield base.__name__


def is_public(name):
    return not name.startswith("_")


def test_the_interface_is_as_recorded():
    names = [f"lorax.{found.name}" for found in pkgutil.iter_modules(lorax.__path__) if is_public(found.name)]
    sections = [[f"# {name}", *module_lines(importlib.import_module(name))] for name in ["lorax", *sorted(names)]]
    interface = "\n\n".join("\n".join(lines) for lines in sections) + "\n"
    if "UPDATE_DOCS" in os.environ:
        SNAPSHOT.write_text(interface)
    assert interface == SNAPSHOT.read_text(), CHANGED
