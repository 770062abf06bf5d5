"""Where a provider is, and whether a key may go there."""

import re
from collections.abc import Iterable, Mapping

from msgspec import Struct
from msgspec.structs import replace

from trimtab.core.errors import ConfigurationError, NotConfiguredError
from trimtab.core.model_errors import ModelError
from trimtab.core.tracebacks import hides_locals
from trimtab.providers.registry import PROVIDERS, Provider
from trimtab.transport.rules import origin_of

OWN_VARIABLE = "TRIMTAB_BASE_URL"
# The variable that moves each vendor's own SDK, and the path that this SDK adds to its value.
_SDK_VARIABLES = {
    "anthropic": ("ANTHROPIC_BASE_URL", "/v1"),
    "bedrock": ("AWS_BEDROCK_BASE_URL", ""),
    "cerebras": ("CEREBRAS_BASE_URL", "/v1"),
    "fireworks": ("FIREWORKS_BASE_URL", "/v1"),
    "gemini": ("GOOGLE_GEMINI_BASE_URL", "/v1beta"),
    "groq": ("GROQ_BASE_URL", "/openai/v1"),
    "ollama": ("OLLAMA_HOST", "/v1"),
    "openai": ("OPENAI_BASE_URL", ""),
    "together": ("TOGETHER_BASE_URL", "/v1"),
    "vertex": ("GOOGLE_VERTEX_BASE_URL", "/v1"),
    "zai": ("ZAI_BASE_URL", ""),
}
_GOOGLE_HOST = "//aiplatform.googleapis.com/"
_OTHER_NAMES = {"AWS_REGION": "AWS_DEFAULT_REGION"}


class Place(Struct, frozen=True):
    """A checked base URL, and who chose it."""

    url: str
    source: str | None = None
    """The option or the variables that gave it. None for the row's fixed address."""


class Address:
    """One provider's address: the given one, else the environment's, else its row's.

    Like the key, it is looked up for every request. Else a gateway's key and address that are set after
    the first use would send that key to the vendor.
    """

    def __init__(self, row: Provider, given: str | None, env: Mapping[str, str]) -> None:
        self._row = row
        self._env = env
        self.given = None
        if given is not None:
            self.given = _moved(row, Place(checked_url(given, row.name, "base_url"), "base_urls"))
        self._names = address_variables(row)
        self._last: tuple[list[str | None], Place] | None = None

    def place(self) -> Place:
        """The address in force. It is the same object for as long as its variables do not change."""
        if self.given:
            return self.given
        last = self._last
        if last and last[0] == [*map(self._env.get, self._names)]:
            return last[1]
        return self._find()

    @hides_locals
    def _find(self) -> Place:
        values = [*map(self._env.get, self._names)]
        env = {name: value.strip() for name, value in zip(self._names, values, strict=True) if value}
        place = _locate_variant(self._row, env) if self._row.variant else _locate(self._row, env)
        self._last = values, place
        return place


def address_variables(row: Provider) -> list[str]:
    """Every variable that bears on the row's address."""
    parts = _template_variables(row)
    names = [OWN_VARIABLE, _sdk_variable(row)[0], *parts, *map(_OTHER_NAMES.get, parts)]
    names += [own for own, usual in (row.variant.variables if row.variant else ()) if usual in names]
    return [name for name in names if name]


def moving_variables(rows: Iterable[Provider]) -> set[str]:
    """The variables that can send any of these providers to any host. A region or a project cannot."""
    rows = [replace(row, variant=variant) for row in rows for variant in (None, *row.variants)]
    names = {name for row in rows for name in address_variables(row)}
    return {name for name in names if name.endswith(("_URL", "_HOST", "_ENDPOINT"))}


def _locate_variant(row: Provider, env: dict[str, str]) -> Place:
    """The provider's address, under the variables of the maker's own client, moved to the variant's path."""
    assert row.variant is not None
    renamed = {}
    for own, usual in row.variant.variables:
        if value := env.get(own):
            if own == "ANTHROPIC_FOUNDRY_RESOURCE":
                value = _fill(row, f"https://{{{own}}}.services.ai.azure.com", {own: value})
            env[usual], renamed[usual] = value, own

    def rename(text: str) -> str:
        return re.sub(r"\w+", lambda word: renamed.get(word[0], word[0]), text)

    try:
        place = _locate(row, env)
    except NotConfiguredError as error:
        error.args = (rename(str(error)),)
        raise
    return _moved(row, Place(place.url, place.source and rename(place.source)))


def _moved(row: Provider, place: Place) -> Place:
    url = place.url
    for pattern, replacement in row.variant.moves if row.variant else ():
        url = re.sub(pattern, replacement, url, count=1)
    return Place(url, place.source)


@hides_locals
def named_addresses(env: Mapping[str, str]) -> dict[str, str]:
    """The entries of TRIMTAB_BASE_URL, by provider. A bare URL is refused, as every key would follow it."""
    urls = {}
    for entry in (env.get(OWN_VARIABLE) or "").split():
        name, equals, url = entry.partition("=")
        if not equals or "/" in name:
            raise ConfigurationError(
                f"{OWN_VARIABLE} must say which provider it is for, as in vllm=http://localhost:8000/v1."
            )
        urls[name.replace("_", "-")] = url
    return urls


def _sdk_variable(row: Provider) -> tuple[str, str]:
    """The entry of `_SDK_VARIABLES` for the vendor whose address and key variables the row has, if any.

    So `openai-chat` moves with `openai`, and a row of the user's with another key or address stays put.
    """
    for name, variable in _SDK_VARIABLES.items():
        vendor = PROVIDERS[name]
        same_address = (row.base_url, row.url_template) == (vendor.base_url, vendor.url_template)
        if same_address and tuple(row.env_keys) == vendor.env_keys:
            return variable
    return "", ""


