import agents
import openai

from benchmarks.scripts import KEY, MODELS

agents.set_tracing_disabled(True)


class Runs:
    def __init__(self, url, tool, turns, path=None, asynchronous=False):
        client = openai.AsyncOpenAI(api_key=KEY, base_url=url)
        model = agents.OpenAIChatCompletionsModel(MODELS["chat"], client)
        self.agent = agents.Agent(name="agent", model=model, tools=[agents.function_tool(tool)])
        self.turns = turns + 1

    def run(self, prompt):
        return agents.Runner.run_sync(self.agent, prompt, max_turns=self.turns).final_output

    async def arun(self, prompt):
        return (await agents.Runner.run(self.agent, prompt, max_turns=self.turns)).final_output


def derive(function):
    return agents.function_tool(function).params_json_schema
