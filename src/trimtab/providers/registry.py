"""Every built-in provider, as one row of data each."""

import re
from collections.abc import Mapping
from decimal import Decimal
from types import MappingProxyType
from typing import Any, Literal

from msgspec import Struct
from msgspec.structs import replace

from trimtab.core.messages import Dialect
from trimtab.core.quirks import MediaLimits, Quirks

Evidence = Literal["live server", "recorded traffic", "official client", "stand-in", "documentation"]


class Variant(Struct, frozen=True, kw_only=True):
    """How a provider serves some of its models in another dialect, at an address beside its usual one."""

    name: str
    models: str
    """A pattern for the whole of their ids. Its group, if it has one, is the maker's own id."""
    dialect: Dialect
    quirks: Quirks
    moves: tuple[tuple[str, str], ...]
    """Patterns and their replacements, which turn the provider's base URL into this one."""
    auth: str = "bearer"
    needs_token: bool = False
    """The provider's API key is refused, so one in the environment is passed over."""
    variables: tuple[tuple[str, str], ...] = ()
    """Each variable of the maker's own client, with the provider's variable that it overrides."""
    checked: Evidence = "official client"


class Provider(Struct, frozen=True):
    """Where a provider is, which dialect it speaks, and how it takes a key."""

    name: str
    dialect: Dialect
    base_url: str | None
    """None when there is no one address: it then comes from `url_template`, `base_urls=` or the factory."""
    env_keys: tuple[str, ...] = ()
    default_key: str | None = None
    """The placeholder for a server that needs no key."""
    auth: str = "bearer"
    """`bearer`, or the name of the header that carries the bare key."""
    console: str | None = None
    """Where a key is made."""
    quirks: Quirks = Quirks()
    headers: tuple[tuple[str, str], ...] = ()
    factory: type | str | None = None
    """An LM class or its `module:attribute`, for a provider that is more than an address and a key."""
    url_template: str | None = None
    """The base URL, with environment variables in braces. When they are set, it wins over `base_url`."""
    bearer_prefix: str | None = None
    """A credential that starts so is an OAuth token, and goes as a bearer whatever `auth` says."""
    models_path: str | None = "/models"
    """Where models are listed, in the dialect's own shape. None when they are not."""
    compat: str | None = None
    """The preset's name, on a row that borrows another vendor's dialect."""
    checked: Evidence = "documentation"
    """The strongest evidence that the tests hold for this row."""
    embeddings: Literal["openai", "mistral", "ollama"] | None = "openai"
    """Whose embeddings API it has. A row of the Gemini dialect has Gemini's, and one of Messages has none."""
    batches: bool = False
    """Whether it has the batch API of its dialect's vendor, at half the price."""
    chain: Literal["bedrock", "vertex", "azure"] | None = None
    """The extra whose library finds the cloud's own credentials when no key is set."""
    variants: tuple[Variant, ...] = ()
    variant: Variant | None = None
    """Set on a row that `for_model` made."""

    def for_model(self, model: str) -> "Provider":
        """The row that serves a model: this one, as changed by the first variant that takes its id."""
        for found in self.variants:
            if re.fullmatch(found.models, model):
                own = {name: getattr(found, name) for name in ("dialect", "quirks", "auth", "checked")}
                return replace(self, **own, variant=found, variants=(), models_path=None)
        return self

    @property
    def key_variables(self) -> tuple[str, ...]:
        """`env_keys`, after any of the variant's that override them."""
        pairs = self.variant.variables if self.variant else ()
        return (*[own for own, usual in pairs if usual in self.env_keys], *self.env_keys)

    def __repr__(self) -> str:
        # Headers, and an address that is yet to be checked, may hold secrets.
        return f"Provider({self.name!r}, {self.dialect!r}, ...)"

    def __rich_repr__(self) -> list[Any]:
        return [self.name, self.dialect]


# How each provider departs from its dialect

