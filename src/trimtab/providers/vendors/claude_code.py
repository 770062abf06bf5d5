"""`claude-code`: Claude through the user's own `claude` program, in print mode.

The program holds its own login, which Trimtab never reads. It is used as a model and nothing more: its
tools, hooks, MCP servers and settings are off.
"""

import os
import re
import shutil
from collections.abc import Sequence
from functools import partial
from typing import Any, Literal

import msgspec

from trimtab import wire
from trimtab.core.errors import ConfigurationError, MissingCredentialError
from trimtab.core.lm import Endpoint
from trimtab.core.messages import Message
from trimtab.core.model_errors import ModelError
from trimtab.core.quirks import SAMPLING
from trimtab.core.request import Deadlines, Request
from trimtab.core.text import well_formed
from trimtab.providers.key import Key
from trimtab.providers.lm import ProviderLM, StreamOnly
from trimtab.providers.replies import AsyncHttpReply, HttpReply, Reading
from trimtab.providers.vendors.claude_output import ClaudeDecoder
from trimtab.providers.vendors.program import AsyncProgram, Program
from trimtab.transport.protocol import HttpResponse

_URL = "program:claude"
_FLAGS = (
    "--print",
    "--verbose",
    "--include-partial-messages",
    "--no-session-persistence",
    *("--input-format", "stream-json"),
    *("--output-format", "stream-json"),
    *("--max-turns", "1"),
    # Not --bare, which also switches the login off.
    "--safe-mode",
    "--strict-mcp-config",
    "--disable-slash-commands",
    *("--tools", ""),
    *("--disallowedTools", "mcp__*"),
    *("--setting-sources", ""),
    *("--settings", '{"disableAllHooks":true}'),
)
_SWITCHES = {
    "CLAUDE_CODE_DISABLE_ATTACHMENTS": "1",  # Else "@/some/file" in a prompt sends that file.
    "CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC": "1",
    "CLAUDE_CODE_MAX_RETRIES": "0",  # The caller has the one retry budget.
}
_ITS_OWN = ("CLAUDE_CONFIG_DIR", "CLAUDE_CODE_OAUTH_TOKEN", "CLAUDE_CODE_GIT_BASH_PATH")
# An API key or a cloud switch would be billed in place of the login.
_WITHHELD = re.compile(r"^(ANTHROPIC|CLAUDE|AWS_)|KEY|TOKEN|SECRET|PASSWORD|CREDENTIAL", re.IGNORECASE)
_MODEL = re.compile(r"\w[\w.:@/\[\]-]*", re.ASCII)
_NOT_CARRIED = ("tools", "output", "stop", "extra", "provider_tools", "service_tier", "headers", *SAMPLING)


class ClaudeCodeLM(ProviderLM):
    """Calls Claude through the user's own `claude` program, which holds the login."""

    @property
    def base_url(self) -> str:
        """A stand-in for plans to show. No request goes to it."""
        return _URL

    def check_credentials(self) -> None:
        """Raise if the program is not installed. Only a call can tell whether it is logged in."""
        self._program()

    def bind(self, request: Request, *, stream: bool = False) -> Endpoint:
        """Prepare a request, refusing what the program cannot carry."""
        if self._address.given:
            raise ConfigurationError(
                f"{self.provider.name} runs a program and has no base URL. Take it out of base_urls."
            )
        return _ClaudeEndpoint(self, request)

    def fetch(self, method: Literal["GET", "POST"], url_or_path: str, *_: Any, **__: Any) -> HttpResponse:
        """Always refuse, since there is no server to ask."""
        raise ConfigurationError(f"{self.provider.name} runs a program, so has no {url_or_path} to fetch.")

    def _environment(self) -> dict[str, str]:
        found = {**os.environ, **self._env}
        return {name: found[name] for name in found if name in _ITS_OWN or not _WITHHELD.search(name)}

    def _program(self) -> str:
        if found := shutil.which("claude", path=self._environment().get("PATH", "")):
            return os.path.abspath(found)
        raise MissingCredentialError(
            f"{self.provider.name} needs the `claude` program, which is not on PATH. "
            "Install Claude Code, run `claude`, then /login.",
            provider=self.provider.name,
        )


