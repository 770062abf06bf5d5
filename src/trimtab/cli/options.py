"""Options that several commands share, and the client and agents that they describe."""

from __future__ import annotations

import os
import re
from collections.abc import Callable, Sequence
from datetime import timedelta
from functools import partial
from typing import TYPE_CHECKING, Any, TypeVar, cast, get_args

import click
import msgspec

from trimtab.cli import completion
from trimtab.core.errors import ConfigurationError
from trimtab.core.request import CodeExecution, Effort, ServiceTier, Settings, WebSearch
from trimtab.local import STARTER

if TYPE_CHECKING:
    from trimtab.client.client import Client
    from trimtab.runs.agent import Agent, Where

F = TypeVar("F", bound=Callable[..., Any])
Options = dict[str, Any]


def several(*decorators: Callable[[F], F]) -> Callable[[F], F]:
    def apply(command: F) -> F:
        for decorator in reversed(decorators):
            command = decorator(command)
        return command

    return apply


def _schema(ctx: click.Context, param: click.Parameter, value: str | None) -> Any:
    if value is None or ctx.resilient_parsing:
        return None
    from trimtab.cli.schemas import read_schema

    ctx.meta["schema"] = value
    return read_schema(value)


def _extra(ctx: click.Context, param: click.Parameter, value: str | None) -> dict[str, Any] | None:
    try:
        return None if value is None else msgspec.json.decode(value, type=dict)
    except (ValueError, RecursionError) as error:
        raise click.BadParameter(f"""{error}. Give a JSON object, such as '{{"min_p": 0.1}}'.""") from None


def _labels(ctx: click.Context, param: click.Parameter, pairs: Sequence[str]) -> dict[str, str] | None:
    found: dict[str, str] = {}
    for pair in pairs:
        name, equals, value = pair.partition("=")
        if not (name and equals) or found.setdefault(name, value) != value:
            raise click.BadParameter(f"Write {pair!r} as NAME=VALUE, with one value for each name.")
    return found or None


def _age(ctx: click.Context, param: click.Parameter, text: str | None) -> timedelta | None:
    if text is None:
        return None
    if not (match := re.fullmatch(r"([0-9]{1,7}) ?([wdhms])", text)):
        raise click.BadParameter(f"{text!r} is not an age. Give a number and s, m, h, d or w, as in 30d.")
    return timedelta(seconds=int(match[1]) * SECONDS[match[2]])


SECONDS = {"w": 604800, "d": 86400, "h": 3600, "m": 60, "s": 1}

# Kinds of option. Each command gives its own name and help.
flag = partial(click.option, is_flag=True)
number = partial(click.option, type=click.IntRange(1), metavar="N")
age = partial(click.option, metavar="AGE", callback=_age)
labels = partial(click.option, "--label", "labels", multiple=True, metavar="NAME=VALUE", callback=_labels)
model = partial(
    click.option, "-m", "--model", multiple=True, metavar="MODEL", shell_complete=completion.models
)
output = partial(click.option, "-o", "--output", "path", type=click.Path())
encoding = partial(click.option, "--encoding", default="UTF-8", metavar="NAME")
agent_spec = partial(click.argument, metavar="MODULE:AGENT", type=click.Path(readable=False))
run_id = partial(click.argument, metavar="RUN", shell_complete=completion.run_ids)

run_ids = run_id("ids", metavar="[RUN]...", nargs=-1)
yes = flag("-y", "--yes", help="Do not ask first on a terminal.")
as_json = flag("--json", "as_json", help="Print JSON.")
quiet = flag("-q", "--quiet", help="Leave out progress and cost.")
context = click.option("--context", metavar="MODULE:FUNCTION", help="Makes the context that tools receive.")
sheet = click.option(
    "--sheet", metavar="NAME", help="Of a workbook. Default: the one with the template's columns."
)
store = click.option(
    "--store",
    type=click.Path(readable=False),
    metavar="PATH|URL",
    help="A SQLite file or a postgresql:// URL. Default: TRIMTAB_STORE, else your own store.",
)
address = several(
    click.option(
        "--base-url",
        multiple=True,
        metavar="[PROVIDER=]URL",
        help="Send a provider's requests, and its key, to this address. Also TRIMTAB_BASE_URL.",
    ),
    flag("--allow-http", help="Let a key go unencrypted beyond this machine."),
)
retries = click.option(
    "--retries", type=click.IntRange(0), metavar="N", help="After a passing failure. Default: 2."
)
extra = click.option("--extra", metavar="JSON", callback=_extra, help="Raw fields for the request's body.")
connection = several(
    address,
    click.option(
        "--profile",
        type=click.Path(),
        envvar="TRIMTAB_PROFILE",
        help="A TOML file of default settings. Default: TRIMTAB_PROFILE.",
    ),
    flag("--strict", help="Refuse a request that would have to be adjusted."),
    retries,
)