_IMAGES = ("image/",)
_PDF = ("application/pdf",)
_OFFICE = ("application/msword", "application/vnd.openxmlformats-officedocument.")
_PENALTIES = ("frequency_penalty", "presence_penalty")
_LOGPROBS = ("logprobs", "top_logprobs")
_OPENAI_MEDIA = MediaLimits(published=True, image_count=500, files=_PDF, total_bytes=50_000_000)
_CLAUDE_MEDIA = MediaLimits(
    published=True,
    image_bytes=10 * 2**20,
    image_side=8000,
    many_images=(20, 2000),
    files=_PDF,
    total_bytes=30_000_000,  # Of a request's 32 MB, the rest is left for text.
)

# The Responses dialect.
_GPT = Quirks(
    schema_subset="openai",
    tool_rules="openai",
    media=replace(_OPENAI_MEDIA, files=_PDF + _OFFICE),
    unsupported=("stop", "reasoning_budget"),
    min_output_tokens=16,
    result_media=_IMAGES + _PDF,
    encrypted_reasoning=r"(?!.*(gpt-[34]|-chat))",
)
_OPENAI = replace(
    _GPT,
    web_search=r"(?!gpt-[34](-|\.5|\.1-nano|$)|o1|o[1-3]-mini)",
    code_execution=r"(?!gpt-[34](-|\.5|$)|o1)",
)
_CODEX = replace(
    _GPT,
    models_of="openai",
    unsupported=(*_GPT.unsupported, "max_output_tokens", "temperature", "top_p", *_LOGPROBS),
    service_tiers=(("priority", "priority"),),
    web_search="",
    instructions_required=True,
)
_AZURE = replace(
    _GPT,
    web_search="",
    code_execution="",
    models_of="openai",
    deployments=True,
    # A deployment can have any name, so only a telling one is taken to reason.
    encrypted_reasoning=r"o\d|gpt-[5-9](?!.*-chat)",
)
_META = replace(
    _GPT, schema_subset="any", tool_rules=None, media=None, tool_choices=("auto",), system_role="developer"
)
_MOONSHOT_RESPONSES = Quirks(
    tool_choices=("auto",), unsupported=_GPT.unsupported, models_of="moonshotai", result_media=_IMAGES
)

