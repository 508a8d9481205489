"""Samples once with verifiers' training client, and prints the tokens. Takes a URL, a base and an adapter."""

import asyncio
import json
import sys

from verifiers.v1.clients.train import TrainClient
from verifiers.v1.configs.client import TrainClientConfig
from verifiers.v1.dialects import ChatDialect
from verifiers.v1.types import SamplingConfig


async def main(url, base, adapter):
    client = TrainClient(TrainClientConfig(base_url=f"{url}/v1", api_key_var="NO_KEY", renderer_model_name=base))
    body = {"model": adapter, "messages": [{"role": "user", "content": "Why do birds sing?"}]}
    response = await client.get_response(ChatDialect(), body, SamplingConfig(temperature=0.7, max_tokens=8, seed=1))
    await client.close()
    print(json.dumps([response.tokens.prompt_ids, response.tokens.completion_ids, response.tokens.completion_logprobs]))


asyncio.run(main(*sys.argv[1:]))
