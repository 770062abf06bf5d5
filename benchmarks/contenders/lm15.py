import lm15

from benchmarks.scripts import KEY, MODELS

CLASSES = {"responses": "OpenAILM", "messages": "AnthropicLM", "gemini": "GeminiLM"}


class Calls:
    def __init__(self, url, dialect="chat", asynchronous=False):
        name = CLASSES.get(dialect, "OpenAIChatLM")
        options = {"compat": dialect} if dialect == "openrouter" else {}
        if asynchronous:
            from lm15.transports import StdlibAsyncTransport

            # The default of 100 would make most of 500 streams wait their turn.
            name, options["transport"] = f"Async{name}", StdlibAsyncTransport(max_connections=1000)
        self.lm = getattr(lm15, name)(api_key=KEY, base_url=url, **options)
        self.model = MODELS[dialect]

    def message(self, role, text):
        return lm15.Message.user(text) if role == "user" else lm15.Message.assistant(text)

    def picture(self, text, data):
        from lm15.types import image

        return lm15.Message.user([text, image(data=data, media_type="image/png")])

    def tool(self, name, description, schema):
        return lm15.FunctionTool(name, description, schema)

    def complete(self, messages, **tools):
        return self.lm.complete(lm15.Request(self.model, messages, **tools)).text

    async def acomplete(self, messages, **tools):
        return (await self.lm.complete(lm15.Request(self.model, messages, **tools))).text

    def stream(self, messages):
        return [
            event.delta.text
            for event in self.lm.stream(lm15.Request(self.model, messages))
            if isinstance(event, lm15.StreamDeltaEvent) and isinstance(event.delta, lm15.TextDelta)
        ]

    async def astream(self, messages):
        return [
            event.delta.text
            async for event in self.lm.stream(lm15.Request(self.model, messages))
            if isinstance(event, lm15.StreamDeltaEvent) and isinstance(event.delta, lm15.TextDelta)
        ]

    def streamed_arguments(self, messages, tools):
        # `materialize_response` would parse all the text so far at each delta, which is far slower.
        return "".join(
            event.delta.input
            for event in self.lm.stream(lm15.Request(self.model, messages, tools=tools))
            if isinstance(event, lm15.StreamDeltaEvent) and isinstance(event.delta, lm15.ToolCallDelta)
        )