# The Chat dialect.
_BASIC = Quirks(unsupported=("reasoning_budget",), service_tiers=())
_NEWER_CHAT = replace(_BASIC, output_cap_field="max_completion_tokens")
_OPENAI_CHAT = replace(
    _NEWER_CHAT,
    schema_subset="openai",
    models_of="openai",
    unsupported=("top_k",),
    service_tiers=None,
    max_tools=128,
    tool_rules="openai",
    media=_OPENAI_MEDIA,
)
_XAI = replace(
    _BASIC,
    unsupported=("top_k", *_PENALTIES, *_LOGPROBS),
    max_tools=200,
    tool_rules="openai",
    media=MediaLimits(images=("image/png", "image/jpeg", "image/webp")),
    reasoning_replay="never",
    result_media=_IMAGES,
    reports_cost=True,
)
_GROQ = replace(
    _BASIC,
    unsupported=("top_k", *_PENALTIES, *_LOGPROBS),
    service_tiers=(("auto", "auto"), ("default", "on_demand"), ("flex", "flex")),
    schema_subset="strict_all_required",
    schema_with_tools=False,
    max_tools=128,
    media=MediaLimits(image_count=5, total_bytes=4_000_000),
    reasoning_replay="never",
)
_OPENROUTER = Quirks(
    metadata="openrouter",
    reasoning_style="object",
    document_part="file_or_url",
    cache_marks="anthropic/",
    reports_cost=True,
)
_DEEPSEEK = replace(
    _BASIC,
    unsupported=("top_k", "seed", *_PENALTIES),
    grammar="json",
    strict_tools=False,
    reasoning_style="switch",
    reasoning_replay="required",
)
_ZAI = replace(
    _BASIC,
    unsupported=("top_k", "seed", *_PENALTIES, *_LOGPROBS),
    grammar="json",
    strict_tools=False,
    tool_choices=("auto",),
    reasoning_style="switch",
    result_media=_IMAGES,
)
_MOONSHOT = replace(
    _NEWER_CHAT,
    unsupported=("top_k", "seed"),
    reasoning_style="off_switch",
    reasoning_replay="required",
    result_media=_IMAGES,
)
_META_CHAT = replace(
    _NEWER_CHAT, tool_choices=("auto",), models_of="meta", system_role="developer", reasoning_replay="never"
)
_MISTRAL = replace(
    _BASIC,
    schema_with_tools=False,
    media=MediaLimits(image_bytes=10_000_000, image_count=8, files=_PDF),
    call_ids="nine_characters",
    seed_field="random_seed",
    unsupported=_LOGPROBS,
    service_tiers=(("auto", "auto"), ("default", "standard_only"), ("priority", "priority")),
    object_arguments=True,
    document_part="document_url",
    stream_options=False,
    required_choice="any",
)
_CEREBRAS = replace(
    _NEWER_CHAT,
    unsupported=("top_k",),
    service_tiers=None,
    schema_subset="strict_all_required",
    schema_with_tools=False,
)
_BEDROCK = replace(_NEWER_CHAT, service_tiers=None, schema_is_shown=False, reasoning_replay="never")
_OPEN_MODEL_HOST = replace(
    _NEWER_CHAT, schema_with_tools=False, schema_is_shown=False, reasoning_replay="reasoning_content"
)
# These servers parse past arguments for a chat template, and enforce a schema without showing it.
_SELF_HOSTED = replace(
    _BASIC, schema_with_tools=False, schema_is_shown=False, strict_tools=False, object_arguments=True
)
_OLLAMA = replace(_SELF_HOSTED, unsupported=("top_k",), tool_choices=("auto",), metadata="ollama")
_LLAMACPP = replace(_SELF_HOSTED, tool_choices=("auto",), metadata="llamacpp")
_LOCAL = replace(_LLAMACPP, metadata=None)  # Nothing is asked of the server, so that a plan starts none.
_LMSTUDIO = replace(
    _SELF_HOSTED,
    json_mode=False,
    tool_choices=("auto", "none", "required"),
    unsupported=("reasoning", "reasoning_budget"),
)

# The Messages dialect.
_CLAUDE = Quirks(
    json_mode=False,
    schema_subset="anthropic",
    media=_CLAUDE_MEDIA,
    result_media=_IMAGES + _PDF,
    cache_marks="",
    signed_thinking=True,
    service_tiers=(),
)
_ANTHROPIC = replace(
    _CLAUDE, service_tiers=None, web_search="", code_execution="", search_fee=Decimal("0.01")
)
_CLAUDE_CODE = replace(
    _CLAUDE,
    models_of="anthropic",
    grammar="none",
    unsupported=("temperature", "top_p", "top_k", "stop", "prompt_cache"),
    cache_marks=None,
)
_CLOUD_CLAUDE = replace(
    _CLAUDE, models_of="anthropic", media=replace(_CLAUDE_MEDIA, image_bytes=5 * 2**20, urls=False)
)
_DEEPSEEK_MESSAGES = replace(
    _BASIC,
    grammar="none",
    json_mode=False,
    strict_tools=False,
    models_of="deepseek",
    reasoning_style="switch",
)
_META_MESSAGES = replace(
    _BASIC, json_mode=False, tool_choices=("auto",), models_of="meta", result_media=_IMAGES + _PDF
)
_MOONSHOT_MESSAGES = replace(
    _BASIC,
    json_mode=False,
    unsupported=("reasoning_budget", "temperature", "top_p", "top_k"),
    models_of="moonshotai",
    reasoning_style="off_switch",
    result_media=_IMAGES,
)