request = several(
    model(help="As provider:model. Repeat it for fallbacks. Default: TRIMTAB_MODEL."),
    click.option("-s", "--system", help="Instructions for the model."),
    click.option(
        "--schema",
        type=click.Path(readable=False),
        metavar="SCHEMA",
        callback=_schema,
        help="The answer's shape: JSON Schema, its file, models.py:Ticket, or fields as in 'name, size S|M'.",
    ),
    click.option("--reasoning", type=click.Choice(get_args(Effort)), help="How hard the model thinks."),
    number("--reasoning-budget", help="The same, in tokens."),
    number("--max-output-tokens", help="The longest reply."),
    click.option("--temperature", type=click.FloatRange(0, 2), metavar="X"),
    click.option("--top-p", type=click.FloatRange(0, 1), metavar="X"),
    number("--top-k"),
    click.option(
        "--seed", type=int, metavar="N", help="For a reply that repeats, as far as the provider can."
    ),
    click.option("--frequency-penalty", type=click.FloatRange(-2, 2), metavar="X"),
    click.option("--presence-penalty", type=click.FloatRange(-2, 2), metavar="X"),
    flag("--logprobs", default=None, help="Ask for each token's probability. `ask --json` prints them."),
    click.option("--top-logprobs", type=click.IntRange(0, 20), metavar="N", help="The same, with N rivals."),
    click.option("--service-tier", type=click.Choice(get_args(ServiceTier))),
    flag("--web-search", help="Let the model use its provider's search, which has a fee."),
    flag("--code-execution", help="Let the model run code at its provider."),
    click.option("--stop", multiple=True, help="End the reply at this text. Can be repeated."),
    click.option("--timeout", type=float, metavar="SECONDS", help="For a call, over all its attempts."),
    click.option("--operation", metavar="NAME", help="Which of the profile's operations this is."),
    extra,
    connection,
)


def settings(options: Options) -> Settings:
    given = {name: options.get(name) for name in Settings.__annotations__}
    given["tools"] = tuple([tool() for tool in (WebSearch, CodeExecution) if options.get(tool.name)])
    return cast(Settings, {name: value for name, value in given.items() if value not in (None, ())})


def default_models() -> list[str]:
    return [name] if (name := os.environ.get("TRIMTAB_MODEL", "").strip()) else []


def models(options: Options) -> list[str]:
    if chosen := list(options["model"]) or default_models():
        return chosen
    raise ConfigurationError(
        "No model is named. Pass one, as in -m openai:gpt-6-luna, or set TRIMTAB_MODEL. "
        f"{STARTER} needs no key, and `trimtab doctor` shows which providers are ready."
    )


def providers_of(models: Sequence[str]) -> set[str]:
    from trimtab.routing import LMRouter

    return {LMRouter().resolve(name).provider for name in models}


def addresses(entries: Sequence[str], providers: set[str]) -> dict[str, str]:
    """Each --base-url by its provider. Its key is sent there, so a bare URL needs there to be just one."""
    urls = {}
    for entry in entries:
        name, equals, url = entry.partition("=")
        if not equals or "/" in name:
            if len(providers) != 1:
                raise ConfigurationError(
                    "--base-url must say here which provider it is for, as in vllm=http://localhost:8000/v1."
                )
            (name,), url = providers, entry
        urls[name.strip().replace("_", "-")] = url
    return urls


def client(options: Options, providers: set[str], **more: Any) -> Client:
    """`providers` are those that the command will call."""
    from trimtab.client.client import Client

    names = ("allow_http", "profile", "strict", "retries")
    given = {name: options[name] for name in names if options.get(name) is not None}
    return Client(base_urls=addresses(options["base_url"], providers), **given, **more)


def plain_agent(name: str, options: Options, store: Where) -> Agent[Any]:
    """An agent that is only a model and the options' settings, for a command that stores its runs."""
    from trimtab.runs.agent import Agent

    chosen = models(options)
    made = client(options, providers_of(chosen))
    return Agent(chosen, name=name, answer=options["schema"], client=made, store=store, **settings(options))


def named_agents(specs: Sequence[str], options: Options) -> list[Agent[Any]]:
    """Load agents, and apply the connection options to every one that has no client of its own."""
    from trimtab.cli.agents import load_agent
    from trimtab.client.client import default_client, set_default_client

    agents = [load_agent(spec, options["store"]) for spec in specs]
    flags = (
        options["base_url"] or options["allow_http"] or options["strict"] or options["retries"] is not None
    )
    profile = options["profile"] not in (None, os.environ.get("TRIMTAB_PROFILE"))
    for agent in agents:
        if (flags or profile) and agent.client is not default_client():
            raise ConfigurationError(
                f"The agent {agent.name!r} has a client of its own, which --base-url, --allow-http, "
                "--profile, --strict and --retries cannot change. Set them where that Client is made."
            )
    names = options.get("model") or [name for agent in agents for name in agent.models]
    set_default_client(client(options, providers_of(names) if options["base_url"] else set()))
    return agents
