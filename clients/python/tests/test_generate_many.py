import threading

import pytest

from lorax import errors

FULL = 429, {"error": "full", "error_type": "overloaded"}
MISSING = 424, {"error": "no such adapter", "error_type": "generation"}


def texts(answers):
    return [answer.generated_text for answer in answers]


def test_answers_keep_their_order_and_concurrency_is_used_but_not_passed(connect, stub, capsys):
    room, together = threading.Semaphore(8), threading.Barrier(8)

    def answer(request):
        assert room.acquire(blocking=False)
        together.wait(60)  # lets them go in any order
        room.release()
        return stub.echo(request)

    stub.answer = answer
    prompts = [str(number) for number in range(400)]
    assert texts(connect().generate_many(iter(prompts), concurrency=8, progress=True)) == prompts
    assert len(stub.received) == 400
    assert "400/400" in capsys.readouterr().err


def test_a_prompt_may_bring_its_own_arguments(connect, stub, capsys):
    connect().generate_many(["a", {"prompt": "b", "adapter_id": "own"}], adapter_id="shared", seed=1, concurrency=1)
    sent = [request.json["parameters"] for request in stub.received]
    assert [(it["adapter_id"], it["seed"]) for it in sent] == [("shared", 1), ("own", 1)]
    assert capsys.readouterr().err == ""


def test_conversations_go_to_chat(connect, stub):
    def answer(request):
        message = {"content": f"{request.path} {request.json['model']} {request.json['messages'][0]['content']}"}
        usage = {"prompt_tokens": 1, "completion_tokens": 1}
        return 200, {"choices": [{"message": message, "finish_reason": "stop"}], "usage": usage}

    stub.answer = answer
    first, second = ([{"role": "user", "content": text}] for text in "ab")
    answers = connect().generate_many([first, {"messages": second, "adapter_id": "own"}], adapter_id="shared")
    assert [it.message.content for it in answers] == ["/v1/chat/completions shared a", "/v1/chat/completions own b"]


def test_no_prompts_give_no_answers(connect):
    assert connect().generate_many([]) == []


@pytest.mark.parametrize(
    ("prompts", "options", "words"),
    [
        (["a", ""], {}, "prompt 1: `inputs`"),
        (["a", None], {}, "prompt 1"),
        (["a"], {"max_tokens": 1}, "max_tokens"),
        (["a"], {"concurrency": 0}, "concurrency"),
        ([{"role": "user", "content": "a"}], {}, "list of conversations"),
        (["a", []], {}, "prompt 1: the conversation"),
        ("abc", {}, "must be a list"),
    ],
)
def test_nothing_is_sent_unless_all_is_valid(connect, stub, prompts, options, words):
    with pytest.raises(errors.ValidationError, match=words):
        connect().generate_many(prompts, **options)
    assert not stub.received


def test_a_failure_loses_no_answer(connect, stub):
    stub.answer = lambda request: MISSING if request.json["inputs"] == "b" else stub.echo(request)
    with pytest.raises(errors.BatchError, match="prompt 1 failed: no such adapter") as caught:
        connect().generate_many(["a", "b", "c"], concurrency=1)
    first, second, third = caught.value.results
    assert (first.generated_text, second, third) == ("a", caught.value.__cause__, None)

    first, second, third = connect().generate_many(["a", "b", "c"], return_exceptions=True)
    assert texts([first, third]) == ["a", "c"] and isinstance(second, errors.GenerationError)


def test_a_prompt_waits_its_turn_for_as_long_as_others_are_answered(connect, stub, pauses):
    """The server turns `unlucky` away ten times, and answers at least one other prompt in between."""
    turn, refusals = threading.Semaphore(0), []
    passes = threading.Semaphore(0)

    def answer(request):
        if len(refusals) < 10 and request.json["inputs"] == "unlucky":
            turn.release(2)
            # The second pass shows that the client has read the first one's answer.
            assert passes.acquire(timeout=60) and passes.acquire(timeout=60)
            refusals.append(request)
            return FULL
        if request.json["inputs"] != "unlucky":
            assert turn.acquire(timeout=60)
            passes.release()
        return stub.echo(request)

    stub.answer = answer
    prompts = ["unlucky", *"x" * 20]
    assert texts(connect(max_retries=1).generate_many(prompts, concurrency=2)) == prompts
    assert len(pauses) == 10