# The Gemini dialect.
_GOOGLE = Quirks(
    schema_subset="gemini",
    strict_tools=False,
    max_tools=512,
    call_ids="unsent",
    web_search="(?!gemma-[23])",
    code_execution="(?!gemma)",
)
_GEMINI = replace(_GOOGLE, unsupported=_PENALTIES, shows_own_calls=True)
_VERTEX = replace(_GOOGLE, models_of="gemini", service_tiers=())

# The models that a cloud serves in another dialect

_BEDROCK_PATH = r"(/openai|/anthropic)?(/v1)?$"
_MANTLE_CLAUDE = Variant(
    name="Claude",
    models=r"anthropic\.(.+)",
    dialect="messages",
    quirks=_CLOUD_CLAUDE,
    moves=((_BEDROCK_PATH, "/anthropic/v1"),),
    variables=(("ANTHROPIC_BEDROCK_MANTLE_BASE_URL", "AWS_BEDROCK_BASE_URL"),),
)
_BEDROCK_VARIANTS = (
    # Only Bedrock's other host knows ids with a geography or a version, as us.anthropic.claude-opus-5.
    replace(
        _MANTLE_CLAUDE,
        name="Claude, by inference profile",
        models=r"(?=.+\.anthropic\.|.+-v\d)(?:.+\.)?anthropic\.(.+?)(?:-v\d[\d:]*)?",
        moves=(
            *_MANTLE_CLAUDE.moves,
            (r"//bedrock-mantle\.([\w-]+)\.api\.aws/", r"//bedrock-runtime.\1.amazonaws.com/"),
        ),
        variables=(("ANTHROPIC_BEDROCK_BASE_URL", "AWS_BEDROCK_BASE_URL"),),
    ),
    _MANTLE_CLAUDE,
    Variant(
        name="GPT-5 and later",
        models=r"openai\.(gpt-\d.*)",
        dialect="responses",
        quirks=replace(_GPT, models_of="openai"),
        moves=((_BEDROCK_PATH, "/openai/v1"),),
        checked="recorded traffic",
    ),
)
_VERTEX_CLAUDE = Variant(
    name="Claude",
    models=r"claude-.+",
    dialect="messages",
    quirks=replace(_CLOUD_CLAUDE, raw_predict=True, web_search=""),
    moves=((r"(/publishers/\w+)?$", "/publishers/anthropic"),),
    needs_token=True,
    variables=(
        ("ANTHROPIC_VERTEX_PROJECT_ID", "GOOGLE_CLOUD_PROJECT"),
        ("CLOUD_ML_REGION", "GOOGLE_CLOUD_LOCATION"),
        ("ANTHROPIC_VERTEX_BASE_URL", "GOOGLE_VERTEX_BASE_URL"),
    ),
)
_FOUNDRY_CLAUDE = Variant(
    name="Claude",
    models=r"(?i).*claude.*",
    dialect="messages",
    quirks=replace(_CLAUDE, models_of="anthropic", deployments=True, web_search="", code_execution=""),
    moves=(
        (r"(/anthropic(/v1)?)?(/openai)?(/v1)?$", "/anthropic/v1"),
        (r"\.(openai|cognitiveservices)\.azure\.com/", ".services.ai.azure.com/"),
    ),
    auth="x-api-key",
    variables=(
        ("ANTHROPIC_FOUNDRY_API_KEY", "AZURE_OPENAI_API_KEY"),
        ("ANTHROPIC_FOUNDRY_RESOURCE", "AZURE_OPENAI_ENDPOINT"),
        ("ANTHROPIC_FOUNDRY_BASE_URL", "AZURE_OPENAI_ENDPOINT"),
    ),
)

# The rows

