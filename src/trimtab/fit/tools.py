"""Tools that a provider would refuse, and how firmly the model can be told to call them."""

import re

from msgspec.structs import replace

from trimtab.core.request import TOOL_NAME, FunctionTool
from trimtab.fit.checked import suggestion
from trimtab.fit.draft import Draft

_MODES = ("auto", "none", "required")


def fit_functions(draft: Draft) -> None:
    """A tool that cannot be sent is an error, since the model would answer without it."""
    names, choice = [tool.name for tool in draft.tools], draft.intent.tool_choice
    if names and "tools" in draft.unsupported:
        raise draft.refuse(
            f"takes no tools, and was given {', '.join(names)}. Choose a model that calls tools."
        )
    for name in names:
        if not re.fullmatch(TOOL_NAME, name):
            raise draft.refuse(
                f"was given a tool named {name!r}. Rename it with 1 to 64 ASCII letters, digits, _ or -."
            )
    if len(set(names)) < len(names):
        twice = next(name for name in names if names.count(name) > 1)
        raise draft.refuse(f"was given two tools named {twice!r}. Rename one.")
    if choice is not None and choice not in (*_MODES, *names):
        raise draft.refuse(
            f"was given the unknown tool_choice {choice!r}. {suggestion(choice, (*names, *_MODES))}"
        )
    if choice == "required" and not names:
        raise draft.refuse(
            "was given tool_choice='required' and no tools that it can be made to call. "
            "Pass a function in tools=[...]."
        )
    if (most := draft.quirks.max_tools) and len(names) > most:
        raise draft.refuse(
            f"takes at most {most} tools, and was given {len(names)}: those from {names[most]!r} on are too "
            "many. Offer fewer, or share them among sub-agents."
        )
    draft.tools = [_sendable(draft, tool) for tool in draft.tools]


def fit_provider_tools(draft: Draft) -> None:
    """Write the provider's own tools. As with a function, one that cannot be sent is an error."""
    names, model, dialect = draft.intent.provider_tools, draft.capabilities, draft.row.dialect
    for name in names:
        pattern, shown = getattr(draft.quirks, name), name.replace("_", " ")
        is_offered = pattern is not None and re.match(pattern, draft.model)
        if not is_offered or name in draft.unsupported or "tools" in draft.unsupported:
            raise draft.refuse(
                f"has no {shown} of its own. Choose a current model of openai, anthropic or gemini, "
                "or pass a function that does the job."
            )
        if any(tool.name == name for tool in draft.tools):
            raise draft.refuse(f"was given the provider's {shown} and a function named {name!r}. Rename it.")
        # The Gemini models that take no schema beside functions take nothing else beside them either.
        if draft.tools and dialect == "gemini" and not model.schema_with_tools:
            raise draft.refuse(
                f"takes no {shown} beside functions. Leave either out, or use Gemini 3 or later."
            )
    if names and draft.intent.tool_choice == "none":
        draft.adjust("tools", list(names), None, "tool_choice is 'none'", already_true=True)
        return
    if names and dialect == "responses" and model.efforts:
        # OpenAI refuses its own tools at this level.
        draft.capabilities = replace(model, efforts=tuple([e for e in model.efforts if e != "minimal"]))
    draft.fields["provider_tools"] = names


def _sendable(draft: Draft, tool: FunctionTool) -> FunctionTool:
    root = tool.parameters
    if not isinstance(root, dict) or root.get("type", "object") != "object":
        raise draft.refuse(
            f"cannot take the tool {tool.name!r}, whose parameters are not a plain object schema. "
            'Write them as {"type": "object", "properties": {...}}.'
        )
    # Behind a gateway, the model's maker sets the rules.
    rules = draft.quirks.tool_rules or draft.capabilities.schema_subset
    if rules == "gemini" and not re.match("[a-zA-Z_]", tool.name):
        raise draft.refuse(f"was given a tool named {tool.name!r}. Rename it to start with a letter or _.")
    if rules in ("openai", "anthropic", "gemini"):
        from trimtab.fit.parameters import fit_parameters

        return fit_parameters(draft, tool, rules)
    return tool if "type" in root or "$ref" in root else replace(tool, parameters={"type": "object", **root})


def choose_tool_choice(draft: Draft) -> tuple[str | None, str]:
    """The nearest choice that the model obeys, and why it is not the one asked for."""
    wanted, tools = draft.intent.tool_choice, draft.tools
    taken = set(draft.quirks.tool_choices) & set(draft.capabilities.tool_choices)
    if wanted is None or not tools:
        return None, "no tools are offered"
    if "tool_choice" in draft.unsupported:
        return None, draft.unsupported["tool_choice"]
    if draft.intent.forces_tool and "forced_tool" in draft.conflicts:
        return None, "the model cannot be made to call a tool while it reasons"
    if (wanted if wanted in _MODES else "named") in taken:
        return wanted, ""
    if wanted == "required" and "named" in taken and len(tools) == 1:
        return tools[0].name, "the model can be made to call only a named tool"
    if wanted not in _MODES and "required" in taken:
        return "required", "the model can be made to call a tool, but not a named one"
    return None, "the model refuses or ignores this choice"
