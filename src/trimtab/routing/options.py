"""Checks on what a router is given, so that a slip fails at once and not by calling the wrong place."""

from collections.abc import Iterable, Mapping
from typing import TypeVar, get_args

from msgspec.structs import replace

from trimtab.core.errors import ConfigurationError
from trimtab.core.messages import Dialect
from trimtab.core.routes import RouteRule
from trimtab.providers.address import checked_url
from trimtab.providers.registry import PROVIDERS, Provider
from trimtab.routing.catalog import canonical
from trimtab.routing.resolve import plain, suggestion

T = TypeVar("T")
_LONGEST_NAME = 24  # A longer "name" may be a key put on the wrong side, so it is not shown.


def provider_table(own: Iterable[Provider]) -> dict[str, Provider]:
    """The built-in rows and the user's. A row with a built-in's name replaces it."""
    table = dict(PROVIDERS)
    for row in own:
        if not isinstance(row, Provider):
            raise ConfigurationError(f"providers= takes a list of Provider rows, not a {type(row).__name__}.")
        if problem := _row_problem(row):
            raise ConfigurationError(f"The provider row {row.name!r} {problem}.")
        name = canonical(plain(row.name))
        if row.base_url:
            checked_url(row.base_url, name, f"The base URL of {name}")
        table[name] = replace(row, name=name)
    return table


def _row_problem(row: Provider) -> str | None:
    if not isinstance(row.name, str) or not row.name or ":" in row.name:
        return "needs a name with no colon in it"
    if row.dialect not in get_args(Dialect):
        return f"has the dialect {row.dialect!r}. Use one of {', '.join(get_args(Dialect))}"
    if isinstance(row.env_keys, str):
        return "has one string for env_keys. Give a tuple of names, such as ('MY_API_KEY',)"
    if row.auth != "bearer" and row.auth.lower() == "bearer":
        return f"has auth={row.auth!r}. Write 'bearer'"
    if not all(isinstance(pair, tuple | list) and len(pair) == 2 for pair in row.headers):
        return "needs its headers as (name, value) pairs"
    for name, value in ((row.auth, ""), *row.headers):
        if not f"{name}{value}".isascii() or not f"{name}{value}".isprintable() or not name or ":" in name:
            return f"has a character in its header {name!r} that HTTP does not allow"
    return None


def by_provider(given: Mapping[str, T] | None, option: str, table: Mapping[str, Provider]) -> dict[str, T]:
    """The same entries under canonical names. A mistyped name would quietly use the default instead."""
    if given is None:
        return {}
    if not isinstance(given, Mapping):
        raise ConfigurationError(
            f"{option} is a {type(given).__name__}. It must be a mapping by provider: {{'openai': ...}}."
        )
    entries: dict[str, T] = {}
    for spelling in given:
        name = canonical(plain(spelling)) if isinstance(spelling, str) else repr(spelling)
        if name not in table:
            raise ConfigurationError(_unknown_name(option, spelling, table))
        if name in entries:
            raise ConfigurationError(f"{option} names {name!r} twice, with - and with _. Keep one entry.")
        entries[name] = given[spelling]
    return entries


def _unknown_name(option: str, spelling: object, table: Mapping[str, Provider]) -> str:
    name = str(spelling)
    owner = next((row.name for row in table.values() if name in row.env_keys), None)
    hint = f"Did you mean {owner!r}? " if owner else suggestion(name, table)
    shown = repr(name) if hint or len(name) <= _LONGEST_NAME else f"a name of {len(name)} characters"
    return (
        f"{option} has an entry for {shown}, which is not a provider. {hint}"
        "To add a provider of your own, pass its row in providers=."
    )


def checked_rules(rules: Iterable[RouteRule]) -> tuple[RouteRule, ...]:
    """The rules as a tuple, once each is known to be a `RouteRule`."""
    rules = tuple(rules)
    for rule in rules:
        if not isinstance(rule, RouteRule):
            raise ConfigurationError(
                f"rules= holds {rule!r}. Write each rule as RouteRule(prefix, provider)."
            )
    return rules
