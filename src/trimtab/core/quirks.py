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
