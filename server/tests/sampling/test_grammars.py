import decimal
import enum
import itertools
import json
import pathlib
import random
import signal
import subprocess
import threading
import uuid

import numpy as np
import pydantic
import pytest

from lorax_server.pb import shard_pb2 as pb
from lorax_server.sampling import guidance
from lorax_server.sampling.checker import Checker
from lorax_server.sampling.grammars import Grammars, Guide
from lorax_server.sampling.guidance import GrammarError

ENDS = [256, 257]
SPELLINGS = [bytes([byte]) for byte in range(256)] + [b"", b"", b"", b"na", b"name"]


def vocabulary(spellings):
    lengths = np.array([len(spelling) for spelling in spellings], "<u4").tobytes()
    return pb.Vocabulary(spellings=b"".join(spellings), lengths=lengths, end_tokens=ENDS)


@pytest.fixture(scope="module")
def allowed():
    """Returns the tokens that a schema allows after a text."""
    grammars = Grammars()
    grammars.add_vocabulary(vocabulary(SPELLINGS))
    handles = itertools.count(1)

    def allowed(schema, text=""):
        handle = next(handles)
        grammars.add_grammar(pb.Grammar(handle=handle, json_schema=json.dumps(schema)))
        guide, mask = Guide(grammars[handle], list(text.encode())), np.full(12, 77, np.uint32)
        grammars.forget(handle)
        assert guide.write(mask[None]) == (1, None)
        return set(np.flatnonzero(np.unpackbits(mask.view(np.uint8), bitorder="little")).tolist())

    return allowed


def test_any_spelling_is_allowed_and_every_end_token_but_only_at_the_end(allowed):
    schema = {"type": "object", "required": ["name"]}
    assert allowed(schema, '{"') == {ord("n"), 259, 260}
    assert not allowed(schema, '{"name":"') & {*ENDS, 258}
    assert allowed(schema, '{"name":1}') == set(ENDS)


@pytest.mark.parametrize("text", ["{", '{"a"', '{"a":', '{"a":[', '{"a":[1', '{"a":[1,', '{"a":[]'])
def test_whitespace_cannot_run_on(allowed, text):
    assert not allowed({"type": "object"}, text + " \n" * 16) & set(b" \n\r\t")


def chain(length):
    links = {f"d{n}": {"type": "array", "items": {"$ref": f"#/$defs/d{n + 1}"}} for n in range(length)}
    return {"$ref": "#/$defs/d0", "$defs": links | {f"d{length}": {}}}


@pytest.mark.parametrize(
    ("schema", "reason"),
    [
        ({"properties": {"a": {"anyOf": [{"divisibleBy": 2}]}}}, "`divisibleBy`, at #/properties/a/anyOf/0,"),
        ({"x-guidance": {"lenient": True}}, "`x-guidance`"),
        ({"$ref": "#/elsewhere", "elsewhere": {"not": {}}}, "not"),
        ({"$ref": "other.json"}, "does not fetch"),
        ({"type": "string", "pattern": "(?=a"}, "the `pattern` at # cannot be read"),
        ({"type": "integer", "minimum": 5, "maximum": 2}, "Unsatisfiable"),
        ({"$ref": "#"}, "no text"),
        ([], "must be an object"),
        ({"type": "integer", "multipleOf": 123456789}, "too much time or memory"),  # would run for minutes
        (chain(5000), "too much time or memory"),  # would overflow the stack
    ],
)
def test_a_schema_that_cannot_be_enforced_is_refused_with_the_reason(allowed, schema, reason):
    with pytest.raises(GrammarError) as refusal:
        allowed(schema)
    assert reason in str(refusal.value)


def test_a_trial_is_killed_once_nobody_waits_for_it(monkeypatch):
    trials, start = [], subprocess.Popen

    def record(*arguments, **options):
        trials.append(start(*arguments, **options))
        return trials[-1]

    monkeypatch.setattr(subprocess, "Popen", record)
    grammars, wanted = Grammars(), iter([True, False])
    grammars.add_vocabulary(vocabulary(SPELLINGS))
    endless = json.dumps({"type": "integer", "multipleOf": 123456789})
    with pytest.raises(GrammarError, match="nobody waits"):
        grammars.add_grammar(pb.Grammar(handle=1, json_schema=endless), lambda: next(wanted))
    assert [trial.returncode for trial in trials] == [-signal.SIGKILL]


