import itertools
import json
import signal
import subprocess
import threading

import numpy as np
import pytest

from lorax_server.pb import shard_pb2 as pb
from lorax_server.sampling import guidance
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
        assert guide.write(mask), guide.error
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
        ({"properties": {"a": {"anyOf": [{"uniqueItems": True}]}}}, "`uniqueItems`, at #/properties/a/anyOf/0,"),
        ({"$schema": "http://json-schema.org/draft-04/schema#", "contains": {}}, "`contains`"),
        ({"type": "object", "minProperties": 2}, "`minProperties`"),  # one key, twice, would pass for two
        ({"x-guidance": {"lenient": True}}, "`x-guidance`"),
        ({"$ref": "#/elsewhere", "elsewhere": {"not": {}}}, "not"),
        ({"$ref": "other.json"}, "does not fetch"),
        ({"type": "string", "format": "colour"}, "Unknown format: colour"),
        ({"type": "string", "pattern": "(?=a)"}, "look-around"),
        ({"oneOf": [{"type": "string"}, {"maxLength": 3}]}, "use `anyOf`"),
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
    assert list(grammars.matchers) == [2]


def test_what_restricts_nothing_is_accepted(allowed):
    properties = {"not": {"type": "array", "uniqueItems": False, "title": "x", "x-order": 1, "default": {"if": 1}}}
    schema = {"type": "object", "properties": properties, "required": ["not"], "propertyNames": {"type": "string"}}
    assert allowed(schema, '{"not":[]}') == set(ENDS)
    assert allowed(True, "null") == set(ENDS)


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
