"""What is asked of a model, in no provider's words."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar, Literal, TypedDict

from msgspec import Struct, field

from trimtab.core.messages import Message

Effort = Literal["off", "minimal", "low", "medium", "high", "xhigh", "max"]
Grammar = Literal["schema", "json", "none"]
ServiceTier = Literal["auto", "default", "flex", "priority"]
ProviderToolName = Literal["web_search", "code_execution"]
JsonSchema = dict[str, Any]
HEADER_NAME = r"[-!#$%&'*+.^_`|~0-9A-Za-z]+"
"""A pattern for the names that HTTP allows."""

TOOL_NAME = r"[a-zA-Z0-9_-]{1,64}"
"""The names that every provider takes."""


class FunctionTool(Struct, frozen=True):
    """A tool as the model sees it: a name, a description and the JSON Schema of its arguments."""

    name: str
    description: str | None = None
    parameters: JsonSchema = field(default_factory=lambda: {"type": "object", "properties": {}})
    strict: bool = False
    """Ask the provider to enforce `parameters` while the model writes."""


class ProviderTool(Struct, frozen=True):
    """A tool that the provider runs itself, within one reply. It never becomes a `ToolCall`."""

    name: ClassVar[ProviderToolName]


class WebSearch(ProviderTool, frozen=True):
    """Lets the model search the web. Its sources come back as `citations`."""

    name = "web_search"


class CodeExecution(ProviderTool, frozen=True):
    """Lets the model run code in the provider's sandbox."""

    name = "code_execution"


class HiddenHeaders:
    """A caller's checked headers. They may be secret, so they travel where no repr or encoder looks."""

    __slots__ = ("by_name",)

    def __init__(self, by_name: dict[str, str]) -> None:
        self.by_name = by_name


class OutputFormat(Struct, frozen=True):
    """Asks for JSON: to a schema with an object at its root, or of any shape when `schema` is None."""

    schema: JsonSchema | None = None
    name: str = "answer"
    strict: bool = True


class Request(Struct, frozen=True, repr_omit_defaults=True):
    """One model call. A router sends it as given; `Client` fits it to the model first."""

    model: str
    messages: Sequence[Message] = ()
    tools: Sequence[FunctionTool] = ()
    system: str | None = None
    tool_choice: str | None = None
    """`auto`, `none`, `required`, or the name of a tool."""
    output: OutputFormat | None = None
    reasoning: Effort | None = None
    reasoning_budget: int | None = None
    max_output_tokens: int | None = None
    temperature: float | None = None
    top_p: float | None = None
    stop: Sequence[str] = ()
    prompt_cache: bool = False
    extra: Mapping[str, Any] | None = None
    """Raw provider fields, merged into the body last; objects merge key by key."""
    provider_tools: Sequence[ProviderToolName] = ()
    top_k: int | None = None
    seed: int | None = None
    frequency_penalty: float | None = None
    presence_penalty: float | None = None
    logprobs: bool | None = None
    top_logprobs: int | None = None
    service_tier: ServiceTier | None = None
    headers: HiddenHeaders | None = None
    """Set by `Client`, from `headers=`."""


class SharedSettings(TypedDict, total=False):
    """The keyword settings that `Client` and `Agent` take alike. None means not set."""

    tool_choice: str | None
    reasoning: Effort | None
    reasoning_budget: int | None
    max_output_tokens: int | None
    temperature: float | None
    top_p: float | None
    top_k: int | None
    seed: int | None
    frequency_penalty: float | None
    presence_penalty: float | None
    logprobs: bool | None
    top_logprobs: int | None
    stop: str | Sequence[str] | None
    service_tier: ServiceTier | None
    grammar: Grammar | None
    operation: str | None
    prompt_cache: bool | None
    timeout: float | None
    extra: Mapping[str, Any] | None
    headers: Mapping[str, str] | None


class Settings(SharedSettings, total=False):
    system: str | None


class CallSettings(Settings, total=False):
    tools: Sequence[FunctionTool | ProviderTool | Callable[..., Any]] | None


class Deadlines(Struct, frozen=True):
    """Seconds that a call may take. The last two apply to streams, and comments do not reset them."""

    whole_call: float = 600
    first_token: float | None = 180
    idle: float | None = 120
