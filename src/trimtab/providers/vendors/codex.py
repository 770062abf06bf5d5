"""`openai-codex`: OpenAI's models on the login of the Codex CLI.

The login is read for every request and never written. Its refresh token works only once, so to refresh it
here could log the CLI out.
"""

import base64
import os
import time

import msgspec
from msgspec import Struct, field

from trimtab.core.errors import MissingCredentialError
from trimtab.core.lm import Endpoint
from trimtab.core.request import Request
from trimtab.providers.key import Key
from trimtab.providers.lm import ProviderLM


class _Tokens(Struct):
    access_token: str = ""
    account_id: str | None = None


class _Login(Struct):
    tokens: _Tokens | None = None


class _Account(Struct):
    chatgpt_account_id: str | None = None


class _Claims(Struct):
    exp: float | None = None
    account: _Account = field(default_factory=_Account, name="https://api.openai.com/auth")


class CodexLM(ProviderLM):
    """Signs requests with the Codex CLI's login in place of an API key."""

    def bind(self, request: Request, *, stream: bool = False) -> Endpoint:
        """Prepare a request. It is always streamed, as the service takes no other."""
        return super().bind(request, stream=True)

    def check_credentials(self) -> None:
        """Raise now if the login is missing, damaged or expired."""
        self.sign()

    def _key(self) -> Key:
        # A given environment that names a home must not lead to the process's own login.
        env = self._env if self._env.get("CODEX_HOME") or self._env.get("HOME") else os.environ
        home = env.get("HOME") or os.path.expanduser("~")
        path = os.path.join(env.get("CODEX_HOME") or os.path.join(home, ".codex"), "auth.json")
        found = _read_login(path)
        if isinstance(found, Key):
            return found
        raise MissingCredentialError(
            f"The Codex login at {path} {found}. Run `codex login`, then call again.",
            provider=self.provider.name,
        )


def _read_login(path: str) -> Key | str:
    """The key, or what is wrong. Nothing is raised from here, where the tokens are."""
    try:
        with open(path, encoding="utf-8-sig") as file:
            tokens = msgspec.json.decode(file.read(), type=_Login).tokens
    except FileNotFoundError:
        return 'does not exist (if Codex uses the keyring, set its cli_auth_credentials_store to "file")'
    except OSError as error:
        return f"cannot be read ({error.strerror})"
    except (ValueError, RecursionError):
        return "is damaged"
    if tokens is None or not tokens.access_token:
        return "has no ChatGPT sign-in (for an API key, use the provider 'openai')"
    token = tokens.access_token
    claims = _claims(token)
    if claims.exp is not None and claims.exp <= time.time():
        return "has expired"
    account = tokens.account_id or claims.account.chatgpt_account_id
    if not account:
        return "names no account"
    if not (token + account).isascii() or not (token + account).isprintable():
        return "is damaged"
    headers = (
        ("authorization", f"Bearer {token}"),
        ("chatgpt-account-id", account),
        ("openai-beta", "responses=experimental"),
        ("originator", "trimtab"),
    )
    return Key(headers, (token,), "Run `codex login`, then call again.")


def _claims(token: str) -> _Claims:
    """Unverified, and only to fail early: the service is the judge of a token."""
    try:
        return msgspec.json.decode(base64.urlsafe_b64decode(token.split(".")[1] + "=="), type=_Claims)
    except (IndexError, ValueError):
        return _Claims()
