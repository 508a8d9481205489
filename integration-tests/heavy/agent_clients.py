"""Run by test_agents.py, in the environment that has these clients. They find the server by their usual variables."""

import asyncio
from typing import Literal

import agents
import anthropic
import openai
import pydantic
import pydantic_ai
import pytest
from openai.types.responses import Response, ResponseStreamEvent

MODEL = "granite"
CAPITAL = "What is the capital of Japan? Answer in one word."
WEATHER = "What is the weather in Paris?"
GREEDY = {"temperature": 0}


class Capital(pydantic.BaseModel):
    city: Literal["Osaka", "Tokyo"]


@pytest.fixture
def weather():
    """A tool whose result the model cannot guess, and the cities for which it was called."""
    cities = []

    def get_weather(city: str) -> str:
        """Get the current weather in a city."""
        cities.append(city)
        return "Sleet, 37 degrees"

    return get_weather, cities


def test_openais_responses_plain_streamed_and_parsed():
    responses = openai.OpenAI(max_retries=0).responses
    request = {"model": MODEL, "input": CAPITAL, "max_output_tokens": 20, **GREEDY}
    plain = responses.create(**request)
    assert "Tokyo" in plain.output_text and Response.model_validate(plain.to_dict()).status == "completed"

    with responses.stream(**request) as stream:
        events = list(stream)
        assert stream.get_final_response().output_text == plain.output_text
    assert "".join(it.delta for it in events if it.type == "response.output_text.delta") == plain.output_text
    for event in responses.create(**request, stream=True):
        pydantic.TypeAdapter(ResponseStreamEvent).validate_python(event.to_dict())

    assert responses.parse(**request, text_format=Capital).output_parsed == Capital(city="Tokyo")
    with pytest.raises(openai.BadRequestError, match="previous_response_id"):
        responses.create(**request, previous_response_id=plain.id)


def test_anthropics_messages_plain_streamed_parsed_and_counted():
    messages = anthropic.Anthropic(max_retries=0).messages
    conversation = {"model": MODEL, "system": "Be brief.", "messages": [{"role": "user", "content": CAPITAL}]}
    request = conversation | {"max_tokens": 20, "extra_body": GREEDY}
    plain = anthropic.types.Message.model_validate(messages.create(**request).to_dict())
    assert "Tokyo" in plain.content[0].text and plain.stop_reason == "end_turn"
    counted = messages.count_tokens(**conversation).input_tokens
    assert counted == plain.usage.input_tokens + plain.usage.cache_read_input_tokens

    with messages.stream(**request) as stream:
        assert "".join(stream.text_stream) == plain.content[0].text
        assert stream.get_final_message().usage.output_tokens == plain.usage.output_tokens
    assert messages.parse(**request, output_format=Capital).parsed_output == Capital(city="Tokyo")
    with pytest.raises(anthropic.AuthenticationError):
        anthropic.Anthropic(api_key="wrong").messages.create(**request)


def test_a_streamed_tool_loop_with_anthropics_client(weather):
    """The runner asks for a stored thread first, and must take the refusal as its cue to do without."""
    get_weather, cities = weather
    tool = anthropic.beta_tool(get_weather)
    request = {"model": MODEL, "messages": [{"role": "user", "content": WEATHER}], "max_tokens": 40}
    messages = anthropic.Anthropic(max_retries=0).beta.messages
    runner = messages.tool_runner(**request, extra_body=GREEDY, tools=[tool], stream=True, max_iterations=3)
    assert "37" in runner.until_done().content[0].text and cities == ["Paris"]


@pytest.mark.parametrize("streamed", [False, True])
def test_a_tool_loop_with_the_openai_agents_sdk(weather, streamed):
    get_weather, cities = weather
    settings = agents.ModelSettings(max_tokens=40, **GREEDY)
    agent = agents.Agent(
        name="Forecaster", model=MODEL, model_settings=settings, tools=[agents.function_tool(get_weather)]
    )

    async def run():
        async with openai.AsyncOpenAI(max_retries=0) as client:
            config = agents.RunConfig(model_provider=agents.OpenAIProvider(openai_client=client))
            if not streamed:
                return await agents.Runner.run(agent, WEATHER, max_turns=3, run_config=config)
            result = agents.Runner.run_streamed(agent, WEATHER, max_turns=3, run_config=config)
            assert [event async for event in result.stream_events()]
            return result

    assert "37" in asyncio.run(run()).final_output and cities == ["Paris"]


@pytest.mark.parametrize("api", ["openai", "openai-chat"])
def test_a_tool_loop_with_pydantic_ai(weather, api):
    get_weather, cities = weather
    agent = pydantic_ai.Agent(f"{api}:{MODEL}", tools=[get_weather], model_settings={"max_tokens": 40, **GREEDY})
    assert "37" in agent.run_sync(WEATHER).output and cities == ["Paris"]
