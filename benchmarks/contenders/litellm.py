import functools

import litellm

from benchmarks.contenders import openai
from benchmarks.scripts import KEY, MODELS

litellm.telemetry = False


class Calls(openai.Calls):
    """It takes and returns the OpenAI SDK's shapes."""

    def __init__(self, url, dialect="chat", asynchronous=False):
        create = litellm.acompletion if asynchronous else litellm.completion
        self.create = functools.partial(create, api_key=KEY, api_base=url)
        self.model = f"openai/{MODELS[dialect]}"