_ACCOUNTS = {
    "anthropic": ("https://console.anthropic.com", "ANTHROPIC_API_KEY"),
    "azure": ("https://ai.azure.com", "AZURE_OPENAI_API_KEY"),
    "bedrock": ("https://console.aws.amazon.com/bedrock", "AWS_BEARER_TOKEN_BEDROCK"),
    "cerebras": ("https://cloud.cerebras.ai", "CEREBRAS_API_KEY"),
    "deepseek": ("https://platform.deepseek.com/api_keys", "DEEPSEEK_API_KEY"),
    "fireworks": ("https://fireworks.ai", "FIREWORKS_API_KEY"),
    "gemini": ("https://aistudio.google.com/apikey", "GEMINI_API_KEY", "GOOGLE_API_KEY"),
    "groq": ("https://console.groq.com/keys", "GROQ_API_KEY"),
    "meta": ("https://dev.meta.ai", "META_API_KEY"),
    "mistral": ("https://console.mistral.ai", "MISTRAL_API_KEY"),
    "moonshotai": ("https://platform.kimi.ai/console/api-keys", "MOONSHOTAI_API_KEY", "MOONSHOT_API_KEY"),
    "openai": ("https://platform.openai.com/api-keys", "OPENAI_API_KEY"),
    "openrouter": ("https://openrouter.ai/keys", "OPENROUTER_API_KEY"),
    "together": ("https://api.together.ai/settings/api-keys", "TOGETHER_API_KEY"),
    "vertex": ("https://console.cloud.google.com/vertex-ai", "GOOGLE_API_KEY"),
    "xai": ("https://console.x.ai", "XAI_API_KEY"),
    "zai": ("https://z.ai/manage-apikey/apikey-list", "ZAI_API_KEY"),
}
"""Where each vendor's key is made, and then the variables that hold it."""
_RECORDED: Evidence = "recorded traffic"


def _hosted(
    name: str,
    dialect: Dialect,
    url: str | None,
    quirks: Quirks,
    checked: Evidence = "documentation",
    **more: Any,
) -> Provider:
    """A service that takes a key. Its name up to any hyphen is its vendor's, in `_ACCOUNTS`."""
    console, *keys = _ACCOUNTS[name.partition("-")[0]]
    return Provider(name, dialect, url, tuple(keys), console=console, quirks=quirks, checked=checked, **more)


def _server(name: str, port: int, quirks: Quirks, key: str = "EMPTY", **more: Any) -> Provider:
    """A Chat server that users run themselves. `key` is the placeholder that it is sent."""
    return Provider(name, "chat", f"http://localhost:{port}/v1", default_key=key, quirks=quirks, **more)


