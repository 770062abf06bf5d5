"""Calls go through `direct`, its lightest way, and not through an agent."""

from pydantic_ai import Agent, Tool, direct
from pydantic_ai import messages as m
from pydantic_ai.models import ModelRequestParameters
from pydantic_ai.models.openai import OpenAIChatModel
from pydantic_ai.providers.openai import OpenAIProvider
from pydantic_ai.tools import ToolDefinition
from pydantic_ai.usage import UsageLimits

from benchmarks.scripts import KEY, MODELS


class Calls:
    def __init__(self, url, dialect="chat", asynchronous=False):
        self.model = OpenAIChatModel(MODELS[dialect], provider=OpenAIProvider(api_key=KEY, base_url=url))

    def message(self, role, text):
        if role == "user":
            return m.ModelRequest.user_text_prompt(text)
        return m.ModelResponse([m.TextPart(text)])

    def tool(self, name, description, schema):
        return ToolDefinition(name=name, description=description, parameters_json_schema=schema)

    def complete(self, messages, tools=None):
        offered = tools and ModelRequestParameters(function_tools=tools)
        return direct.model_request_sync(self.model, messages, model_request_parameters=offered).text

    async def acomplete(self, messages, tools=None):
        offered = tools and ModelRequestParameters(function_tools=tools)
        return (await direct.model_request(self.model, messages, model_request_parameters=offered)).text

    def stream(self, messages):
        with direct.model_request_stream_sync(self.model, messages) as events:
            return [_text(event) for event in events]

    async def astream(self, messages):
        async with direct.model_request_stream(self.model, messages) as events:
            return [_text(event) async for event in events]


def _text(event):
    if isinstance(event, m.PartDeltaEvent):
        return event.delta.content_delta
    return event.part.content if isinstance(event, m.PartStartEvent) else None


class Runs:
    def __init__(self, url, tool, turns, path=None, asynchronous=False):
        self.agent, self.limits = Agent(Calls(url).model, tools=[tool]), UsageLimits(request_limit=turns + 1)

    def run(self, prompt):
        return self.agent.run_sync(prompt, usage_limits=self.limits).output

    async def arun(self, prompt):
        return (await self.agent.run(prompt, usage_limits=self.limits)).output


def derive(function):
    return Tool(function).tool_def.parameters_json_schema
