import functools

import anthropic

from benchmarks.scripts import KEY, MODELS


class Calls:
    def __init__(self, url, dialect="messages", asynchronous=False):
        make = anthropic.AsyncAnthropic if asynchronous else anthropic.Anthropic
        client = make(api_key=KEY, base_url=url.removesuffix("/v1"))
        self.create = functools.partial(client.messages.create, model=MODELS[dialect], max_tokens=1024)

    def message(self, role, text):
        return {"role": role, "content": text}

    def tool(self, name, description, schema):
        return {"name": name, "description": description, "input_schema": schema}

    def complete(self, messages, **tools):
        return self.create(messages=messages, **tools).content[0].text

    async def acomplete(self, messages, **tools):
        return (await self.create(messages=messages, **tools)).content[0].text

    def stream(self, messages):
        events = self.create(messages=messages, stream=True)
        return [event.delta.text for event in events if event.type == "content_block_delta"]

    async def astream(self, messages):
        events = await self.create(messages=messages, stream=True)
        return [event.delta.text async for event in events if event.type == "content_block_delta"]
