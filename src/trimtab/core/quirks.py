"""How one server departs from its dialect. A codec reads these, and never a provider's name."""

from typing import Literal

from msgspec import Struct

from trimtab.core.request import Grammar

SchemaSubset = Literal["any", "openai", "anthropic", "gemini", "strict_all_required"]


class Quirks(Struct, frozen=True, kw_only=True):
    # What the server takes, whichever the model. Fitting reads these.
    grammar: Grammar = "schema"
    """The strongest output format that the server enforces."""
    json_mode: bool = True
    schema_subset: SchemaSubset = "any"
    schema_with_tools: bool = True
    """False where a schema beside tools is refused, or makes the model skip them."""
    schema_is_shown: bool = True
    """False where the server enforces a schema but never shows it to the model."""
    strict_tools: bool = True
    tool_choices: tuple[Literal["auto", "none", "required", "named"], ...] = (
        "auto",
        "none",
        "required",
        "named",
    )
    unsupported: tuple[str, ...] = ()
    """Fields of `Request` that the server refuses or ignores."""
    min_output_tokens: int = 1
    metadata: Literal["openrouter", "ollama", "llamacpp"] | None = None
    """Where the server describes its models."""
    models_of: str | None = None
    """The provider whose entries in the bundled model table apply here too."""

    # How things are spelled on the wire. Codecs read these.
    output_cap_field: str = "max_tokens"
    """Chat only; the other dialects have one name."""
    system_role: Literal["system", "developer"] = "system"
    """On Responses, `system` means the `instructions` field."""
    reasoning_style: Literal["native", "object", "switch", "off_switch"] = "native"
    """`object` is OpenRouter's. `switch` adds `thinking.type` to any level, `off_switch` only to off."""
    reasoning_replay: Literal["never", "as_received", "reasoning_content", "required"] = "as_received"
    """The field in which Chat reasoning goes back. `required` is `reasoning_content`, on every turn."""
    call_ids: Literal["portable", "nine_characters", "unsent"] = "portable"
    """The form given to call ids that the server did not write itself."""
    object_arguments: bool = False
    """True where a past call's arguments must be a JSON object, though the dialect carries text."""
    result_media: tuple[str, ...] = ()
    """Prefixes of the media types that a tool result may hold. Others follow it as user content."""
    document_part: Literal["file", "file_or_url", "document_url"] = "file"
    """How Chat carries a document. `file` takes bytes only."""
    cache_marks: str | None = None
    """Where caching is opt-in: the prefix of the model ids that need `cache_control`. Empty means all."""
    encrypted_reasoning: str | None = None
    """Where Responses reasoning goes back only as ciphertext: a pattern for the model ids that reason."""
    signed_thinking: bool = False
    """True where a thinking block that was cut before its signature is refused."""
    reports_cost: bool = False
    """True where usage holds the call's price in US dollars."""
    stream_options: bool = True
    """False where a Chat stream reports usage unasked, and the option is refused."""
    required_choice: Literal["required", "any"] = "required"
    instructions_required: bool = False
