from google import genai
from google.genai import types

from benchmarks.scripts import KEY, MODELS


class Calls:
    def __init__(self, url, dialect="gemini", asynchronous=False):
        options = types.HttpOptions(base_url=url.removesuffix("v1"), api_version="v1")
        self.client = genai.Client(api_key=KEY, http_options=options)
        self.models = self.client.aio.models if asynchronous else self.client.models
        self.model = MODELS[dialect]

    def message(self, role, text):
        return types.Content(role="user" if role == "user" else "model", parts=[types.Part(text=text)])

    def tool(self, name, description, schema):
        return types.FunctionDeclaration(name=name, description=description, parameters_json_schema=schema)

    def complete(self, messages, tools=None):
        return self._generate(messages, tools).text

    async def acomplete(self, messages, tools=None):
        return (await self._generate(messages, tools)).text

    def stream(self, messages):
        chunks = self.models.generate_content_stream(model=self.model, contents=messages)
        return [chunk.text for chunk in chunks]

    async def astream(self, messages):
        chunks = await self.models.generate_content_stream(model=self.model, contents=messages)
        return [chunk.text async for chunk in chunks]

    def _generate(self, messages, tools):
        config = tools and types.GenerateContentConfig(tools=[types.Tool(function_declarations=tools)])
        return self.models.generate_content(model=self.model, contents=messages, config=config)
