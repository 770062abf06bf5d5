"""Where a provider's key comes from."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING

from trimtab.core.errors import MissingCredentialError, NotConfiguredError
from trimtab.providers.key import Headers, Key
from trimtab.providers.registry import PROVIDERS, Provider

if TYPE_CHECKING:
    from trimtab.providers.chains import Chain

KeySource = str | Callable[[], str]

_PADDING = " \t\r\n\u00a0\u200b\ufeff"  # What files and web pages leave around a pasted key.


def env_key(row: Provider, env: Mapping[str, str]) -> str | None:
    """The variable that the key would be read from: the first that is set and not blank, else the first."""
    given = [name for name in row.key_variables if _key_in(name, row, env)]
    return next(iter(given or row.env_keys), None)


def _key_in(variable: str, row: Provider, env: Mapping[str, str]) -> str:
    key = (env.get(variable) or "").strip(_PADDING)
    if row.variant and row.variant.needs_token and not key.startswith(row.bearer_prefix or ""):
        return ""  # An API key, which is for the provider's other models.
    return key


class Credentials:
    """One provider's key: the given one, else the environment's, else its cloud's or a placeholder.

    It is looked up for every request, so that a key which is set late or rotated takes effect.
    """

    def __init__(self, row: Provider, given: KeySource | None, env: Mapping[str, str]) -> None:
        self._row = row
        self.given = given
        self._env = env
        self._variables = row.key_variables
        self._last: tuple[str, Key] | None = None
        self._chain: Chain | None = None
        # A copy of a cloud's row with other key variables may be anyone's gateway, so it gets no login.
        self._extra = row.chain if row.chain and row.env_keys == PROVIDERS[row.chain].env_keys else None
        # The clouds' libraries read the process's environment, which a given one is meant to shut out.
        if self._extra and given is None and env is os.environ:
            from trimtab.providers import chains

            self._chain = chains.Chain(row, self._extra) if chains.is_installed(self._extra) else None

    @property
    def chain(self) -> Chain | None:
        """The cloud's own credentials, while they are in force: when no key is set."""
        if self._chain is None or any(_key_in(name, self._row, self._env) for name in self._variables):
            return None
        return self._chain

    @property
    def is_fetched(self) -> bool:
        """Whether the key comes from a function or a cloud's library, which only a request may call."""
        return callable(self.given) or (self._chain is not None and self.chain is not None)

    def key(self) -> Key:
        """The key in force. It is the same object for as long as its value does not change."""
        if self._last is not None and self._last[0] is self.given:
            return self._last[1]
        if self._chain is not None and self.chain is not None:
            return self._chain.key()
        found = self._find()
        if isinstance(found, Key):
            return found
        # Raised here, where no frame holds the faulty key.
        raise found

    def _find(self) -> Key | NotConfiguredError:
        value: object = self.given
        if value is None:
            value = ""
            for name in self._variables:
                if value := _key_in(name, self._row, self._env):
                    break
        elif callable(value):
            try:
                value = value()
            except Exception as error:
                raise self._error(f"raised {type(error).__name__}. Fix that, then call again.") from error
        if not isinstance(value, str):
            return self._error(
                f"gave a {type(value).__name__}. Give a str, or a plain function that returns one."
            )
        last = self._last
        if last is not None and last[0] == value:
            return last[1]
        made = self._make(value.strip(_PADDING))
        if isinstance(made, Key):
            self._last = value, made
        return made

    def _make(self, secret: str) -> Key | NotConfiguredError:
        row = self._row
        if not secret or secret == row.default_key:
            if row.default_key:
                return Key(_signing(row, row.default_key))
            if self.given is not None:
                # Falling back to the environment could bill another account.
                return self._error("gave an empty key. Give a key, or take the entry out.")
            return self.missing() if row.env_keys else Key()
        if not (secret.isascii() and secret.isprintable()):
            return self._error(
                "holds a line break or another character that cannot go in an HTTP header. "
                "Copy the key again, on its own."
            )
        if secret[0] in "\"'" and secret[-1] == secret[0]:
            return self._error("holds a key with quotes around it. Take the quotes off.")
        return Key(_signing(row, secret), (secret,), f"The key came from {self._source()}.")

    def missing(self) -> MissingCredentialError:
        """The error for a key that is nowhere to be found."""
        row = self._row
        console = f" Get a key at {row.console}." if row.console else ""
        lack = f"There is no API key for {row.name}. Set {' or '.join(self._variables)}"
        if row.variant and row.variant.needs_token:
            lack = f"{row.name} takes no API key for this model. Set {row.env_keys[0]} to an OAuth token"
            console = ""
        if self._extra:
            how = f"install the {self._extra!r} extra" if self._env is os.environ else "leave out env="
            how = "set GOOGLE_CLOUD_PROJECT" if self._chain else how
            console += f" To use your cloud login instead, {how}."
        message = f"{lack}, or pass api_keys={{{row.name!r}: ...}}.{console}"
        return MissingCredentialError(message, provider=row.name, env_keys=row.env_keys)

    def _error(self, what: str) -> MissingCredentialError:
        row = self._row
        return MissingCredentialError(f"{self._source()} {what}", provider=row.name, env_keys=row.env_keys)

    def _source(self) -> str | None:
        return env_key(self._row, self._env) if self.given is None else f"api_keys[{self._row.name!r}]"


def _signing(row: Provider, key: str) -> Headers:
    if row.auth == "bearer" or (row.bearer_prefix and key.startswith(row.bearer_prefix)):
        return (("authorization", f"Bearer {key}"),)
    return ((row.auth, key),)