def test_nothing_is_kept_of_a_call_that_its_forget_overtook():
    grammars = Grammars()
    grammars.add_vocabulary(vocabulary(SPELLINGS))
    grammars.forget(1)
    for handle in (1, 2):
        grammars.add_grammar(pb.Grammar(handle=handle, json_schema="{}"))
    assert list(grammars.compiled) == [2]


def test_what_restricts_nothing_is_accepted(allowed):
    properties = {"not": {"type": "array", "uniqueItems": False, "title": "x", "x-order": 1, "default": {"if": 1}}}
    schema = {"type": "object", "properties": properties, "required": ["not"], "propertyNames": {"type": "string"}}
    assert allowed(schema, '{"not":[]}') == set(ENDS)
    assert allowed(True, "null") == set(ENDS)


def compiled(**fields):
    grammars = Grammars()
    grammars.add_vocabulary(vocabulary(SPELLINGS))
    return grammars.add_grammar(pb.Grammar(handle=1, **fields)).needs_check, grammars[1]


def allowed_after(grammar, text):
    guide, mask = Guide(grammar, list(text)), np.zeros(12, np.uint32)
    assert guide.write(mask[None]) == (1, None)
    return set(np.flatnonzero(np.unpackbits(mask.view(np.uint8), bitorder="little")).tolist())


class Colour(enum.Enum):
    RED = "red"
    BLUE = "blue"


class Pydantics(pydantic.BaseModel):
    tags: set[int]
    path: pathlib.Path
    data: bytes
    id: pydantic.UUID4
    secret: pydantic.SecretStr
    counts: dict[Colour, int]
    price: decimal.Decimal


@pytest.fixture(scope="module")
def checker():
    return Checker()


def test_pydantics_types_are_served(checker):
    schema = json.dumps(Pydantics.model_json_schema())
    needs_check, grammar = compiled(json_schema=schema)
    value = {"tags": [1, 2], "path": "/a", "data": "b", "id": str(uuid.UUID(int=1, version=4)), "secret": "c"}
    text = json.dumps(value | {"counts": {"blue": 1}, "price": "1.5"})
    assert needs_check and allowed_after(grammar, text.encode()) == set(ENDS)
    assert checker.breach(schema, text) == "" and Pydantics.model_validate_json(text)
    assert allowed_after(grammar, text.partition("blue")[0].encode()) == set(b"rb")
    assert allowed_after(grammar, text.partition("4000")[0].encode()) == set(b"4")
    assert checker.breach(schema, text.replace("[1, 2]", "[1, 1]")).startswith("`uniqueItems` fails at $.tags")


@pytest.mark.parametrize(
    ("schema", "good", "bad"),
    [
        ({"$schema": "http://json-schema.org/draft-04/schema#", "contains": {"const": 1}}, "[2, 1]", "[2]"),
        ({"type": "object", "minProperties": 2}, '{"a": 1, "b": 1}', '{"a": 1, "a": 1}'),
        ({"properties": {"a": {}, "b": {}}, "maxProperties": 1}, '{"a": 1}', '{"a": 1, "b": 1}'),
        ({"type": "string", "pattern": "^(?!a)", "maxLength": 8.0}, '"b"', '"a"'),
        ({"oneOf": [{"type": "string"}, {"maxLength": 3}]}, '"long"', '"a"'),
        ({"multipleOf": 0.1, "not": {"const": 0.2}}, "0.3", "0.2"),
        ({"dependencies": {"a": ["b"]}, "if": False, "then": False}, '{"a": 1, "b": 1}', '{"a": 1}'),
    ],
)
def test_what_no_grammar_can_hold_is_left_to_the_check(checker, schema, good, bad):
    needs_check, grammar = compiled(json_schema=json.dumps(schema))
    assert needs_check and all(set(ENDS) <= allowed_after(grammar, text.encode()) for text in (good, bad))
    assert checker.breach(json.dumps(schema), good) == ""
    assert "fails at" in checker.breach(json.dumps(schema), bad)