def _locate(row: Provider, env: Mapping[str, str]) -> Place:
    if (url := named_addresses(env).get(row.name)) is not None:
        return Place(checked_url(url, row.name, f"The entry for {row.name} in {OWN_VARIABLE}"), OWN_VARIABLE)
    variable, path = _sdk_variable(row)
    if not (value := env.get(variable)):
        return _rows_own(row, env)
    root = checked_url(_ollama_url(value) if variable == "OLLAMA_HOST" else value, row.name, variable)
    root = root.removesuffix(path)
    if row.url_template and row.base_url:
        # Vertex's path names the project, which a gateway needs too.
        path = "/" + _rows_own(row, env).url.split("/", 3)[3]
    return Place(root + path, variable)


def _ollama_url(value: str) -> str:
    """OLLAMA_HOST as a URL. The server reads it too, so it may lack a scheme, a host or a port."""
    if "://" in value:
        return value
    authority, slash, path = value.partition("/")
    match = re.fullmatch(r"(.*):([0-9]+)", authority)
    host, port = match.groups() if match else (authority, "11434")
    # Windows cannot connect to the address that means "listen everywhere".
    return f"http://{'localhost' if host in ('', '0.0.0.0', '[::]') else host}:{port}{slash}{path}"


def _rows_own(row: Provider, env: Mapping[str, str]) -> Place:
    """The address from the row's template or base URL. With neither it is an error, never a vendor's."""
    names = _template_variables(row)
    values = {name: env.get(name) or env.get(_OTHER_NAMES.get(name, name), "") for name in names}
    if row.url_template and any(values.values()):
        if values.get("GOOGLE_CLOUD_LOCATION") == "":
            values["GOOGLE_CLOUD_LOCATION"] = "global"  # As in Google's own client.
        if all(values.values()):
            source = " and ".join(names)
            return Place(checked_url(_fill(row, row.url_template, values), row.name, source), source)
    elif row.base_url and not (row.variant and row.variant.needs_token):
        return Place(checked_url(row.base_url, row.name, f"The base URL of {row.name}"))
    raise _no_address(row, [name for name in names if not values[name]])


def require_template(row: Provider) -> None:
    """Refuse a token at the fixed address of a row with a template. Only an API key implies the account."""
    if row.url_template and row.bearer_prefix:
        raise _no_address(row, _template_variables(row))


def _no_address(row: Provider, unset: list[str]) -> NotConfiguredError:
    fix = f"Set {' and '.join(unset)}, or pass" if unset else "Pass"
    return NotConfiguredError(
        f"There is no address for {row.name}. {fix} base_urls={{{row.name!r}: 'https://...'}}.",
        provider=row.name,
        env_keys=unset,
    )


def _template_variables(row: Provider) -> list[str]:
    return [piece.partition("}")[0] for piece in (row.url_template or "").split("{")[1:]]


def _fill(row: Provider, template: str, values: dict[str, str]) -> str:
    for name, value in values.items():
        if template.startswith(f"{{{name}}}"):
            # Consoles show an endpoint with or without the path that the template adds.
            path = template.partition("}")[2]
            values[name] = value.rstrip("/").removesuffix(path).removesuffix(path.rpartition("/")[0])
        elif not re.fullmatch(r"[\w-]+", value, re.ASCII):
            # The value becomes part of a host or path, where anything more could send the key elsewhere.
            raise NotConfiguredError(
                f"{name} is {value!r}, which cannot be part of the address of {row.name}. "
                "Use only letters, digits and hyphens.",
                provider=row.name,
                env_keys=(name,),
            )
    url = template.format_map(values)
    location = values.get("GOOGLE_CLOUD_LOCATION", "global")
    if location in ("us", "eu"):
        return url.replace(_GOOGLE_HOST, f"//aiplatform.{location}.rep.googleapis.com/")
    if location != "global":
        return url.replace(_GOOGLE_HOST, f"//{location}-aiplatform.googleapis.com/")
    return url


def checked_url(url: object, provider: str, source: str) -> str:
    """The URL without padding or a final slash. An error does not show it, as it may hold a secret."""
    text = url.strip().rstrip("/") if isinstance(url, str) else ""
    scheme, _, rest = text.partition("://")
    authority = rest.partition("/")[0]
    if scheme.lower() not in ("http", "https") or not authority:
        problem = "must be a str that starts with https:// or http://, such as 'http://localhost:8000/v1'"
    elif "@" in authority or "?" in rest or "#" in rest:
        problem = "must not hold a login, a query or a fragment. Pass a key in api_keys instead"
    elif not text.isprintable() or " " in text or "\\" in text:
        problem = "must not hold a space, a backslash or a control character"
    elif not _is_sendable(text):
        problem = "must have a valid host, and a number for any port"
    else:
        return f"{scheme.lower()}://{rest}"
    raise NotConfiguredError(f"{source} {problem}.", provider=provider)


def _is_sendable(url: str) -> bool:
    try:
        origin_of(url)
    except ModelError:
        return False
    return True


def origin(url: str) -> str:
    """The scheme, host and port of a checked URL."""
    return "/".join(url.split("/", 3)[:3])


def is_private(url: str) -> bool:
    """Whether nobody on the network can read what is sent to this checked URL."""
    found = origin_of(url)
    return found.secure or found.loopback
