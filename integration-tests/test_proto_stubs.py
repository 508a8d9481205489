"""The Python stubs are committed, so that installing needs no protoc. They must say what proto/ says."""

import importlib
import re
from pathlib import Path

import pytest
from google.protobuf.descriptor_pb2 import FieldDescriptorProto, FileDescriptorProto

PROTOS = sorted((Path(__file__).parents[1] / "proto").glob("*.proto"))
STALE = "the stubs are out of date; run `make proto`"


def statements_in_source(path):
    """Each field, enum value and method as (its message, enum or service; its oneof; its words)."""
    text = re.sub(r"//.*", "", path.read_text())
    scopes, found = [], set()
    for statement, end in re.findall(r"([^{};]*)([{};])", text):
        words = re.findall(r"\w+", statement)
        if end == "{":
            scopes.append(words[-1])
        elif end == "}":
            scopes.pop()
        elif scopes and words[0] != "reserved":
            found.add((*scopes, " ".join(words)))
    return found


def statements_in_stub(file):
    def short(type_name, stream=False):
        return "stream " * stream + type_name.rpartition(".")[2]

    def kind_of(field):
        return short(field.type_name) or FieldDescriptorProto.Type.Name(field.type).removeprefix("TYPE_").lower()

    found = {(enum.name, f"{value.name} {value.number}") for enum in file.enum_type for value in enum.value}
    for message in file.message_type:
        for enum in message.enum_type:
            found |= {(message.name, enum.name, f"{value.name} {value.number}") for value in enum.value}
        maps = {entry.name: entry for entry in message.nested_type if entry.options.map_entry}
        for field in message.field:
            label = "optional " * field.proto3_optional + "repeated " * (field.label == field.LABEL_REPEATED)
            kind = kind_of(field)
            if kind in maps:
                label, kind = "map ", " ".join(map(kind_of, maps[kind].field))
            in_oneof = field.HasField("oneof_index") and not field.proto3_optional
            oneof = [message.oneof_decl[field.oneof_index].name] if in_oneof else []
            found.add((message.name, *oneof, f"{label}{kind} {field.name} {field.number}"))
    for service in file.service:
        for method in service.method:
            takes = short(method.input_type, method.client_streaming)
            gives = short(method.output_type, method.server_streaming)
            found.add((service.name, f"rpc {method.name} {takes} returns {gives}"))
    return found


@pytest.mark.parametrize("path", PROTOS, ids=lambda path: path.name)
def test_the_stubs_match_their_proto(path):
    messages = importlib.import_module(f"lorax_server.pb.{path.stem}_pb2")
    file = FileDescriptorProto.FromString(messages.DESCRIPTOR.serialized_pb)
    assert statements_in_stub(file) == statements_in_source(path), STALE

    services = importlib.import_module(f"lorax_server.pb.{path.stem}_pb2_grpc")
    for service in file.service:
        servicer = getattr(services, f"{service.name}Servicer")
        assert {name for name in vars(servicer) if name[0] != "_"} == {m.name for m in service.method}, STALE
