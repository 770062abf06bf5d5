"""The answer's schema and strict tools: enforced as far as the model can, and otherwise shown."""

from __future__ import annotations

from typing import TYPE_CHECKING

import msgspec
from msgspec.structs import replace

from trimtab.core.request import Grammar, JsonSchema, OutputFormat
from trimtab.fit.draft import Draft
from trimtab.fit.tools import choose_tool_choice

# A call with no schema should not pay for loading the schema package.
if TYPE_CHECKING:
    from trimtab.schema.projection import Projection

_SHOWN = "Give your final answer as JSON that matches this JSON Schema, with no other text:\n"
_JSON_ONLY = "Reply with one JSON object."
_NO_STRICT_TOOLS = "the model has no strict tools"
_STRIPPED = "the provider cannot enforce these constraints, so they are left to the local check"
_LIMITED = ("strict tools", "optional properties", "unions")


def object_rooted(schema: JsonSchema) -> JsonSchema:
    """The schema itself if its root is an object, and otherwise its wrapper."""
    from trimtab.schema.projection import wrap

    return wrap(schema)


def fit_format(draft: Draft, schema: JsonSchema | None) -> tuple[Projection | None, bool]:
    """Write the reply's format and the tool choice. They are settled together, since they can clash.

    Returns the projection that is enforced, if any, and whether the schema is held for a later request.
    """
    wanted = draft.intent.grammar or "schema"
    if wanted == "schema" and schema is None:  # There is nothing to enforce, whatever a profile says.
        wanted = "none"
    grammar, projection, why = _strongest(draft, wanted, schema)
    if grammar != "none" and draft.fallback.no_format:
        grammar, why = "none", "an earlier reply stalled or was rejected under the format"
    elif grammar != "none" and draft.fields.get("provider_tools"):
        # The schema cannot be held, since these tools are used within the reply that answers.
        if grammar == "json" or not _takes_format_with_tools(draft, None):
            grammar, why = "none", "the model takes no such format beside the provider's tools"
    if clash := _fit_tool_choice(draft, has_format=grammar != "none"):
        grammar, why = "none", "the model takes no format beside tools"
    projection = projection if grammar == "schema" else None
    if held := clash and schema is not None:
        # It is not shown either: a small model that sees the schema skips its tools and invents an answer.
        why += ", so the schema is held until the tool phase ends"
    else:
        _write_format(draft, schema, grammar, projection)
        why += "; the schema is shown in the system prompt" if schema is not None else ""
    draft.adjust("grammar", wanted, grammar, why)
    return projection, held


def _strongest(
    draft: Draft, wanted: Grammar, schema: JsonSchema | None
) -> tuple[Grammar, Projection | None, str]:
    """The strongest format that is both wanted and possible, and why it is no stronger."""
    quirks, model, reason = draft.quirks, draft.capabilities, ""
    if wanted == "schema" and schema is not None:
        if quirks.grammar != "schema":
            reason = f"{draft.row.name} does not enforce schemas"
        elif "schema" not in model.grammars:
            reason = draft.unsupported.get("schema", "the model is not known to enforce schemas")
        elif isinstance(result := _project(draft, schema, is_tool=False), str):
            reason = f"the schema cannot be enforced here: {result}"
        else:
            return "schema", result, ""
    has_json_mode = quirks.json_mode and "json" in model.grammars and "json" not in draft.unsupported
    if wanted != "none" and quirks.grammar != "none" and has_json_mode:
        return "json", None, reason
    return "none", None, reason or "the model has no JSON mode"


def _fit_tool_choice(draft: Draft, *, has_format: bool) -> bool:
    """Write the choice, and withhold tools that are not to be called. True if the format must give way."""
    choice, reason = choose_tool_choice(draft)
    clash = has_format and bool(draft.tools) and not _takes_format_with_tools(draft, choice)
    withheld = None
    if draft.tools and draft.intent.tool_choice == "none" and (choice is None or clash):
        withheld = "the model is kept from calling tools by not being given them"
    elif clash and draft.fallback.release_schema:
        withheld = "the tool phase is over, and the model takes no format beside tools"
    if withheld:
        draft.adjust("tools", [tool.name for tool in draft.tools], None, withheld)
        draft.tools, choice = (), None
    draft.fields["tool_choice"] = choice
    draft.adjust("tool_choice", draft.intent.tool_choice, choice, withheld or reason)
    return clash and not withheld


def _takes_format_with_tools(draft: Draft, choice: str | None) -> bool:
    rule = draft.quirks.schema_with_tools and draft.capabilities.schema_with_tools
    return choice in (None, "auto", "none") if rule == "unforced" else bool(rule)


def _write_format(
    draft: Draft, schema: JsonSchema | None, grammar: Grammar, projection: Projection | None
) -> None:
    shown = schema
    if projection is not None:
        draft.fields["output"] = OutputFormat(projection.schema)
        draft.adjust("answer", projection.stripped or None, None, _STRIPPED)
        may_be_ignored = any("structured_outputs" in host.lacks for host in draft.capabilities.hosts)
        if draft.quirks.schema_is_shown and not may_be_ignored:
            shown = None
        elif projection.changed_shape:
            # A model that is shown one shape and held to another stalls on whitespace.
            shown = projection.schema
    elif grammar == "json":
        draft.fields["output"] = OutputFormat()
        if schema is None and draft.capabilities.json_must_be_named:
            draft.guidance = _JSON_ONLY
            draft.adjust("system", None, _JSON_ONLY, "JSON mode is refused unless the prompt names JSON")
    if shown is not None:
        draft.guidance = _SHOWN + msgspec.json.encode(shown).decode()


def fit_strict_tools(draft: Draft) -> dict[str, Projection]:
    """Write the tools. One that cannot be strict is still sent, and its arguments are checked locally."""
    fitted, projections = [], {}
    possible = draft.quirks.strict_tools and "schema" in draft.capabilities.grammars
    for tool in draft.tools:
        if tool.strict:
            result = _project(draft, tool.parameters, is_tool=True) if possible else _NO_STRICT_TOOLS
            if isinstance(result, str):
                draft.adjust(f"tools.{tool.name}.strict", True, False, result)
                tool = replace(tool, strict=False)
            else:
                draft.adjust(f"tools.{tool.name}", result.stripped or None, None, _STRIPPED)
                projections[tool.name] = result
                tool = replace(tool, parameters=result.schema)
        fitted.append(tool)
    draft.fields["tools"] = tuple(fitted)
    return projections


def _project(draft: Draft, schema: JsonSchema, *, is_tool: bool) -> Projection | str:
    """The projection, or the reason that there is none. The schemas of one request share one allowance."""
    from trimtab.schema.projection import project

    result = project(schema, draft.capabilities.schema_subset or draft.quirks.schema_subset)
    if isinstance(result, str):
        return result
    tools, optional, unions = draft.strict_used
    used = (tools + is_tool, optional + result.optional, unions + result.unions)
    for count, limit, what in zip(used, draft.capabilities.strict_limits or (), _LIMITED, strict=False):
        if count > limit:
            return f"one request may hold at most {limit} {what}"
    draft.strict_used = used
    return result
