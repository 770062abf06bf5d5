"""`trimtab resolve`, `trimtab models` and `trimtab doctor`: what can be called from here."""

from __future__ import annotations

import os
import sys
from decimal import Decimal
from importlib.util import find_spec
from typing import Any, Literal

import click
from msgspec import Struct

from trimtab import __version__
from trimtab.cli import completion, options, output
from trimtab.cli.errors import Exit, message
from trimtab.core.errors import TrimtabError
from trimtab.local import STARTER
from trimtab.metadata import table
from trimtab.providers.chains import is_installed
from trimtab.providers.credentials import env_key
from trimtab.providers.registry import PROVIDERS
from trimtab.routing import LMRouter

_EXTRAS = {
    "agui": "ag_ui",
    "data": "openpyxl",
    "httpx": "httpx",
    "local": "xllamacpp",
    "mcp": "mcp",
    "otel": "opentelemetry",
    "postgres": "psycopg",
    "temporal": "temporalio",
    "ui": "jinja2",
}


@click.command(short_help="Say which provider a model's name leads to, and why.")
@click.argument("model", shell_complete=completion.models)
@options.as_json
def resolve(model: str, as_json: bool) -> None:
    """Say which provider MODEL leads to, and why. It needs no key and no network.

    \b
      trimtab resolve claude-sonnet-5-6
      trimtab resolve groq:openai/gpt-oss-120b --json
    """
    resolution = LMRouter().resolve(model)
    output.show_json(resolution) if as_json else output.line(resolution.describe())


class Listed(Struct):
    provider: str
    id: str
    context_window: int | None
    input_price: Decimal | None
    """US dollars for a million tokens, at the base rate."""
    output_price: Decimal | None


def _listed(provider: str, id: str, window: int | None = None) -> Listed:
    known = table.look_up(PROVIDERS[provider], id)
    rates: dict[str, Any] = next(iter(known.get("prices", ())), {})
    prices = [Decimal(str(rates[side])) if side in rates else None for side in ("input", "output")]
    return Listed(provider, id, window or known.get("context_window"), *prices)


@click.command(short_help="List models, with context windows and prices.")
@click.argument("provider", required=False, shell_complete=completion.providers)
@click.option(
    "-s", "--search", default="", metavar="TEXT", help="Keep models whose name has all these words."
)
@options.address
@options.as_json
def models(provider: str | None, search: str, as_json: bool, **given: Any) -> None:
    """List the models that Trimtab has prices for, or ask PROVIDER for its own list.

    Prices are US dollars for a million tokens, at the base rate. A model need not be listed to be used.

    \b
      trimtab models --search 'claude sonnet'
      trimtab models ollama
    """
    if provider is None:
        found = [_listed(name, id) for name, id in table.bundled()]
    else:
        name = LMRouter().provider(provider.removesuffix(":")).name
        infos = options.client(given, {name}).router.list_models(name)
        found = [_listed(name, m.id, m.inference.context_window if m.inference else None) for m in infos]
    words = search.lower().split()
    found = [each for each in found if all(word in f"{each.provider}:{each.id}".lower() for word in words)]
    if as_json:
        output.show_json(found)
    elif provider is not None and name == "local":
        output.note(f"local: takes any GGUF file or Hugging Face repository of them. Or try {STARTER}")
    elif not found:
        output.note("No model matches." if search else f"{provider} lists no models.")
    else:
        output.table(("MODEL", "CONTEXT", "$ IN", "$ OUT"), [_model_row(each) for each in found])
        if provider is None:
            output.note("Some are aliases. For a current list: trimtab models PROVIDER", dim=True)


def _model_row(model: Listed) -> list[str]:
    numbers = (model.context_window, model.input_price, model.output_price)
    return [f"{model.provider}:{model.id}", *("-" if n is None else f"{n:,}" for n in numbers)]


class Health(Struct):
    provider: str
    status: Literal["ready", "unchecked", "not ready"]
    detail: str
    """Where the key comes from, or the fix."""


def _examine(router: LMRouter, name: str, connect: bool) -> Health:
    lm = router.lm_for(name)
    row = lm.provider
    try:
        lm.check_credentials()
        found = router.resolve(f"{name}:any")
        source = found.base_url_source and found.base_url_source.replace("base_urls", "--base-url")
        where = f"{lm.base_url} (from {source})" if source else lm.base_url
        if connect and row.models_path and not row.factory:
            listed = output.count(len(lm.list_models(timeout=10)), "model")
            return Health(row.name, "ready", f"{where} answers, and lists {listed}.")
    except TrimtabError as error:
        fix = message(error).removeprefix(f"There is no API key for {row.name}. ")
        return Health(row.name, "not ready", fix)
    if library := lm.credential_library:
        detail = f"No key is set, so {library} looks for a login. Try: trimtab check {row.name}:MODEL"
        return Health(row.name, "unchecked", detail)
    if row.default_key and not row.factory:
        return Health(row.name, "unchecked", f"Needs a server at {where}: trimtab doctor {row.name}")
    key = env_key(row, os.environ)
    moved = f" Requests go to {where}." if source else ""
    return Health(row.name, "ready", (f"{key} is set." if key else "Needs no key.") + moved)


@click.command(short_help="Show which providers are ready, and the fix for each.")
@click.argument("names", metavar="[PROVIDER]...", nargs=-1, shell_complete=completion.providers)
@options.address
@options.as_json
def doctor(names: tuple[str, ...], as_json: bool, **given: Any) -> Exit:
    """Show which providers are ready, and the fix for each. No key is ever shown.

    Alone, it uses no network. A named PROVIDER is also asked for its models, which tries its address and
    key at no cost; the exit code is 1 if it is not ready.

    \b
      trimtab doctor
      trimtab doctor openai ollama
    """
    named = {LMRouter().provider(name).name for name in names}
    router = options.client(given, named).router
    found = [_examine(router, name, bool(named)) for name in sorted(named) or PROVIDERS]
    # The list is longer than a screen, so what works goes last, where it stays in sight.
    found.sort(key=lambda each: ("not ready", "unchecked", "ready").index(each.status))
    setup = _setup()
    if as_json:
        output.show_json(setup | {"providers": found})
    else:
        output.table(("PROVIDER", "STATUS", "DETAIL"), [(h.provider, h.status, h.detail) for h in found])
        if not named:
            _show_setup(setup)
    return Exit.FAILED if named and any(each.status != "ready" for each in found) else Exit.DONE


def _setup() -> dict[str, Any]:
    from trimtab.runs.stores import open_store

    try:
        store = open_store().location
    except TrimtabError as error:
        store = message(error)
    return {
        "version": __version__,
        "python": sys.version.split()[0],
        "model": next(iter(options.default_models()), None),
        "profile": os.environ.get("TRIMTAB_PROFILE") or None,
        "store": store,
        "extras": {row.chain: is_installed(row.chain) for row in PROVIDERS.values() if row.chain}
        | {extra: find_spec(module) is not None for extra, module in _EXTRAS.items()},
    }


def _show_setup(setup: dict[str, Any]) -> None:
    output.line(f"\nTrimtab {setup['version']} on Python {setup['python']}", bold=True)
    output.line(f"Model    {setup['model'] or 'none by default: set TRIMTAB_MODEL'}")
    output.line(f"Profile  {setup['profile'] or 'none'}")
    output.line(f"Store    {setup['store']}")
    output.line(f"Extras   {', '.join(name for name, has in setup['extras'].items() if has) or 'none'}")
    if missing := ",".join(name for name, has in setup["extras"].items() if not has):
        output.line(f"         For the others, run in a clone of Trimtab: pip install '.[{missing}]'")
