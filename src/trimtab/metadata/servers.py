"""Asks Ollama and llama.cpp what they are serving. Their own APIs sit beside `/v1`, and vary by build."""

from collections.abc import Callable, Iterator
from typing import Any

import msgspec

from trimtab.fit.capabilities import EFFORTS, ModelCapabilities

Fetch = Callable[[str, bytes], bytes]
"""From a path at the server's root, and a body to post if any, to the reply."""
_MEDIA = (("image", "vision"), ("audio", "audio"))


def describe_ollama(fetch: Fetch, model: str) -> Iterator[ModelCapabilities]:
    yield ModelCapabilities(cuts_prompt=True)

    shown = msgspec.json.decode(fetch("/api/show", msgspec.json.encode({"model": model})))
    # Ollama's cloud refuses a long prompt.
    fields: dict[str, Any] = {"source": "server", "cuts_prompt": not shown.get("remote_host")}
    if able := shown.get("capabilities"):
        fields["attachments"] = [ours for ours, theirs in _MEDIA if theirs in able]
        fields["unsupported"] = [] if "tools" in able else ["tools"]
        fields["efforts"] = _ollama_efforts(shown.get("thinking") or {}) if "thinking" in able else []
        fields["reasons_by_default"] = "thinking" in able
    # `model_info` has the window that the model was trained with, which only bounds the served one.
    info = shown.get("model_info") or {}
    trained = [info[key] for key in info if key.endswith(".context_length")]
    for line in (shown.get("parameters") or "").splitlines():
        if line.split()[:1] == ["num_ctx"]:
            fields["context_window"] = min([int(line.split()[1]), *trained])
    yield msgspec.convert(fields, ModelCapabilities)

    if "context_window" not in fields:
        for loaded in msgspec.json.decode(fetch("/api/ps", b""))["models"]:
            if loaded["name"].lower() in (model.lower(), f"{model.lower()}:latest"):
                fields["context_window"] = loaded["context_length"]
                yield msgspec.convert(fields, ModelCapabilities)


def _ollama_efforts(thinking: dict[str, Any]) -> list[str]:
    values = thinking.get("values") or [False]
    levels: list[str] = [level for level in EFFORTS if level in values]
    return ["off"] * (False in values) + (levels or ["low", "medium", "high"])


def describe_llamacpp(fetch: Fetch, model: str) -> Iterator[ModelCapabilities]:
    props = msgspec.json.decode(fetch("/props", b""))
    template = props.get("chat_template_caps") or {}
    fields = {"source": "server", "context_window": props["default_generation_settings"].get("n_ctx") or None}
    if (media := props.get("modalities")) is not None:
        fields["attachments"] = [ours for ours, theirs in _MEDIA if media.get(theirs)]
    if template.get("supports_tools") is False and template.get("supports_tool_calls") is False:
        fields["unsupported"] = ["tools"]
    if template.get("supports_reasoning_effort") is False:
        fields["efforts"] = ["off"]
    yield msgspec.convert(fields, ModelCapabilities)
