"""Write docs/providers.md from the provider registry."""

from pathlib import Path

from trimtab import PROVIDERS, LMRouter, Provider
from trimtab.core.quirks import with_defaults
from trimtab.core.request import Request
from trimtab.routing.router import DIALECT_NAMES

EVIDENCE = {
    "live server": "The tests marked `servers` start the real server and call a small model on it.",
    "recorded traffic": "Replies that other projects recorded from this provider, in this dialect, are "
    "replayed through the decoder. Some providers have hundreds of recordings and some have one. "
    "The provider itself was never called.",
    "official client": "The vendor's own Python client and Trimtab call one local server with the same "
    "made-up credentials, and must agree on path, body and authorisation (on Vertex, but for the API "
    "version). The replies are made up, and no traffic of this route is tested.",
    "stand-in": "The tests use a made-up program or login, written from the documentation and from other "
    "clients. The real program and service were never used. For `openai-codex`, recorded replies are "
    "replayed too.",
    "documentation": "The row follows the provider's documentation and other clients' source. Its dialect's "
    "codec is tested, but no traffic of this provider in this dialect is.",
}
EXAMPLES = {
    ("azure", "Claude"): "claude-opus-5",
    ("bedrock", "Claude"): "anthropic.claude-opus-5",
    ("bedrock", "Claude, by inference profile"): "us.anthropic.claude-opus-5",
    ("bedrock", "GPT-5 and later"): "openai.gpt-5.6-luna",
    ("vertex", "Claude"): "claude-opus-5",
}
GRAMMARS = {"schema": "JSON Schema", "json": "any JSON", "none": "nothing"}

INTRO = """\
# Providers

<!-- Written by scripts/provider_docs.py from the registry. Do not edit. -->

This page lists the providers that Trimtab knows, and how far each has been checked. To use one, set the
variable in its Key column, and name a model as `provider:model`:

```sh
export GROQ_API_KEY=...
trimtab ask -m groq:openai/gpt-oss-120b 'Name a prime.'
```

A provider's *dialect* is the API that it speaks. [Routing](routing.md) covers other ways to give a key or an
address, and how to add a provider of your own.

**No hosted provider has been called live from this project.** The last column says
[how each was checked](#how-each-was-checked). To try one with your own key, run
`trimtab check provider:model`.
"""
LIMITS = """\
## What each provider takes

These hold for every model in the provider's usual dialect. `Client` [fits a request](fitting.md) to them and
records what it changed. `LMRouter` sends a request as given.
"""


def table(head: list[str], rows: list[list[str]]) -> str:
    return "".join(f"| {' | '.join(cells)} |\n" for cells in [head, ["---"] * len(head), *rows])


def code(names: tuple[str, ...], separator: str = ", ") -> str:
    return separator.join(f"`{name}`" for name in names)


def address(row: Provider) -> str:
    return code(tuple(filter(None, [row.url_template, row.base_url])), ", else ") or "runs a program"


def key(row: Provider) -> str:
    if row.env_keys:
        return code(row.env_keys, " or ") + (f" ([console]({row.console}))" if row.console else "")
    return "its CLI's login" if row.checked == "stand-in" else "none"


def limits(row: Provider) -> list[str]:
    quirks = with_defaults(row.quirks, row.dialect)
    lacks = [name for name in Request.__struct_fields__ if name in quirks.unsupported]
    lacks += [] if quirks.service_tiers else ["service_tier"]
    enforced = GRAMMARS[quirks.grammar]
    if quirks.grammar == "schema" and not quirks.schema_with_tools:
        enforced += ", but not beside tools"
    listed = "yes" if row.models_path else "no"
    return [f"`{row.name}`", enforced, code(lacks) or "-", listed]


def variants(row: Provider) -> list[list[str]]:
    """A row for each variant, with the address that an example of its models gets."""
    env = {name: name.split("_")[-1] for name in ("AWS_REGION", "GOOGLE_CLOUD_PROJECT")}
    router = LMRouter(env=env | {"AZURE_OPENAI_ENDPOINT": "https://RESOURCE.openai.azure.com"})
    rows = []
    for variant in row.variants:
        found = router.resolve(f"{row.name}:{EXAMPLES[row.name, variant.name]}")
        rows.append(
            [variant.name, f"`{found.requested}`", found.adapter, f"`{found.base_url}`", variant.checked]
        )
    return rows


def page() -> str:
    rows = list(PROVIDERS.values())
    overview = [[f"`{r.name}`", DIALECT_NAMES[r.dialect], address(r), key(r), r.checked] for r in rows]
    sections = [
        INTRO,
        table(["Provider", "Dialect", "Base URL", "Key", "Checked against"], overview),
        "On the [clouds](routing.md#the-clouds), some models have a dialect and an address of their own:\n",
        table(["Models", "Example", "Dialect", "Base URL", "Checked against"], sum(map(variants, rows), [])),
        "## How each was checked\n",
        table(["Checked against", "Meaning"], [list(item) for item in EVIDENCE.items()]),
        LIMITS,
        table(["Provider", "Output it enforces", "Settings it lacks", "Lists models"], [*map(limits, rows)]),
    ]
    return "\n".join(sections)


if __name__ == "__main__":
    (Path(__file__).parents[1] / "docs" / "providers.md").write_text(page(), "utf-8")