_FIRST_PARTY = (
    _hosted("openai", "responses", "https://api.openai.com/v1", _OPENAI, _RECORDED, batches=True),
    _hosted("openai-chat", "chat", "https://api.openai.com/v1", _OPENAI_CHAT, _RECORDED, batches=True),
    _hosted(
        "anthropic",
        "messages",
        "https://api.anthropic.com/v1",
        _ANTHROPIC,
        _RECORDED,
        auth="x-api-key",
        batches=True,
    ),
    _hosted(
        "gemini",
        "gemini",
        "https://generativelanguage.googleapis.com/v1beta",
        _GEMINI,
        _RECORDED,
        auth="x-goog-api-key",
        batches=True,
    ),
    _hosted("xai", "chat", "https://api.x.ai/v1", _XAI, _RECORDED),
    Provider(
        "claude-code",
        "messages",
        None,
        quirks=_CLAUDE_CODE,
        factory="trimtab.providers.vendors.claude_code:ClaudeCodeLM",
        models_path=None,
        checked="stand-in",
    ),
    Provider(
        "openai-codex",
        "responses",
        "https://chatgpt.com/backend-api/codex",
        quirks=_CODEX,
        factory="trimtab.providers.vendors.codex:CodexLM",
        models_path="/models?client_version=0.147.0",
        checked="stand-in",
    ),
)
_PRESETS = (
    _hosted("groq", "chat", "https://api.groq.com/openai/v1", _GROQ, _RECORDED),
    _hosted("openrouter", "chat", "https://openrouter.ai/api/v1", _OPENROUTER, _RECORDED),
    _hosted("deepseek", "chat", "https://api.deepseek.com", _DEEPSEEK, _RECORDED),
    _hosted("zai", "chat", "https://api.z.ai/api/paas/v4", _ZAI, _RECORDED),
    _hosted("moonshotai", "chat", "https://api.moonshot.ai/v1", _MOONSHOT, _RECORDED),
    _hosted("meta-chat", "chat", "https://api.meta.ai/v1", _META_CHAT),
    _server("ollama", 11434, _OLLAMA, key="ollama", embeddings="ollama", checked="live server"),
    _server("vllm", 8000, _SELF_HOSTED),
    _server("sglang", 30000, _SELF_HOSTED),
    _hosted(
        "deepseek-anthropic",
        "messages",
        "https://api.deepseek.com/anthropic/v1",
        _DEEPSEEK_MESSAGES,
        auth="x-api-key",
        models_path=None,
    ),
    _hosted("meta-anthropic", "messages", "https://api.meta.ai/v1", _META_MESSAGES),
    _hosted(
        "moonshotai-anthropic",
        "messages",
        "https://api.moonshot.ai/anthropic/v1",
        _MOONSHOT_MESSAGES,
        models_path=None,
    ),
    _hosted("meta", "responses", "https://api.meta.ai/v1", _META),
    _hosted("moonshotai-responses", "responses", "https://api.moonshot.ai/v1", _MOONSHOT_RESPONSES),
    _hosted(
        "azure",
        "responses",
        None,
        _AZURE,
        _RECORDED,
        url_template="{AZURE_OPENAI_ENDPOINT}/openai/v1",
        auth="api-key",
        bearer_prefix="eyJ",
        chain="azure",
        variants=(_FOUNDRY_CLAUDE,),
    ),
    _hosted(
        "bedrock",
        "chat",
        None,
        _BEDROCK,
        _RECORDED,
        url_template="https://bedrock-mantle.{AWS_REGION}.api.aws/v1",
        chain="bedrock",
        variants=_BEDROCK_VARIANTS,
    ),
    _hosted(
        "vertex",
        "gemini",
        # An API key implies its project. An OAuth token needs the project's own address.
        "https://aiplatform.googleapis.com/v1/publishers/google",
        _VERTEX,
        _RECORDED,
        url_template="https://aiplatform.googleapis.com/v1/projects/{GOOGLE_CLOUD_PROJECT}"
        "/locations/{GOOGLE_CLOUD_LOCATION}/publishers/google",
        auth="x-goog-api-key",
        bearer_prefix="ya29.",
        chain="vertex",
        variants=(_VERTEX_CLAUDE,),
        embeddings=None,
        models_path=None,
    ),
    _hosted("mistral", "chat", "https://api.mistral.ai/v1", _MISTRAL, _RECORDED, embeddings="mistral"),
    _hosted("together", "chat", "https://api.together.ai/v1", _OPEN_MODEL_HOST, _RECORDED),
    _hosted("fireworks", "chat", "https://api.fireworks.ai/inference/v1", _OPEN_MODEL_HOST),
    _hosted("cerebras", "chat", "https://api.cerebras.ai/v1", _CEREBRAS, _RECORDED),
    _server("llamacpp", 8080, _LLAMACPP, checked="live server"),
    _server("lmstudio", 1234, _LMSTUDIO),
    Provider(
        "local",
        "chat",
        None,
        quirks=_LOCAL,
        factory="trimtab.local.lm:LocalLM",
        models_path=None,
        checked="live server",
    ),
)
"""The rows that borrow another vendor's dialect. Each has its own name as its `compat`."""

PROVIDERS: Mapping[str, Provider] = MappingProxyType(
    {row.name: row for row in _FIRST_PARTY} | {row.name: replace(row, compat=row.name) for row in _PRESETS}
)
