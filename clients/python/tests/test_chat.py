"""What a real tiny model cannot show: reasoning in a stream, and streams that fail."""

import json

import pytest

from lorax import errors

THINKING = {"choices": [{"delta": {"reasoning": "Hm."}, "finish_reason": None}]}


def events(*chunks):
    return 200, b"".join(b"data: %b\n\n" % json.dumps(chunk).encode() for chunk in chunks)


def test_reasoning_streams_apart_and_is_sent_back(stub, connect):
    answer = {"choices": [{"delta": {"content": "Yes"}, "finish_reason": "stop"}]}
    usage = {"prompt_tokens": 1, "completion_tokens": 4, "completion_tokens_details": {"reasoning_tokens": 1}}
    stub.script = [events(THINKING, answer, {"choices": [], "usage": usage})] * 2
    *pieces, last = connect().chat_stream("Well?")
    assert [(piece.reasoning, piece.content) for piece in pieces] == [("Hm.", ""), ("", "Yes")]
    assert last.response.usage.reasoning_tokens == 1

    list(connect().chat_stream([last.response.message]))
    [sent] = stub.received[-1].json["messages"]
    assert (sent["reasoning"], sent["content"]) == ("Hm.", "Yes")


def test_a_stream_that_fails_or_ends_early_raises(stub, connect):
    stub.script = [events(THINKING, {"error": {"message": "it breaks the schema", "code": 400}}), events(THINKING)]
    with pytest.raises(errors.BadRequestError, match=r"^it breaks the schema$"):
        list(connect().chat_stream("Well?"))
    with pytest.raises(errors.IncompleteGenerationError):
        list(connect().chat_stream("Well?"))