@pytest.mark.parametrize(
    ("name", "bad"),
    [
        ("date-time", "tomorrow at 3"),
        ("time", "3 pm"),
        ("duration", "PT"),
        ("hostname", "my host"),
        ("uri", "example.org"),
        ("uuid4", str(uuid.UUID(int=1, version=1))),
    ],
)
def test_the_check_holds_a_format_and_passes_whatever_its_grammar_writes(checker, name, bad):
    """Only the check sees the whole schema of a call whose arguments are not written as JSON."""
    schema, rng = json.dumps({"type": "string", "format": name}), random.Random(0)
    assert "fails at" in checker.breach(schema, json.dumps(bad))
    grammar = compiled(json_schema=schema)[1]
    for _ in range(10):
        text = b""
        while choices := sorted(allowed_after(grammar, text) & set(range(256))):
            text += b'"' if ord('"') in choices and rng.random() < 0.2 else bytes([rng.choice(choices)])
        assert checker.breach(schema, text.decode()) == ""


def test_an_unknown_format_is_an_annotation():
    needs_check, grammar = compiled(json_schema='{"type": "string", "format": "colour"}')
    assert not needs_check and allowed_after(grammar, b'"any"') == set(ENDS)


def test_a_check_that_cannot_end_is_a_breach_and_the_next_one_works(checker):
    assert "too much time" in checker.breach('{"pattern": "^(a+)+$"}', json.dumps("a" * 99 + "b"))
    assert "cannot be checked" in checker.breach('{"$ref": "#"}', "1")
    assert "cannot be checked" in checker.breach('{"$ref": "urn:elsewhere"}', "1")
    assert checker.breach("{}", "1") == ""


@pytest.mark.parametrize("own", ['start: "a" "b"+', 'root ::= "a" "b"+'])
def test_a_grammar_may_be_lark_or_gbnf(own):
    grammars = {"grammars": [{"lark_grammar": "start: @own"}, {"name": "own", "lark_grammar": own}]}
    assert allowed_after(compiled(grammars=json.dumps(grammars))[1], b"ab") == {ord("b"), *ENDS}


def test_a_budget_forces_the_closer_only_on_a_thought_that_has_used_it_up():
    budget = pb.ThinkingBudget(tokens=3, opener=b"<t>", closer=b"</t>", closing_tokens=b"</t>")
    _, grammar = compiled(grammars=json.dumps({"grammars": [{"lark_grammar": "start: /(?s:.*)/"}]}), budget=budget)
    for text, forced in [(b" <t>abc", "<"), (b"<t>abc</", "t"), ("<t>abé".encode(), "<"), (b"<t>ab<", "<")]:
        assert allowed_after(grammar, text) == {ord(forced)}
    for text in [b"<t>ab", b"<t>abc</t>", b"abcdefg", b"a<t>abc", b"<t>ab\xc3"]:
        assert len(allowed_after(grammar, text)) > 60


def test_a_keyword_newer_than_the_named_draft_is_enforced(allowed):
    assert allowed({"$schema": "http://json-schema.org/draft-04/schema#", "const": 7}) == {ord("7")}


def test_python_runs_on_while_a_tokenizers_tables_are_built(monkeypatch):
    large = vocabulary([*SPELLINGS, *(b"%x" % number for number in range(256, 60_000))])
    library = guidance.load(guidance.library_path())
    build, counts, count = library.llg_new_tokenizer_v2, [], 0

    def counted_build(*arguments):
        before, pointer = count, build(*arguments)
        counts.append(count - before)
        return pointer

    monkeypatch.setattr(library, "llg_new_tokenizer_v2", counted_build)
    builder = threading.Thread(target=Grammars().add_vocabulary, args=(large,))
    builder.start()
    while builder.is_alive():
        builder.join(0.001)  # gives up the GIL, so a builder that held it could lose it only once or twice
        count += 1
    assert counts[0] > 5


@pytest.mark.parametrize(
    ("choices", "forced"),
    [
        (["name!1", "name!2"], [b"name", b"!"]),
        (["-name", "-nb"], [b"-"]),
        (["-name", "-nab"], [b"-"]),
        (["a", "b"], []),
    ],
)
def test_forced_text_is_drafted_in_its_longest_tokens_and_none_reaches_past_it(choices, forced):
    grammars = Grammars()
    grammars.add_vocabulary(vocabulary(SPELLINGS))
    grammars.add_grammar(pb.Grammar(handle=1, json_schema=json.dumps({"enum": choices})))
    guide = Guide(grammars[1], [])
    guide.write(np.zeros((1, 12), np.uint32))
    assert [SPELLINGS[token] for token in guide.follow([ord('"')], look_ahead=2)] == forced
