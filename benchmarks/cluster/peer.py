"""pydantic-ai's side, run in its own environment. Prints each run's seconds as JSON.

It is on its defaults, except that Temporal's sandbox is off, as it is for Trimtab. That only saves it time.
"""

import asyncio
import json
import os
import sys
import time
import uuid

from pydantic_ai import Agent, UsageLimits
from pydantic_ai.durable_exec.temporal import PydanticAIPlugin, PydanticAIWorkflow, TemporalDurability
from pydantic_ai.models.openai import OpenAIChatModel
from pydantic_ai.providers.openai import OpenAIProvider
from temporalio import workflow
from temporalio.client import Client
from temporalio.worker import Worker


async def fetch(page: int) -> str:
    """Fetch a page."""
    return f"{page:08}" * 256


provider = OpenAIProvider(base_url=os.environ["MODEL_URL"] + "/v1", api_key="made-up")
model = OpenAIChatModel("llama-3.3-70b-versatile", provider=provider)
agent = Agent(model, name="peer", tools=[fetch], capabilities=[TemporalDurability()])


@workflow.defn(sandboxed=False)
class Fetching(PydanticAIWorkflow):
    __pydantic_ai_agents__ = [agent]

    @workflow.run
    async def run(self, prompt: str) -> str:
        return (await agent.run(prompt, usage_limits=UsageLimits(request_limit=None))).output


async def main(turns, count):
    client = await Client.connect(os.environ["TEMPORAL_ADDRESS"], plugins=[PydanticAIPlugin()])
    queue, times = f"peer-{uuid.uuid4()}", []
    async with Worker(client, task_queue=queue, workflows=[Fetching]):
        for n in range(count):
            began = time.perf_counter()
            answer = await client.execute_workflow(
                Fetching.run, str(turns), id=f"{queue}-{n}", task_queue=queue
            )
            times.append(time.perf_counter() - began)
            assert answer == f"done {turns}"
    print(json.dumps(times))


if __name__ == "__main__":
    asyncio.run(main(*map(int, sys.argv[1:])))