class _Invocation(msgspec.Struct):
    """The body of a request on this route, so that a plan shows all that the program is given."""

    arguments: list[str]
    environment: dict[str, str]
    system: str
    stdin: msgspec.Raw

    def command(self, program: str, folder: str) -> list[str]:
        if not self.system:
            # In place of the program's own, which is for coding.
            return [program, *self.arguments, "--system-prompt", ""]
        # Not an argument: those are limited in size, and every user of the machine can read them.
        path = os.path.join(folder, "system.txt")
        with open(path, "wb") as file:
            file.write(self.system.encode())
        return [program, *self.arguments, "--system-prompt-file", path]


class _ClaudeEndpoint(StreamOnly):
    url = _URL
    extend: Any = None

    def __init__(self, lm: ClaudeCodeLM, request: Request) -> None:
        self._lm = lm
        self._name = lm.provider.name
        self._request = request
        for name in _NOT_CARRIED:
            if (value := getattr(request, name)) or value == 0:
                raise self._cannot_carry(f"the setting {name!r}")
        if request.tool_choice not in (None, "auto", "none"):
            raise self._cannot_carry("a forced tool")
        if request.reasoning == "minimal":
            raise self._cannot_carry("reasoning='minimal'")
        if not _MODEL.fullmatch(request.model):
            raise self._cannot_carry(f"the model name {request.model!r}")
        bare = Request(request.model, max_output_tokens=1)
        self._codec = wire.codec("messages", bare, lm.provider.quirks, provider=self._name, stream=False)

    def encode(self, messages: Sequence[Message]) -> bytes:
        if not messages:
            raise self._cannot_carry("an empty prompt")
        if any(message.role != "user" for message in messages):
            raise self._cannot_carry("earlier assistant turns or tool results")
        content: list[Any] = []
        for turn in msgspec.json.decode(self._codec.encode(messages))["messages"]:
            blocks = turn["content"]
            content += [{"type": "text", "text": blocks}] if isinstance(blocks, str) else blocks
        # client_composed keeps a leading "/" and any "@path" as plain text.
        line = {"type": "user", "message": {"role": "user", "content": content}, "client_composed": True}
        system, stdin = well_formed(self._request.system or ""), msgspec.Raw(msgspec.json.encode(line))
        return msgspec.json.encode(_Invocation(*_options(self._request), system, stdin))

    def open(self, body: bytes, deadlines: Deadlines) -> HttpReply:
        reading = self._reading(deadlines)
        return HttpReply(self._start(body), reading)

    async def aopen(self, body: bytes, deadlines: Deadlines) -> AsyncHttpReply:
        reading = self._reading(deadlines)
        return AsyncHttpReply(AsyncProgram(self._start(body)), reading)

    def _reading(self, deadlines: Deadlines) -> Reading:
        return Reading(self._name, ClaudeDecoder(self._name, self._codec.decode), deadlines, Key())

    def _start(self, body: bytes) -> Program:
        call = msgspec.json.decode(body, type=_Invocation)
        program, env = self._lm._program(), self._lm._environment() | call.environment
        try:
            return Program(partial(call.command, program), bytes(call.stdin) + b"\n", env)
        except OSError as error:
            raise ModelError(
                f"Cannot start {program}: {error}. Check that `claude` works in a terminal.",
                kind="other",
                provider=self._name,
            ) from None

    def _cannot_carry(self, what: str) -> ModelError:
        return ModelError(
            f"{self._name} cannot carry {what}: `claude` takes one prompt and answers in text. "
            "Leave that out, or use the provider 'anthropic' with an API key.",
            kind="invalid_request",
            provider=self._name,
        )


def _options(request: Request) -> tuple[list[str], dict[str, str]]:
    """The arguments and the variables that carry the request's settings."""
    effort = [] if request.reasoning in (None, "off") else ["--effort", str(request.reasoning)]
    limits = {
        "CLAUDE_CODE_MAX_OUTPUT_TOKENS": request.max_output_tokens,
        "MAX_THINKING_TOKENS": 0 if request.reasoning == "off" else request.reasoning_budget,
    }
    variables = {name: str(limit) for name, limit in limits.items() if limit is not None}
    return [*_FLAGS, "--model", request.model, *effort], _SWITCHES | variables
