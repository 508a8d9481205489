"""What the SDK adds to lorax-client."""

import asyncio
from concurrent.futures import ThreadPoolExecutor

import peft
import pytest
import transformers

from lorax import AsyncClient, Client, errors

from ..harness import wait_for


@pytest.fixture
def admin(server):
    with Client(server.url, api_key=server.admin_key, timeout=180) as client:
        yield client


def tokens(answer):
    return [token.id for token in answer.details.tokens]


def test_an_adapter_pushed_in_any_form_answers_as_peft_does(admin, cases, monkeypatch):
    monkeypatch.chdir(cases.folder)  # where the adapter's base is; PEFT would otherwise look for it on the Hub
    case, before = cases["rank-alpha-patterns"], cases["rank-3"]
    model = peft.PeftModel.from_pretrained(transformers.AutoModelForCausalLM.from_pretrained(case.base), case.adapter)
    plain = transformers.AutoModelForCausalLM.from_pretrained(case.base)
    plain.load_adapter(case.adapter)
    state_dict = (peft.get_peft_model_state_dict(model), model.peft_config["default"])

    for form in [(case.adapter,), (model,), (plain,), state_dict]:
        replaced = admin.push_adapter("team/é 1", before.adapter)
        pushed = admin.push_adapter("team/é 1", *form)
        answer = admin.generate(case.prompt, pushed.name, max_new_tokens=len(case.tokens), ignore_eos_token=True)
        assert tokens(answer) == case.tokens
        assert answer.adapter_version == pushed.version != replaced.version
    admin.delete_adapter("team/é 1")


def test_an_adapter_is_listed_until_it_is_deleted(server, cases):
    async def life():
        async with AsyncClient(server.url, api_key=server.admin_key) as client:
            pushed = await client.push_adapter("short-lived", cases["rank-24"].adapter)
            [event] = [it async for it in client.generate_stream("the", "short-lived", max_new_tokens=1)]
            [listed] = [it for it in await client.list_adapters() if it.id == "short-lived"]
            assert (listed.rank, listed.tier) == (24, "device") and listed.bytes > 0
            assert listed.version == event.adapter_version == pushed.version

            await client.delete_adapter("short-lived")
            assert "short-lived" not in [it.id for it in await client.list_adapters()]
            with pytest.raises(errors.NotFoundError):
                await client.delete_adapter("short-lived")

    asyncio.run(life())


def test_a_chat_streams_to_the_same_answer_which_can_be_sent_back(server, admin, cases):
    digit = {"properties": {"n": {"enum": [1, 2]}}, "required": ["n"]}
    tools = [{"type": "function", "function": {"name": "pick", "parameters": digit}}]
    arguments = {"adapter_id": cases["rank-3"].adapter, "temperature": 0, "tools": tools, "tool_choice": "pick"}
    whole = admin.chat("the", **arguments)
    [call] = whole.message.tool_calls
    assert (whole.finish_reason, call.function.name) == ("tool_calls", "pick") and whole.adapter_version

    async def streamed():
        return [
            event async for event in AsyncClient(server.url, api_key=server.admin_key).chat_stream("the", **arguments)
        ]

    last = asyncio.run(streamed())[-1].response
    assert last.message.tool_calls[0].function == call.function and last.usage.cached_tokens > 0
    assert (last.message.content, last.usage.completion_tokens) == (None, whole.usage.completion_tokens)

    history = [
        {"role": "user", "content": "the"},
        whole.message,
        {"role": "tool", "tool_call_id": call.id, "content": "a"},
    ]
    *events, last = admin.chat_stream(history, max_new_tokens=3, ignore_eos=True)
    assert len(events) == 3 and "".join(event.content for event in events) == last.response.message.content
    with pytest.raises(errors.BadRequestError, match=r"^[^{]*`temprature`"):
        admin.chat("the", temprature=0)


def test_a_refused_push_says_why(server, admin, cases):
    large, broken = cases["rank-256"].adapter, cases["truncated"]
    with pytest.raises(errors.AuthenticationError):
        Client(server.url).push_adapter("refused", large)
    with pytest.raises(errors.ShardNotReadyError, match="admin"):
        asyncio.run(AsyncClient(server.url, api_key=server.api_key).push_adapter("refused", large))
    with pytest.raises(errors.GenerationError, match=broken.refuse_word):
        admin.push_adapter("refused", broken.adapter)


@pytest.mark.parametrize("kind", [Client, AsyncClient])
def test_a_batch_wider_than_the_server_is_answered_in_order(server, cases, kind):
    asked = [cases[name] for name in ("llama-base", "rank-1", "rank-16")] * 4
    prompts = [{"prompt": case.prompt, "adapter_id": case.adapter} for case in asked]
    client = kind(server.url, api_key=server.api_key)
    answers = client.generate_many(prompts, concurrency=8, max_new_tokens=12, ignore_eos_token=True)
    answers = asyncio.run(answers) if kind is AsyncClient else answers
    assert [tokens(answer) for answer in answers] == [case.tokens for case in asked]


def test_a_call_outlasts_a_full_server(server, cases, full):
    """It has the flood's key. Another key is another tenant, which would be let in."""

    def refusals():
        return server.metric("lorax_request_failure", err="overloaded")

    case, before = cases["llama-base"], refusals()
    with Client(server.url, api_key=server.api_key, timeout=180) as client, ThreadPoolExecutor(1) as thread:
        with full():
            answer = thread.submit(client.generate, case.prompt, max_new_tokens=4)
            wait_for(lambda: refusals() > before, 60)
        assert tokens(answer.result()) == case.tokens[:4]
